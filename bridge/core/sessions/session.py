"""What every session has: who may use it, when it ends, and what is stored of it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from bridge.core.base.caller import NO_CREDENTIALS, Caller, Credentials
from bridge.core.base.clock import NO_TIMER
from bridge.core.calls.call import ACCEPTANCE, PING
from bridge.core.calls.conversation import Conversation, GiveUp
from bridge.core.link.dialer import Dialer
from bridge.core.link.send import Confirm
from bridge.core.sessions.record import Record, binding_of, forwarding_of, key_of
from bridge.core.sessions.shared import Shared
from bridge.core.status.clients import CHANNELS, ClientKey
from bridge.errors import Failure
from bridge.logs import log
from bridge.wire.message import Message, Outcome

Action = Literal["save", "release", "forget"]
Presence = Literal["here", "gone", "unknown"]


@dataclass(slots=True)
class Write:
    """Order: save a session's record in the store, release it for another process to take, or forget it."""

    session: "Session"
    action: Action
    done: Callable[[None], object] | None = None  # called once the store has been tried, whatever came of it


class Session(ABC):
    """One client, over many requests. It counts against --max-sessions until it ends, which its registry hears of.

    Raises Failure at that limit. Each kind of session adds its own way to take requests.
    """

    def __init__(
        self, dialer: Dialer, session_id: str, caller: Caller, transport: str, on_end: Callable[["Session"], None]
    ) -> None:
        self.upstream = dialer.upstream
        self.id = session_id
        self.key = key_of(session_id)
        self.name = self.key[:8]  # for logs and listings
        self.transport = transport
        self.revision = ""  # empty until `initialize` has been answered
        self.client_name = ""
        self.caller = caller  # who opened it here
        self.share = caller.share
        self.binding = binding_of(session_id, caller)
        self.proved_until = caller.expires  # the latest that any of its requests has shown
        self.epoch = 1  # rises with each change of owner
        self.closed = False
        self._dialer = dialer
        self._clock = dialer.process.clock
        self._roster = dialer.limits.sessions
        self._on_end = on_end
        self._trusted: Credentials | None = caller.credentials  # what the upstream has accepted for this session
        self._strength = caller.credentials.strength
        self._checks: dict[Credentials, Shared] = {}  # of other credentials, while they are under way
        self._leaving = False  # it is among the upstream's departures
        self._gone_at = math.inf  # by the latest sign that its client has left
        self._dormant = False  # it has no connection to watch, so its timer is set for its end
        self._timer = NO_TIMER
        self.last_used = self._clock.now
        self.created = self._stored_at = self._clock.unix_time(self.last_used)
        if not self._roster.admit(self):
            limit = self._roster.limit
            text = f"none of the {limit} sessions (--max-sessions) is free for this caller. Try again shortly."
            raise Failure("at_capacity", text)
        self.set_timer()

    @property
    @abstractmethod
    def conversation(self) -> Conversation: ...

    @property
    @abstractmethod
    def calls_in_flight(self) -> int: ...

    @property
    @abstractmethod
    def listening(self) -> bool: ...

    @abstractmethod
    def _join(self, record: Record, caller: Caller) -> None:
        """Get the conversation that a record describes."""

    @abstractmethod
    def _leave(self, failure: Failure) -> None: ...

    def _subscriptions(self) -> list[bytes]:
        """Those that another process must renew."""
        return []

    @property
    def client(self) -> ClientKey:
        return self.client_name, self.transport, self.revision

    @property
    def working(self) -> bool:
        """Its client waits for the upstream."""
        return bool(self.calls_in_flight)

    @property
    def busy(self) -> bool:
        return self.working or self.conversation.owes_answer

    @property
    def owes_result(self) -> bool:
        """Its client may yet come back for one."""
        return self.busy

    @property
    def movable(self) -> bool:
        """Another replica could take it over."""
        return bool(self.revision) and self.transport not in CHANNELS

    @property
    def presence(self) -> Presence:
        """Whether its client is still running. Many say nothing when they exit."""
        if self.listening:
            return "here"
        if self._clock.now >= self._gone_at:
            return "gone"
        return "here" if self.calls_in_flight or self._seems_here or self._gone_at < math.inf else "unknown"

    @property
    def _seems_here(self) -> bool:
        """Though it has no request open."""
        return False

    def _log(self, event: str, **fields: object) -> None:
        log.info(event, upstream=self.upstream.label, session=self.name, **fields)

    def _log_opening(self, event: str, **fields: object) -> None:
        self._log(event, client=self.client_name, revision=self.revision, transport=self.transport, **fields)

    def _too_many_calls(self) -> Failure:
        limit = self.upstream.settings.max_calls
        text = f"this session already has {limit} calls in flight (--max-calls). Wait for one to end."
        return Failure("at_capacity", text)

    # Who may use it.

    def shown_by(self, caller: Caller) -> None:
        self.proved_until = max(self.proved_until, caller.expires)

    def demand_no_credentials(self) -> None:
        """Those that opened it may no longer be passed on. The upstream still judges whatever comes instead."""
        self._strength = 0

    def trusts(self, credentials: Credentials, messages: list[Message]) -> bool:
        """The upstream judges a message's credentials itself, but never sees those of a request without any."""
        known = credentials is self._trusted or credentials == self._trusted
        return known and (bool(messages) or self.conversation.vouches_for(credentials))

    def check_credentials(self, credentials: Credentials, messages: list[Message], done: Confirm) -> GiveUp | None:
        """Changed or stale credentials must satisfy the upstream before they get anything that the session holds."""
        if credentials.strength < self._strength:
            text = "the session was opened with credentials, and this request has none"
            raise Failure("unauthorized", text, challenge="Bearer")
        # The upstream judges an answer itself, and `mcp` 1.2 deadlocks at a ping while it waits for one.
        if not self.revision or (messages and not any(message.method for message in messages)):
            done(None)
            return None

        self.touch()
        check = self._checks.get(credentials)
        if check is None:
            self._checks[credentials] = check = Shared(partial(self._checks.pop, credentials))
        return check.join(done, partial(self._have_judged, credentials))

    def _have_judged(self, credentials: Credentials, done: Confirm) -> GiveUp:
        def judged(outcome: Outcome) -> None:
            if isinstance(outcome, Failure):
                done(outcome if outcome.about_credentials or credentials != self._trusted else None)
            else:
                self._trusted = credentials
                done(None)

        return self.conversation.request(PING, credentials, judged, ACCEPTANCE)

    # Being idle, and leaving without a word.

    def touch(self, *, for_call: bool = False) -> None:
        """A request has come for it."""
        self.last_used = self._clock.now
        self._gone_at = math.inf
        if for_call:
            self._roster.touch(self)
        if self._leaving:
            self._leaving = False
            self._dialer.departures.forget(self.conversation.line.principal, self._give_way)
        if self._dormant and not self.closed:
            self._check_idle()

    def set_timer(self) -> None:
        settings = self.upstream.settings
        self._timer.cancel()
        if self._dormant:
            self._timer = self._clock.at(self.last_used + settings.session_ttl, self._check_idle)
        else:
            self._timer = self._clock.after(min(settings.idle_timeout, settings.session_ttl) / 4, self._check_idle)

    @property
    def _timeouts(self) -> tuple[float, float]:
        """How long it may be unused before its connection closes, and before it ends."""
        return self.upstream.settings.idle_timeout, self.upstream.settings.session_ttl

    def _check_idle(self) -> None:
        now = self._clock.now
        idle_timeout, session_ttl = self._timeouts
        if self.busy or self.listening:
            self.last_used = now
        if now >= self.last_used + session_ttl:
            self.end("expired")
            return
        idle = now - self.last_used >= idle_timeout
        self._dormant = idle and bool(self.revision) and not self.conversation.line.connecting
        if self._dormant:
            self._rest("--idle-timeout")
        # The record is renewed before it expires. That goes by the time of day, which runs on while a machine sleeps.
        if self._clock.unix_time(self.last_used) - self._stored_at > session_ttl / 4:
            self._stored_at = self._clock.unix_time(self.last_used)
            self.save()
        self.set_timer()

    @property
    def _has_own_connection(self) -> bool:
        return self.conversation.line.connection is not None and not self.conversation.shared

    def _rest(self, why: str) -> None:
        """Give up the connection. The next request opens another."""
        if self._has_own_connection:
            self._log("session idle", why=why)
            self.conversation.line.disconnect()

    def _seems_to_have_left(self, unless_back_within: float) -> None:
        self._gone_at = self._clock.now + unless_back_within
        principal = self.conversation.line.principal
        if principal is not None and self._has_own_connection and not self.closed:
            self._leaving = True
            self._dialer.departures.note(principal, self._give_way, self._gone_at)

    def _give_way(self) -> bool:
        if not self.calls_in_flight:
            self._rest("its client has left")
        return not self.calls_in_flight

    # Its end.

    def evict(self) -> None:
        self.end("evicted at --max-sessions")

    def _end_if_idle(self) -> None:
        if not self.busy:
            self.end("evicted at --max-buffered")

    def end(self, why: str, action: Action | None = "forget", failure: Failure | None = None) -> None:
        """`action` is what becomes of its record. It has none if another replica has adopted the session."""
        if self.closed:
            return
        self.closed = True
        self._timer.cancel()
        self._roster.remove(self)
        self._on_end(self)
        self._dialer.departures.forget(self.conversation.line.principal, self._give_way)
        text = f"the session was closed ({why}). The request may or may not have run."
        self._leave(failure or Failure("session_closed", text))
        if self.revision:
            self._log("session closed", why=why)
        if action:
            self._dialer.process.order(Write(self, action))

    # For the store.

    def save(self, done: Callable[[None], object] | None = None) -> None:
        """With `done` it is stored at once, since its client may show a new id to another replica next."""
        if done or not self.closed:
            self._dialer.process.order(Write(self, "save", done))

    def record(self) -> Record:
        setup = self.conversation.setup
        return Record(
            epoch=self.epoch,
            upstream=self.upstream.name,
            transport=self.transport,
            revision=self.revision,
            client=self.client_name,
            binding=self.binding,
            demands=self._strength,
            forwarding=forwarding_of(self.upstream.settings),
            created=self.created,
            level=setup.level,
            hello=setup.initialize_params if self.revision else b"",
            subscriptions=b"\n".join(self._subscriptions()),
        )

    def restore(self, record: Record, caller: Caller, *, new: bool) -> None:
        """Become what a record describes: another process's session, or a `new` one that begins here."""
        self.revision = record.revision
        self.client_name = record.client
        self.created = record.created
        self.epoch = record.epoch
        self._join(record, caller)
        if not new:
            self._strength = record.demands if record.forwarding == forwarding_of(self.upstream.settings) else 0
            self._trusted = None if record.demands else NO_CREDENTIALS
            self.conversation.line.mark_as_adopted()
        self._log_opening("session opened" if new else "session adopted", epoch=record.epoch)
        self.touch(for_call=not new)
        self.save()
