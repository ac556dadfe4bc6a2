"""What an Mcp-Session-Id names: a channel and the client's streams."""

import asyncio
import hashlib
import hmac
import time
from collections.abc import Mapping
from typing import Protocol

from bridge.errors import Failure
from bridge.logs import log
from bridge.sessions.outbox import Outbox
from bridge.sessions.store import Record
from bridge.sessions.streams import Event, Kind, Stream
from bridge.upstream.call import Call, Question, Vouch
from bridge.upstream.channel import Channel
from bridge.upstream.credentials import NO_CREDENTIALS, Caller, Credentials
from bridge.upstream.link import State
from bridge.upstream.server import Upstream
from bridge.wire import message as jsonrpc
from bridge.wire import rawjson, revisions
from bridge.wire.event_id import EventId
from bridge.wire.message import Message

HELD_REQUEST_TIME = 5.0


def key_of(session_id: str) -> str:
    """Stands for a session wherever the id itself, which is a secret, must not."""
    return hashlib.sha256(session_id.encode(errors="replace")).hexdigest()[:40]


def binding_of(session_id: str, caller: Caller) -> str:
    """Keyed with the id, so that a stored record gives no means to guess a token."""
    return hmac.digest(session_id.encode(), ascii(caller.binding).encode(), "sha256").hex() if caller.binding else ""


def _strength(credentials: Credentials) -> int:
    return 2 if credentials.headers else 1 if credentials.query else 0


class Home(Protocol):
    upstream: Upstream

    def used(self, session: "Session") -> None: ...

    def changed(self, session: "Session") -> None: ...

    def end(self, session: "Session", why: str) -> None: ...

    def drop(self, session: "Session", why: str) -> bool: ...


class SessionCall(Call):
    def __init__(self, message: Message, credentials: Credentials, session: "Session", stream: Stream) -> None:
        super().__init__(message, credentials)
        self.session = session
        self.stream = stream
        self._held = 0

    def outlive_request(self) -> None:
        """From now on the call is what holds its request's bytes."""
        if self in self.session.calls:
            self._held = self.message.size
            self.session.upstream.budget.charge(self._held, polite=True)

    def accepted(self) -> None:
        self.stream.accepted()

    def progressed(self, notification: bytes) -> None:
        if self.stream.streamable:
            self.stream.push(Event(Kind.NOTIFICATION, notification))
        elif gets := self.session.outbox.gets:
            gets[-1].push(Event(Kind.NOTIFICATION, notification))

    def ended(self, outcome: Message | Failure) -> None:
        if self._held:
            self.session.upstream.budget.release(self._held)
        self.deliver(outcome)
        self.session.call_ended(self)

    def deliver(self, outcome: Message | Failure) -> None:
        self.stream.respond(self.message.id, outcome)


class Session:
    channel: Channel
    revision = ""  # empty until `initialize`
    client_name = ""
    transport = "streamable-http"
    opening = False  # the handshake is under way
    pinned = False
    _dormant = False  # it has no connection to watch, so its timer is set for its end

    def __init__(self, home: Home, session_id: str, caller: Caller, epoch: int = 1) -> None:
        self.home = home
        self.upstream = home.upstream
        self.id = session_id
        self.key = key_of(session_id)
        self.holder = caller.holder
        self.binding = binding_of(session_id, caller)
        self.query = caller.credentials.query
        self.demands = _strength(caller.credentials)
        self.trusted: Credentials | None = caller.credentials
        self.created_at = self.last_used = self._stored_at = time.time()
        self.outbox = Outbox(self.upstream, epoch)
        self.calls: dict[SessionCall, None] = {}
        self._asked: dict[int, Event] = {}
        self._watch()

    @property
    def name(self) -> str:
        """For logs and listings."""
        return self.key[:8]

    @property
    def busy(self) -> bool:
        return bool(self.calls or self._asked or self.opening)

    @property
    def listening(self) -> bool:
        return bool(self.outbox.gets)

    # From the client.

    async def admit(self, caller: Caller, messages: list[Message]) -> None:
        """Changed credentials must satisfy the upstream before they get anything that the session holds."""
        credentials = caller.credentials
        if credentials == self.trusted:
            return
        if _strength(credentials) < self.demands:
            failure = Failure("unauthorized", "the session was opened with credentials, and this request has none")
            failure.challenge = "Bearer"
            raise failure
        # The upstream judges an answer itself, and mcp 1.2 deadlocks at a ping while it waits for one.
        only_answers = messages and not any(message.method for message in messages)
        if self.revision and not only_answers:
            self.touch()
            self.channel.start(call := Vouch(credentials))
            if isinstance(outcome := await call.outcome, Failure):
                raise outcome
            self.trusted = self.channel.link.credentials = credentials
            self._check_open()

    def _check_open(self) -> None:
        if self.outbox.closed:
            raise Failure("session_closed", "the session has ended")

    async def initialize(self, message: Message, caller: Caller) -> bytes:
        hello = bytes(message.fields.get("params", b"{}"))
        self.channel = Channel(self.upstream, self, hello, caller.credentials, self.holder)
        self.opening = True
        try:
            await self.channel.link.ready(caller.credentials)
        except BaseException:
            self.channel.close(Failure("session_closed", "the handshake failed"))  # an old client may try again
            raise
        finally:
            self.opening = False
        assert self.channel.link.greeting is not None
        return self._greet(message, caller, self.channel.link.greeting.members)

    def _greet(self, message: Message, caller: Caller, result: Mapping[str, object]) -> bytes:
        self.trusted, self.demands = caller.credentials, _strength(caller.credentials)
        self.revision = revisions.agree(rawjson.text(message.params.get("protocolVersion")))
        self.client_name = rawjson.text(rawjson.members_or_none(message.params.get("clientInfo")).get("name"))[:100]
        self.log("session opened", client=self.client_name, revision=self.revision, transport=self.transport)
        return jsonrpc.result(message.id, {**result, "protocolVersion": self.revision})

    def start(self, call: SessionCall) -> None:
        self.touch()
        self.home.used(self)
        limit = self.upstream.settings.max_calls
        if len(self.calls) >= limit:
            text = f"this session already has {limit} calls in flight (--max-calls). Wait for one to end."
            call.deliver(Failure("at_capacity", text))
            return
        self.calls[call] = None
        self._start(call)

    def _start(self, call: SessionCall) -> None:
        self.channel.start(call)

    async def tell(self, message: Message, credentials: Credentials) -> None:
        """Pass on a notification or a response."""
        self.touch()
        if not message.method:
            await self._answer(message, credentials)
        elif message.method == "notifications/cancelled":
            self._cancel(message)
        elif message.method != "notifications/initialized":  # the channel has sent its own
            await self._notify(message, credentials)

    async def _notify(self, message: Message, credentials: Credentials) -> None:
        await self.channel.notify(message, credentials)

    async def _answer(self, message: Message, credentials: Credentials) -> None:
        question = self.channel.questions.get(jsonrpc.our_id(message.id))
        if question:
            self._asked.pop(question.id, None)
            if failure := await asyncio.shield(self.channel.answer(question, message, credentials)):
                raise failure

    def _cancel(self, message: Message) -> None:
        request_id = message.params.get("requestId", b"")
        # Of several calls with one id, the oldest is the likeliest to have been given up.
        for call in self.calls:
            if jsonrpc.same_id(call.message.id, request_id):
                # The stream must end with a response: clients resume one that merely closes, for ever.
                self.channel.cancel(call, Failure("cancelled", "the client cancelled the request"), message)
                return

    def listen(self, last: EventId | None) -> Stream:
        self._check_open()
        self.touch()
        stream = self.outbox.listen(last)
        if self.revision:
            self.channel.link.keep()
        return stream

    # From the channel.

    def call_ended(self, call: SessionCall) -> None:
        del self.calls[call]
        self.last_used = time.time()
        if call.method in revisions.SETTERS:
            self.home.changed(self)

    def notified(self, message: Message) -> None:
        if message.method == "notifications/message":
            self._route().push(Event(Kind.LOG, message.encode()))
        else:
            self.outbox.standalone().push(Event(Kind.NOTIFICATION, message.encode()))

    def questioned(self, question: Question) -> None:
        self._asked[question.id] = event = Event(Kind.REQUEST, question.message.encode(id=question.id))
        self._route().push(event)
        self.upstream.loop.call_later(HELD_REQUEST_TIME, self._check_delivery, question.id)

    def withdrawn(self, question: Question, cancellation: Message) -> None:
        event = self._asked.pop(question.id, None)
        if event is None or self.outbox.closed:
            return
        stream = event.stream
        if event in stream.queue:
            stream.drop(event)
            return
        still_open = not stream.closed and (stream.owed > 0 or stream.unanswered is None)
        notice = Event(Kind.NOTIFICATION, cancellation.encode_params(requestId=question.id))
        (stream if still_open else self.outbox.standalone()).push(notice)

    def _route(self) -> Stream:
        return self.outbox.for_unattributed([call.stream for call in self.calls])

    def _check_delivery(self, question_id: int) -> None:
        event, question = self._asked.get(question_id), self.channel.questions.get(question_id)
        if event and question and not event.sequence and not event.stream.reader:
            del self._asked[question_id]
            if event in event.stream.queue:
                event.stream.drop(event)
            text = "the client has no stream open that could carry this request"
            self.channel.refuse(question, Failure("client_unavailable", text))

    # For the store.

    @property
    def movable(self) -> bool:
        """A session of the old transport ends with its stream."""
        return bool(self.revision) and self.transport == Session.transport

    @property
    def epoch(self) -> int:
        return self.outbox.epoch

    @property
    def ttl(self) -> float:
        return self.upstream.settings.session_ttl * 1.5  # the record is renewed in the first half of that surplus

    def record(self) -> Record:
        link = self.channel.link if self.revision else None
        return Record(
            epoch=self.epoch,
            upstream=self.upstream.name,
            transport=self.transport,
            revision=self.revision,
            client=self.client_name,
            binding=self.binding,
            demands=self.demands,
            created=self.created_at,
            level=link.level if link else "",
            hello=link.hello if link else b"",
            subscriptions=b"\n".join(link.subscriptions.values()) if link else b"",
        )

    def restore(self, record: Record, caller: Caller) -> None:
        self.revision, self.client_name, self.created_at = record.revision, record.client, record.created
        self.demands, self.trusted = record.demands, None if record.demands else NO_CREDENTIALS
        self.channel = Channel(self.upstream, self, record.hello, caller.credentials, self.holder)
        link = self.channel.link
        link.level, link.had_connection = record.level, True
        link.subscriptions = {rawjson.text(uri): uri for uri in record.subscriptions.splitlines()}
        self.log("session adopted", epoch=record.epoch)

    def let_go(self, why: str) -> None:
        self.home.drop(self, why)

    # Its life.

    def log(self, event: str, **fields: object) -> None:
        log.info(event, upstream=self.upstream.label, session=self.name, **fields)

    def touch(self) -> None:
        self.last_used = time.time()
        if self._dormant:
            self._dormant = False
            self._timer.cancel()
            self._watch()

    def _watch(self) -> None:
        settings = self.upstream.settings
        left = self.last_used + settings.session_ttl - time.time()
        delay = left if self._dormant else min(settings.idle_timeout, settings.session_ttl) / 4
        self._timer = self.upstream.loop.call_later(delay, self._check_idle)

    def _check_idle(self) -> None:
        if self.busy or self.listening:
            self.last_used = time.time()
        quiet, settings = time.time() - self.last_used, self.upstream.settings
        if quiet >= settings.session_ttl:
            self.home.end(self, "expired")
            return
        self._dormant = quiet >= settings.idle_timeout and bool(self.revision) and self._rest()
        if self.last_used - self._stored_at > settings.session_ttl / 4:
            self._stored_at = self.last_used
            self.home.changed(self)
        self._watch()

    def _rest(self) -> bool:
        """Give up the connection. False if one is still being made."""
        if self.channel.link.connection:
            self.log("session idle")
            self.channel.link.disconnect()
        return self.channel.link.state is not State.CONNECTING

    def evict(self) -> None:
        self.home.end(self, "evicted at --max-sessions")

    def close(self, failure: Failure) -> None:
        self._dormant = False
        self._timer.cancel()
        self._leave_channel(failure)
        self.outbox.close()

    def _leave_channel(self, failure: Failure) -> None:
        if hasattr(self, "channel"):
            self.channel.close(failure)
