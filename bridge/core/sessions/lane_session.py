"""The conversation of a 2026-07-28 client that the bridge knows again, by its cookie or by its process."""

import math
from abc import abstractmethod
from collections.abc import Callable
from functools import partial

from bridge.core.base.caller import Caller, Credentials
from bridge.core.base.upstream import Upstream
from bridge.core.calls.conversation import Conversation, GiveUp
from bridge.core.calls.line import IDLE, RESTING
from bridge.core.link.connection import Connection
from bridge.core.link.dialer import Dialer
from bridge.core.link.send import Confirm
from bridge.core.link.setup import Setup
from bridge.core.pool.lane import PrivateLane
from bridge.core.pool.pool import Pool
from bridge.core.pool.request import Request
from bridge.core.pool.subscription import Subscription
from bridge.core.sessions.record import Record, binding_of, forwarding_of
from bridge.core.sessions.session import Session
from bridge.core.status.clients import COOKIE, PROCESS
from bridge.errors import Failure
from bridge.settings import Settings
from bridge.wire import message as jsonrpc
from bridge.wire import rawjson, revisions
from bridge.wire.message import Outcome


def first_record(upstream: Upstream, session_id: str, caller: Caller, initialize_params: bytes) -> Record:
    return Record(
        epoch=1,
        upstream=upstream.name,
        transport=COOKIE if caller.cookie else PROCESS,
        revision=revisions.STATELESS,
        client=jsonrpc.client_name(rawjson.members(initialize_params).get("clientInfo")),
        binding=binding_of(session_id, caller),
        demands=caller.credentials.strength,
        created=upstream.clock.unix_time(upstream.clock.now),
        forwarding=forwarding_of(upstream.settings),
        level="",
        hello=initialize_params,
        subscriptions=b"",
    )


class LaneSession(Session):
    """It has no streams of its own: a private lane takes each message to one of the client's requests."""

    def __init__(
        self, dialer: Dialer, pool: Pool, session_id: str, caller: Caller, on_end: Callable[[Session], None]
    ) -> None:
        super().__init__(dialer, session_id, caller, COOKIE if caller.cookie else PROCESS, on_end)
        self._pool = pool
        self._has_answered = False
        self._has_called = False  # anything but a list, so that the server may be keeping state for it

    @abstractmethod
    def process_ended(self) -> None:
        """That of the caller who opened it."""

    @property
    def _timeouts(self) -> tuple[float, float]:
        """A process's only client is not idle while that lives. But an operator who lowers a timeout means it."""
        process = self.caller.process
        idle_timeout, session_ttl = super()._timeouts
        if not process or process.crowded or self._leaving or idle_timeout < Settings.idle_timeout:
            return idle_timeout, session_ttl
        return math.inf, session_ttl if session_ttl < Settings.session_ttl else math.inf

    @property
    def conversation(self) -> Conversation:
        return self._lane.conversation

    @property
    def calls_in_flight(self) -> int:
        return len(self._lane.requests)

    @property
    def _full(self) -> bool:
        return len(self._lane.requests) + len(self._lane.watchers) >= self.upstream.settings.max_calls

    @property
    def listening(self) -> bool:
        return self._lane.listening

    @property
    def _seems_here(self) -> bool:
        return self.caller.process is not None

    def _have_judged(self, credentials: Credentials, done: Confirm) -> GiveUp:
        """Anyone can write a token that names a subject, and some servers check only a GET. So one goes first."""
        by_ping = super()._have_judged
        if self.conversation.line.state in (IDLE, RESTING):
            return by_ping(credentials, done)  # which opens a stream with them
        spare = Connection(self._dialer, None, credentials)
        give_up: GiveUp = partial(spare.close, Failure("cancelled", "no longer needed"))

        def opened(failure: Failure | None) -> None:
            nonlocal give_up
            give_up()
            if failure:
                done(failure)
            else:
                give_up = by_ping(credentials, done)

        spare.open(opened)
        return lambda: give_up()

    def run(self, request: Request) -> None:
        self.touch(for_call=self.conversation.line.greeting is not None)
        if self._full:
            request.call.refuse(self._too_many_calls())
        else:
            self._follow_capabilities(request)
            request.when_ended(partial(self._ended, request))
            self._lane.run(request)

    def _follow_capabilities(self, request: Request) -> None:
        """LangChain declares what it can be asked only with its calls, and some servers ask nothing undeclared."""
        conversation = self.conversation
        if self._has_called or request.call.message.method in revisions.LISTS:
            return
        self._has_called = True
        params = request.profile.initialize_params if request.profile else b""
        if params and params != conversation.setup.initialize_params and not conversation.calls:
            conversation.setup.reintroduce(params)
            conversation.line.disconnect()

    def _ended(self, request: Request, outcome: Outcome) -> None:
        self._lane.finished(request, outcome)
        self.last_used = self._clock.now
        if self.conversation.line.greeting and not self._has_answered:
            self._has_answered = True
            self.touch(for_call=True)
        elif not (self.conversation.line.had_connection or self.conversation.calls or self._lane.watchers):
            self.end("its handshake failed")

    def subscribe(self, subscription: Subscription) -> None:
        self.touch()
        subscription.when_ended(self.touch)
        subscription.open(self._too_many_calls() if self._full else self._lane)

    def _join(self, record: Record, caller: Caller) -> None:
        """Its subscriptions are not renewed, since its client must listen anew in any case."""
        discovered = self._pool.take_discovered(caller, record.hello)
        self._lane = self._new_lane(discovered or Setup(record.hello), caller)
        self.conversation.belongs_to(self.name)
        self.conversation.setup.set_level(record.level)

    def _new_lane(self, start: Conversation | Setup, caller: Caller) -> PrivateLane:
        return PrivateLane(self._dialer, start, caller, self._end_if_idle)

    def _leave(self, failure: Failure) -> None:
        self._lane.close(failure)
