"""Finds out whether a connection that still looks open is dead."""

from collections.abc import Callable
from functools import partial

from bridge.core.base.caller import Credentials
from bridge.core.base.clock import NO_TIMER
from bridge.core.link.connection import Connection
from bridge.core.link.dialer import Dialer
from bridge.errors import Failure, Kind
from bridge.wire import message as jsonrpc
from bridge.wire.message import Outcome

# How long a request waits to hear whether its connection is dead.
VERDICT_SECONDS = 2.0
# A refusal that may be a moment's overload must come twice, this far apart.
_OVERLOAD_SECONDS = 0.5
_SILENT = "no longer answers on the stream."
_FORGOTTEN = "has forgotten the connection."

# Takes the cause of a connection's death, or None if it lives, and the refusal of a ping if that was the proof.
_Verdict = Callable[[str | None, Failure | None], None]


def is_suspicious(failure: Failure) -> bool:
    """Whether the failure to send a message may mean that its connection is dead."""
    return failure.reason in ("upstream_lost", "upstream_unreachable") or Kind.GONE in failure.kind


class Liveness:
    """Watches over one connection that is past its handshake. A conversation's line owns both."""

    __slots__ = ("_checking", "_dialer", "_found_alive", "connection", "pings_refusal")

    def __init__(self, dialer: Dialer, connection: Connection, found_alive: Callable[[], None]) -> None:
        self.connection = connection
        self._dialer = dialer
        self._found_alive = found_alive
        self._checking = False
        self.pings_refusal: Failure | None = None  # if that showed the connection to be dead

    def check(self, credentials: Credentials) -> bool:
        """Begin to find out whether the connection is dead, and close it if so. False if that cannot be done now."""
        connection = self.connection
        if connection.takes_ping and not self._checking:
            self._checking = True
            _Check(self._dialer, connection, credentials, self._judged).ping()
        return self._checking and not connection.failure

    def _judged(self, cause_of_death: str | None, pings_refusal: Failure | None) -> None:
        self._checking = False
        self.pings_refusal = pings_refusal
        if cause_of_death:
            self.connection.close(self.connection.upstream.failure("upstream_lost", cause_of_death))
        elif not self.connection.failure:
            self._found_alive()


class _Check:
    """One check of a connection. `done` is called once."""

    def __init__(self, dialer: Dialer, connection: Connection, credentials: Credentials, done: _Verdict) -> None:
        self._dialer = dialer
        self._connection = connection
        self._upstream = connection.upstream
        self._credentials = credentials
        self._done: _Verdict | None = done
        self._heard_before = connection.heard
        self._overloaded = False
        self._timer = NO_TIMER

    def ping(self) -> None:
        settings = self._upstream.settings
        self._timer = self._upstream.clock.after(settings.connect_timeout, self._still_silent)
        patience = settings.connect_timeout + settings.request_timeout
        self._connection.request("ping", None, self._credentials, patience, self._answered)

    def _still_silent(self) -> None:
        """A busy server's pong is late, so silence ends a connection early only if that ends no call."""
        connection = self._connection
        if connection.heard != self._heard_before:
            self._finish(None)
        elif connection.user and connection.user.busy:
            self._timer = self._upstream.clock.after(self._upstream.settings.connect_timeout, self._still_silent)
        else:
            self._finish(_SILENT)

    def _answered(self, outcome: Outcome) -> None:
        self._timer.cancel()
        if not isinstance(outcome, Failure) or self._connection.failure or self._done is None:
            self._finish(None)
        elif outcome.reason == "upstream_timeout":
            self._finish(_SILENT if self._connection.heard == self._heard_before else None)
        elif not outcome.kind & (Kind.UNSENT | Kind.GONE):
            self._finish(None)
        elif Kind.BUSY in outcome.kind and not self._overloaded:
            self._overloaded = True
            self._timer = self._upstream.clock.after(_OVERLOAD_SECONDS, self.ping)
        elif outcome.about_credentials:
            spare = Connection(self._dialer, None, self._credentials)
            spare.open(partial(self._try_credentials, spare))
        else:
            self._finish(_FORGOTTEN, outcome)

    def _try_credentials(self, spare: Connection, not_opened: Failure | None) -> None:
        """Some servers refuse the credentials on a dead connection. Only a new one tells that from an expired token."""

        def sent(failure: Failure | None) -> None:
            spare.close(Failure("upstream_lost", "no longer needed"))
            self._finish(None if failure and failure.about_credentials else _FORGOTTEN)

        if not_opened:
            self._finish(None)
        else:
            spare.deliver(jsonrpc.request(1, "ping"), confirm=sent)

    def _finish(self, cause_of_death: str | None, pings_refusal: Failure | None = None) -> None:
        if done := self._done:
            self._done = None
            done(cause_of_death, pings_refusal)
