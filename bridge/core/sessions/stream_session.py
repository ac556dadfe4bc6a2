"""The session of a client that begins with `initialize`, whatever carries its messages."""

from collections.abc import Callable

from bridge.core.base.caller import Caller, Credentials
from bridge.core.base.plain import Plain
from bridge.core.base.process import ignore
from bridge.core.calls.call import ACCEPTANCE, Call
from bridge.core.calls.conversation import Conversation, GiveUp
from bridge.core.calls.question import Question
from bridge.core.delivery.outbox import Outbox
from bridge.core.delivery.stream import Event, Kind, Reader, Stream
from bridge.core.link.dialer import Dialer
from bridge.core.link.send import Confirm
from bridge.core.link.setup import OWN_PARAMS, Greeting, Setup
from bridge.core.pool.pool import Pool
from bridge.core.sessions.record import Record
from bridge.core.sessions.session import Session
from bridge.core.sessions.sources import OwnSource, SharedSource
from bridge.core.status.clients import CHANNELS
from bridge.errors import Failure
from bridge.wire import mend, programs, rawjson, revisions, server_errors
from bridge.wire import message as jsonrpc
from bridge.wire.event_id import EventId
from bridge.wire.message import Message, Outcome

# A client that has closed its GET stream, and lives, opens another within this time.
_RETURN_SECONDS = 2.0


class StreamSession(Session):
    """It has streams to its client, in its outbox, and a source that gives it a conversation."""

    def __init__(
        self,
        dialer: Dialer,
        pool: Pool,
        session_id: str,
        caller: Caller,
        transport: str,
        on_end: Callable[[Session], None],
    ) -> None:
        super().__init__(dialer, session_id, caller, transport, on_end)
        self.outbox = Outbox(self.upstream, dialer.limits.budget, dialer.status.tally, self.share, self._refuse)
        self._pool = pool
        self._opening = False  # `initialize` is under way
        self._source: OwnSource | SharedSource = self._own_source(OWN_PARAMS, caller)  # until `initialize`

    @property
    def conversation(self) -> Conversation:
        return self._source.conversation

    @property
    def calls_in_flight(self) -> int:
        return len(self.outbox.calls)

    @property
    def listening(self) -> bool:
        return self.outbox.listening

    @property
    def working(self) -> bool:
        return self._opening or bool(self.outbox.calls) or self.outbox.awaits_return

    @property
    def owes_result(self) -> bool:
        return self.busy or any(stream.unanswered for stream in self.outbox.streams.values())

    @property
    def primed(self) -> bool:
        """Its streams begin with an event that has an id and no data. Older clients choke on that."""
        return self.revision >= revisions.NEWEST_HANDSHAKE and not self.outbox.program.chokes_on_priming

    # From the client.

    def initialize(self, request: Message, caller: Caller, done: Callable[[bytes | Failure], object]) -> GiveUp:
        """`done` gets the response. After a failure, the client may try again."""
        if self.revision or self._opening or self.closed:
            raise Failure("invalid_request", "this session is past its `initialize`")
        status = self._dialer.status

        def greeted(outcome: Greeting | Failure) -> None:
            self._opening = False
            if isinstance(outcome, Failure):
                self._source.close(outcome)
                done(outcome)
                return
            self._trusted = caller.credentials
            self._strength = caller.credentials.strength
            self.revision = revisions.agree(rawjson.text(request.params.get("protocolVersion")))
            self._log_opening("session opened")
            status.clients.answered(status.clients.seen(self.client))
            done(jsonrpc.result(request.id, {**self._source.offer(outcome), "protocolVersion": self.revision}))

        request = mend.from_client(request, status.mended)
        self.client_name = jsonrpc.client_name(request.params.get("clientInfo"))
        self._choose_source(bytes(request.fields.get("params", b"{}")), caller)
        self._opening = True
        return self.conversation.greet(caller.credentials, greeted)

    def call(self, request: Message, sender: Caller, stream: Stream, judged: Confirm | None = None) -> Call:
        """`judged` hears once whether the upstream denies the credentials. It returns true if it tells the client."""
        self.touch(for_call=True)
        reply = _Reply(self, stream, judged, request)
        call = Call(self.upstream, self._dialer.status, self._dialer.inquiry, request, sender.credentials, reply)
        call.introduce((self.client_name, self.transport, self.revision), self.caller, self.name, sender.logged)
        if len(self.outbox.calls) >= self.upstream.settings.max_calls:
            call.refuse(self._too_many_calls())
            return call
        self.outbox.add_call(call, stream)
        if stream.unanswered is None:
            reply.hold_request()
        else:
            stream.when_cut(reply.hold_request)  # a dropped POST does not cancel its calls
        self._source.start(call)
        return call

    def tell(self, message: Message, credentials: Credentials, done: Confirm) -> GiveUp | None:
        """Pass on a notification or an answer."""

        def delivered(outcome: Outcome) -> None:
            done(outcome if isinstance(outcome, Failure) else None)

        self.touch()
        conversation = self.conversation
        method = message.method
        if not method and (question := conversation.questions.open.get(jsonrpc.our_id(message.id))):
            self.outbox.answered(question)
            conversation.answer(question, message, credentials, done)
            return None
        # A conversation sends its own `initialized`, and one that is shared has declared no roots.
        pointless = ("", "notifications/initialized", "notifications/roots/list_changed" if conversation.shared else "")
        if method == "notifications/cancelled":
            self._cancel(message)
        elif method not in pointless:
            return conversation.request(message, credentials, delivered, ACCEPTANCE)
        done(None)
        return None

    def listen(self, last: EventId | None, reader: Reader) -> Stream:
        if self.closed:
            raise Failure("session_closed", "the session has ended")
        self.touch()
        already_read = list(self.outbox.gets)
        stream = self.outbox.listen(last, reader)
        if stream.unanswered is None and stream not in already_read:
            stream.when_cut(self._stopped_listening)
        if self.revision:
            self.conversation.line.stay_connected()
        return stream

    def limit_reading(self, stream: Stream, due: float | None) -> None:
        """Have the present reader end its response by then, but only if the client would come back for the rest."""
        if due is not None and self.primed and stream.takes_events:
            stream.pause_at(due)

    def _cancel(self, notice: Message) -> None:
        request_id = notice.params.get("requestId", b"")
        # Of several calls with one id, the oldest is the likeliest to have been given up.
        for call in self.outbox.calls:
            if jsonrpc.same_id(call.message.id, request_id):
                # The stream must end with a response: clients resume one that merely closes, for ever.
                call.cancel(Failure("cancelled", "the client cancelled the request"), notice)
                return

    def _stopped_listening(self) -> None:
        self.touch()  # its idle time counts from now
        if not self.outbox.gets:
            self._seems_to_have_left(_RETURN_SECONDS)

    def _refuse(self, question: Question, failure: Failure) -> None:
        self.conversation.questions.refuse(question, failure)

    def call_ended(self, call: Call) -> None:
        self.outbox.remove_call(call)
        self.last_used = self._clock.now
        if call.message.method in revisions.SETTERS:
            self._source.setter_ended()
            self.save()

    # Its conversation.

    def _choose_source(self, initialize_params: bytes, caller: Caller) -> None:
        self._source.close(Failure("session_closed", "the session has a new conversation"))
        self.outbox.introduce(self.client_name, self.epoch)
        if self.upstream.settings.sharing == "single":
            self._source = SharedSource(self._pool.common_lane(caller), caller, self.outbox)
        else:
            self._source = self._own_source(initialize_params, caller)

    def _own_source(self, initialize_params: bytes, caller: Caller) -> OwnSource:
        setup = Setup(initialize_params)
        hasty = programs.named(self.client_name).hasty
        conversation = Conversation(self._dialer, self.outbox, setup, caller, self._end_if_idle, hasty=hasty)
        conversation.belongs_to(self.name)
        return OwnSource(conversation)

    def _join(self, record: Record, caller: Caller) -> None:
        self._choose_source(record.hello, caller)
        self._source.restore(record.level, {rawjson.text(uri): uri for uri in record.subscriptions.splitlines()})

    def _subscriptions(self) -> list[bytes]:
        return self._source.subscriptions

    def _leave(self, failure: Failure) -> None:
        self._source.close(failure)
        self.outbox.close()


class _Reply(Plain):
    """The sink of a session's call."""

    _session: StreamSession
    _stream: Stream
    _judged: Confirm | None
    _request: Message | None  # until the call has ended
    _held: int = 0

    def hold_request(self) -> None:
        """Whatever brought the request is over, so from now on it is the call that holds its bytes."""
        if self._request and not self._held:
            self._held = self._request.size
            self._session.outbox.charge(self._held)

    def accepted(self) -> None:
        self._stream.accepted()
        if self._judged:
            self._judge(None)

    def progressed(self, notification: bytes) -> None:
        if self._stream.form != "json":
            self._stream.push(Event(Kind.NOTIFICATION, notification))
        elif gets := self._session.outbox.gets:
            gets[-1].push(Event(Kind.NOTIFICATION, notification))

    def ended(self, call: Call, outcome: Outcome) -> None:
        self._request = None
        if self._held:
            self._session.outbox.charge(-self._held)
        failure = outcome if isinstance(outcome, Failure) else None
        denied = self._judged and self._judge(failure if failure and failure.denies_client else None)
        # On one channel, no POST waits for the end of a cancelled call.
        unwanted = failure and failure.reason == "cancelled" and self._session.transport in CHANNELS
        if not (denied or unwanted):
            if isinstance(outcome, Message) and outcome.error:
                outcome = server_errors.for_session(outcome, self._session.revision)
            self._stream.respond(call.message.id, outcome)
        self._session.call_ended(call)

    def _judge(self, denial: Failure | None) -> bool:
        """Whether a denial has reached the client this way."""
        judged = self._judged or ignore
        self._judged = None
        return bool(judged(denial) and denial)
