"""Opens a connection, initializes it, and sets on it what the client had set on the one before."""

import math
from collections.abc import Callable
from functools import partial

from msgspec import Raw

from bridge.core.base.caller import Credentials
from bridge.core.base.clock import NO_TIMER
from bridge.core.base.plain import Plain
from bridge.core.base.upstream import Upstream
from bridge.core.link.connection import Connection, User
from bridge.core.link.dialer import Dialer
from bridge.core.link.setup import Greeting, Setup
from bridge.errors import Failure, Kind
from bridge.logs import log
from bridge.wire import message as jsonrpc
from bridge.wire import rawjson, revisions, server_errors
from bridge.wire.message import Outcome

# How long the sockets of evicted connections take to close.
_SOCKETS_CLOSE_SECONDS = 0.01
_NO_FAULT_OF_THE_HANDSHAKE = ("upstream_timeout", "upstream_unreachable", "at_capacity")
_ABOUT_THE_REQUEST = (-32600, -32602)
_INITIALIZED = jsonrpc.notification("notifications/initialized")


class RememberName(Plain):
    """Order: store what the server calls itself, by which a later process knows it if it has moved."""

    upstream: Upstream


class Handshake:
    """One effort to get a working connection. It calls `done` once, unless it is aborted.

    Each attempt takes a new connection, since a refusal may have ended the last one.
    """

    def __init__(
        self,
        dialer: Dialer,
        user: User,
        setup: Setup,
        credentials: Credentials,
        done: Callable[[Greeting | Failure], None],
    ) -> None:
        dialer.inquiry.make_way()
        self.credentials = credentials
        self.connection = Connection(dialer, user, credentials)
        self._dialer = dialer
        self._upstream = dialer.upstream
        self._outage = dialer.outage
        self._inquiry = dialer.inquiry
        self._user = user
        self._setup = setup
        self._done: Callable[[Greeting | Failure], None] | None = done
        self._attempts: list[bytes] = []  # the params of `initialize` that are left to try
        self._made_room = False
        self._deadline = math.inf  # for waiting, while the upstream is down
        self._timer = NO_TIMER

    def start(self, patience: float) -> None:
        """For a request, which may wait that long for an upstream that is down."""
        self._deadline = self._upstream.clock.now + patience
        if self._outage.since is None:
            self.attempt()
        else:
            self._await_turn()

    def attempt(self) -> None:
        """Without `start`, this one attempt is all."""
        params = self._setup.initialize_params
        self._attempts = [params, params, _plainest(params)]
        self._open()

    def speaks_for(self, credentials: Credentials, failure: Failure) -> bool:
        """Whether a call that waited must end with this handshake's failure. Else it gets an attempt of its own."""
        for_a_request = self._deadline < math.inf
        return for_a_request and (not failure.about_credentials or credentials == self.credentials)

    def abort(self, failure: Failure) -> None:
        self._done = None
        self._stop_waiting()
        self.connection.close(failure)

    def _await_turn(self) -> None:
        def expired() -> None:
            self._stop_waiting()
            if failure := self._outage.failure:
                self._finish(failure)
            else:
                self.attempt()

        self._timer = self._upstream.clock.at(self._deadline, expired)
        self._outage.wait(self._take_turn, self.credentials)

    def _take_turn(self, others_failure: Failure | None) -> None:
        self._timer.cancel()
        if self._done is None:
            return
        if others_failure:
            self._wait_or_fail(others_failure)
        else:
            self.attempt()

    def _stop_waiting(self) -> None:
        self._timer.cancel()
        self._outage.withdraw(self._take_turn)

    def _open(self) -> None:
        if self.connection.failure:
            self.connection = Connection(self._dialer, self._user, self.credentials)
        try:
            self.connection.open(self._opened)
        except Failure as failure:
            self._finish(failure.bare())

    def _opened(self, failure: Failure | None) -> None:
        if failure:
            self._failed(failure)
        else:
            timeout = self._upstream.settings.handshake_timeout
            self.connection.request("initialize", Raw(self._attempts.pop(0)), self.credentials, timeout, self._answered)

    def _answered(self, reply: Outcome) -> None:
        if isinstance(reply, Failure):
            self._refused(reply)
        elif reply.error and server_errors.wants_stateless(reply.error):
            what = f"speaks only revision {revisions.STATELESS}, which the bridge does not speak to servers."
            self._failed(self._upstream.failure("upstream_refused", f"{what} Point clients at it directly."))
        elif reply.error or not rawjson.is_object(reply.fields.get("result")):
            said = self.connection.excerpt(bytes(reply.error or b"no result"))
            kind = Kind.NONE if reply.error and reply.error_code in _ABOUT_THE_REQUEST else Kind.BUSY
            what = f"refused `initialize`: {said}"
            self._refused(self._upstream.failure("upstream_refused", what, kind=kind | Kind.REFUSED))
        else:
            self._outage.reached()
            greeting = Greeting(reply.fields["result"])
            self.connection.deliver(_INITIALIZED, self.credentials, partial(self._confirmed, greeting))

    def _confirmed(self, greeting: Greeting, failure: Failure | None) -> None:
        # A server that refuses the notification may well work without it.
        if failure and not failure.refuses_message:
            self._refused(failure)
        else:
            self._replay(greeting, self._setup.requests()[::-1])

    def _replay(self, greeting: Greeting, left: list[tuple[str, object]]) -> None:
        def replayed(outcome: Outcome) -> None:
            if isinstance(outcome, Failure):
                if not (outcome.refuses_message or outcome.reason == "upstream_timeout"):
                    self._failed(outcome)
                    return
                log.warning("could not replay a request", upstream=self._upstream.label, method=method)
            self._replay(greeting, left)

        if self.connection.failure:
            self._failed(self.connection.failure)
        elif left:
            method, params = left.pop()
            self._request(method, params, replayed)
        else:
            self.connection.make_ready()
            if not (self.credentials and self._upstream.server_name):  # a caller's own may lead to another server
                self._note_name(greeting.name)
            self._upstream.connected(keeps_state=self.connection.keeps_state)
            self._inquiry.handshake_passed(self.credentials)
            self._finish(greeting)

    def _note_name(self, name: str) -> None:
        if name != self._upstream.server_name:
            self._upstream.introduced_itself(name)
            self._dialer.process.order(RememberName(self._upstream))

    def _refused(self, failure: Failure) -> None:
        """The server was there, and the handshake failed.

        The plainer one costs the client features for as long as its connection lasts. So it follows only a refusal
        that is about the request, or one that may be chance and has come twice.
        """
        if Kind.PASSING in failure.kind:
            del self._attempts[-1:]
        elif failure.reason != "upstream_lost" and Kind.BUSY not in failure.kind:
            del self._attempts[:-1]
        hopeless = failure.about_credentials or failure.retry_after or failure.reason in _NO_FAULT_OF_THE_HANDSHAKE
        if hopeless or self.connection.opened_at is None or not self._attempts or self._done is None:
            self._failed(failure)
            return
        self.connection.close(failure)
        if self._attempts[0] is not self._setup.initialize_params:
            label = self._upstream.label
            log.warning(
                "handshake refused, trying a plainer one", upstream=label, revision=revisions.OLDEST, cause=str(failure)
            )
        self._open()

    def _failed(self, failure: Failure) -> None:
        self.connection.close(failure)
        if self._done is None:
            return
        short_of_sockets = failure.data.get("limit") == "sockets" and not self._made_room
        if short_of_sockets and self._dialer.limits.connections.make_room(self._user.share, modest=self._user.pooled):
            self._made_room = True
            self._timer = self._upstream.clock.after(_SOCKETS_CLOSE_SECONDS, self.attempt)
            return
        opened = self.connection.opened_at is not None
        self._inquiry.handshake_failed(failure, self.credentials, opened=opened)
        silent = failure.reason in ("upstream_timeout", "upstream_lost") and not opened
        if silent or (failure.reason == "upstream_unreachable" and Kind.AWAY in failure.kind):
            self._outage.missed(failure.for_others or failure, self.credentials)
        elif failure.reason != "upstream_lost":
            if failure.reason not in ("at_capacity", "upstream_timeout", "shutting_down"):
                self._outage.answered()
            self._finish(failure)
            return
        self._wait_or_fail(failure)

    def _wait_or_fail(self, failure: Failure) -> None:
        patient = self._upstream.clock.now + failure.retry_after < self._deadline < math.inf
        if self._outage.restarting and patient:
            self._await_turn()
        else:
            self._finish(failure)

    def _request(self, method: str, params: object, done: Callable[[Outcome], None]) -> None:
        self.connection.request(method, params, self.credentials, self._upstream.settings.connect_timeout, done)

    def _finish(self, outcome: Greeting | Failure) -> None:
        if done := self._done:
            self._done = None
            done(outcome)


def _plainest(initialize_params: bytes) -> bytes:
    """Some servers refuse a newer revision, or capability members that they do not know."""
    params = rawjson.members_or_none(Raw(initialize_params))
    capabilities: dict[str, object] = {name: {} for name in rawjson.members_or_none(params.get("capabilities"))}
    return rawjson.encode({**params, "protocolVersion": revisions.OLDEST, "capabilities": capabilities})
