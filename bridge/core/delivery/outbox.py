"""A session's streams: which one carries a message that names no call, and how a cut one is resumed.

A response or progress goes to its call's stream. A log or a request goes to the only call in flight, unless its POST
has dropped; else to the GET stream; else to the newest call that can stream; else to the next stream. A request's
cancellation follows that request. Anything else goes to the GET stream, or is held for it.
"""

from collections import Counter
from collections.abc import Callable, Iterable

from bridge.core.base.clock import Timer
from bridge.core.base.process import ignore
from bridge.core.base.upstream import Upstream
from bridge.core.calls.call import Call
from bridge.core.calls.conversation import Conversation
from bridge.core.calls.question import Question
from bridge.core.delivery.buffer import Buffer
from bridge.core.delivery.stream import Event, Form, Kind, Reader, Stream, StreamState
from bridge.core.limits.budget import Budget
from bridge.core.status.tally import Tally
from bridge.errors import MAY_HAVE_RUN, Failure
from bridge.wire import programs
from bridge.wire.event_id import EventId
from bridge.wire.message import Message

MAX_GETS = 4
# How long a server's request waits for a stream that can carry it.
UNDELIVERED_SECONDS = 5.0
# Clients resume a stream a second after it has ended.
RESUME_SECONDS = 3.0


class Outbox(Buffer):
    """The audience of a session's conversation."""

    pinned = False
    rested = staticmethod(ignore)

    def __init__(self, upstream: Upstream, budget: Budget, tally: Tally, share: int) -> None:
        super().__init__(upstream, budget, tally, share)
        self._epoch = 1
        self.program = programs.ORDINARY
        self.gets: list[Stream] = []
        self.calls: dict[Call, Stream] = {}  # those in flight, oldest first
        self._refuse: Callable[[Question, Failure], None] = ignore  # a question that no stream has taken
        self._asked: dict[Question, tuple[Event, Timer]] = {}
        self._held: Stream | None = None  # has no reader: what waits for the next stream
        self._resumed_by = 0.0  # the stream of a call that last lost its reader

    @property
    def listening(self) -> bool:
        return bool(self.gets)

    @property
    def owes_result(self) -> bool:
        """The client may yet come back for one."""
        return any(stream.unanswered for stream in self.streams.values())

    @property
    def working(self) -> bool:
        """It has a call in flight, or a result that the client is about to come back for."""
        return bool(self.calls) or (self.upstream.clock.now < self._resumed_by and self.owes_result)

    def serve(self, conversation: Conversation) -> None:
        self._refuse = conversation.questions.refuse

    def introduce(self, client_name: str, epoch: int) -> None:
        self.program = programs.named(client_name)
        self._epoch = epoch

    def add_call(self, call: Call, stream: Stream) -> None:
        self.calls[call] = stream

    def remove_call(self, call: Call) -> None:
        self.calls.pop(call, None)

    def standalone(self) -> Stream:
        """The newest GET stream, or the place where messages wait for one."""
        if self.gets:
            return self.gets[-1]
        stream = self._held or Stream(self, None)
        if self.closed:
            stream.close()
        else:
            self._held = stream
        return stream

    def end(self, failure: Failure) -> None:
        """Its calls have ended already."""
        self.close()
        self._held = None
        self._refuse = ignore

    # From the client.

    def stream_for(self, request_ids: list[bytes], form: Form, reader: Reader) -> Stream:
        """The stream of a POST. It carries held logs and requests, for clients that never open a GET."""
        stream = Stream(self, request_ids, form)
        stream.attach(reader, streaming=False)
        if self._held and stream.takes_events:
            self._held.move_logs_and_requests_to(stream)
        return stream

    def listen(self, last: EventId | None, reader: Reader) -> Stream:
        """The stream of a GET, which may resume an earlier one."""
        known = last is not None and last.epoch == self._epoch
        if last and last.unanswered is not None:
            stream = self._resume(last, known)
            stream.attach(reader, streaming=True)
            return stream
        stream = self._rewound(last, None) if last and known else Stream(self, None)
        stream.attach(reader, streaming=True)
        if stream in self.gets:
            self.gets.remove(stream)
        self.gets.append(stream)
        if len(self.gets) > MAX_GETS:
            self.detached(self.gets[0])
        if self._held:
            self._held.move_to(stream)
        for dropped in [each for each in self.calls.values() if each.reader is None]:
            dropped.move_to(stream, (Kind.REQUEST,))
        return stream

    def answered(self, question: Question) -> None:
        if asked := self._asked.pop(question, None):
            asked[1].cancel()

    def _resume(self, last: EventId, known: bool) -> Stream:
        stream = self._rewound(last, []) if known else Stream(self, [])
        assert stream.unanswered is not None
        for request_id in (Counter(last.unanswered) - Counter(stream.unanswered)).elements():
            stream.expect(request_id, still_owed=True)
            text = f"the bridge no longer has this call or its result. {MAY_HAVE_RUN}"
            stream.respond(request_id, Failure("result_gone", text))
        if not stream.unanswered:
            stream.close()
            raise Failure("http_method_not_allowed", "that stream has finished, and nothing is left to resume")
        return stream

    def _rewound(self, last: EventId, request_ids: list[bytes] | None) -> Stream:
        stream = self.streams.get(last.stream)
        if stream is None or not stream.resumable or (stream.unanswered is None) != (request_ids is None):
            number = 0 if stream or last.stream > self._counter else last.stream
            # Under its old number the client's id still fits, should it be cut again before anything is written.
            stream = Stream(self, request_ids, number=number, resumable=bool(number))
        self.rewind(stream, last.sequence)
        return stream

    def detached(self, stream: Stream) -> None:
        if stream in self.gets:
            self.gets.remove(stream)
        elif stream.resumable and not (stream.finished or self.closed):
            self.expire_later()
            self._resumed_by = self.upstream.clock.now + RESUME_SECONDS
            if self.gets:  # its client may never resume it
                stream.move_to(self.gets[-1], (Kind.REQUEST,))
            return
        if stream.queue and not self.closed:
            kinds = (Kind.LOG, Kind.REQUEST) if stream.unanswered else tuple(Kind)
            stream.move_to(self.standalone(), kinds)
        stream.close()

    def event_id(self, stream: Stream, event: Event | None) -> bytes:
        sequence = event.sequence if event else self._next_number()
        return EventId(self._epoch, stream.number, sequence, stream.unanswered).encode()

    # From the conversation.

    def notified(self, message: Message, call: Call | None = None) -> None:
        is_log = message.method == "notifications/message"
        stream = self._stream_of(call) if is_log or call else self.standalone()
        stream.push(Event(Kind.LOG if is_log else Kind.NOTIFICATION, message.encode()))

    def questioned(self, question: Question) -> None:
        event = Event(Kind.REQUEST, programs.question_for(self.program, question.message).encode(id=question.id))

        def check_delivery() -> None:
            if not event.sequence and not event.stream.reader:
                del self._asked[question]
                event.stream.drop(lambda queued: queued is event)
                text = "the client has no stream open that could carry this request"
                self._refuse(question, Failure("client_unavailable", text))

        self._asked[question] = event, self.upstream.clock.after(UNDELIVERED_SECONDS, check_delivery)
        self._stream_of(question.call).push(event)

    def withdrawn(self, question: Question, cancellation: Message) -> None:
        if question not in self._asked:
            return
        event, timer = self._asked.pop(question)
        timer.cancel()
        stream = event.stream
        if not stream.drop(lambda queued: queued is event):
            still_open = stream.state is not StreamState.CLOSED and (stream.owed > 0 or stream.unanswered is None)
            notice = Event(Kind.NOTIFICATION, cancellation.encode_params(requestId=question.id))
            (stream if still_open else self.standalone()).push(notice)

    def _stream_of(self, call: Call | None) -> Stream:
        """Where a message of that call goes. Without one, it may belong to any call in flight."""
        if call in self.calls:
            streams: Iterable[Stream] = [self.calls[call]]
        elif len(self.calls) > 1 and self.gets:
            return self.gets[-1]
        else:
            streams = reversed(self.calls.values())
        able = (stream for stream in streams if stream.takes_events and (stream.reader or not self.gets))
        return next(able, None) or self.standalone()
