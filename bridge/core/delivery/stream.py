"""Messages on their way to a client."""

from collections import deque
from collections.abc import Callable
from enum import Enum, IntEnum, auto
from typing import Literal, Protocol, cast

import msgspec
from msgspec import Raw

from bridge.core.base.clock import NO_TIMER, Timer
from bridge.core.base.plain import Plain
from bridge.core.base.upstream import Upstream
from bridge.errors import Failure
from bridge.wire import message as jsonrpc
from bridge.wire.large import Encoded, Large

MAX_QUEUED = 8 << 20  # bytes of notifications that a client has not taken yet
_OVERHEAD = 256  # what an event costs beyond its bytes
_RESPONSE_OVERHEAD = 1792  # a response also keeps its call's stream alive

# How a POST is answered: as JSON, as events from the moment that the server accepts it, or as need be.
Form = Literal["auto", "json", "sse"]


class Kind(Enum):
    NOTIFICATION = auto()
    LOG = auto()  # a notification that any stream may carry
    REQUEST = auto()
    RESPONSE = auto()


class Event(Plain):
    """One message in a stream's queue, or in the copies that are kept for resumption."""

    kind: Kind
    data: Encoded
    answers: bytes = b""  # the client's request id
    failure: Failure | None = None
    stream: "Stream" = cast("Stream", None)  # set when it is queued
    at: float = 0.0
    sequence: int = 0  # set when a reader takes it
    holders: int = 1  # its buffer, and each writer that has taken it. It counts in the budget until none is left
    is_copy: bool = False  # it is kept for resumption
    size: int = 0
    weight: int = 0  # its share of MAX_QUEUED

    def __post_init__(self) -> None:
        self.size = len(self.data) + (_RESPONSE_OVERHEAD if self.answers else _OVERHEAD)
        if not self.answers and self.kind is not Kind.REQUEST:
            self.weight = min(self.size, MAX_QUEUED // 3)  # so that one very large notification still gets through

    @property
    def spare(self) -> int:
        """The bytes that forgetting its copy would free."""
        return self.size if self.is_copy and self.holders == 1 else 0

    def mark_as_copy(self, is_copy: bool) -> None:
        self.is_copy = is_copy

    def queued_on(self, stream: "Stream") -> None:
        self.stream = stream
        self.sequence = 0

    def stamp(self, now: float) -> None:
        self.at = now

    def taken(self, sequence: int) -> None:
        self.sequence = sequence
        self.holders += 1

    def let_go(self) -> int:
        """Returns the bytes that this has freed."""
        self.holders -= 1
        return 0 if self.holders else self.size

    def replace_with(self, failure: Failure) -> int:
        """Returns the bytes that this has freed."""
        before = self.size
        self.failure = failure
        self.data = jsonrpc.error(self.answers, failure)
        self.size = len(self.data) + _RESPONSE_OVERHEAD
        return before - self.size


class StreamState(IntEnum):
    UNREAD = auto()  # it has no HTTP response, yet or any more
    UNDECIDED = auto()  # its response has not begun, and may still be one JSON body
    STREAMING = auto()
    ENDING = auto()  # nothing will follow what is queued
    CLOSED = auto()


UNREAD, UNDECIDED, STREAMING, ENDING, CLOSED = StreamState
_MOVES = {
    UNREAD: {UNDECIDED, STREAMING, CLOSED},
    UNDECIDED: {STREAMING, UNREAD, CLOSED},
    STREAMING: {ENDING, UNREAD, CLOSED},
    ENDING: {CLOSED},
}


class Reader(Protocol):
    """Writes a stream to its client, as one HTTP response for example."""

    def wake(self) -> None:
        """The stream has changed, or has been quiet for --keepalive."""


class Keeper(Protocol):
    """The buffer that a stream belongs to, which counts its events and keeps copies of them."""

    upstream: Upstream
    share: int

    def add_stream(self, stream: "Stream", number: int) -> int: ...

    def remove_stream(self, stream: "Stream") -> None: ...

    def charge(self, size: int) -> None: ...

    def weigh(self, weight: int) -> None: ...

    def grown(self, event: Event) -> None: ...

    def taken(self, event: Event) -> None: ...

    def written(self, events: list[Event]) -> None: ...

    def let_go(self, event: Event) -> None: ...

    def detached(self, stream: "Stream") -> None: ...

    def event_id(self, stream: "Stream", event: Event | None) -> bytes: ...


class Stream(Plain):
    """The messages for one reader. In a session it can outlive that reader, and go on with another."""

    buffer: Keeper
    unanswered: list[bytes] | None  # request ids, as far as the client knows; None for a stream without end
    form: Form = "auto"
    number: int = 0
    state: StreamState = UNREAD
    owed: int = 0  # responses that have not come yet
    queue: deque[Event] = msgspec.field(default_factory=deque)
    weight: int = 0
    reader: Reader | None = None
    resumable: bool = False  # the client has seen an event id
    must_pause: bool = False  # its reader is to end its response, and the client will resume it
    _sole: Encoded | None = None  # a response that is all there is, and so never needs the queue
    _sole_size: int = 0  # as charged to the budget
    _may_hold_logs: bool = False  # or requests. It spares a search of a long queue
    _on_cut: tuple[Callable[[], None], ...] = ()
    _quiet_timer: Timer = NO_TIMER
    _pause_timer: Timer = NO_TIMER

    def __post_init__(self) -> None:
        self.number = self.buffer.add_stream(self, self.number)
        self.owed = len(self.unanswered or ())

    def _move(self, state: StreamState) -> None:
        assert state in _MOVES[self.state], (self.state, state)
        self.state = state
        self._wake()

    def _wake(self) -> None:
        if self.reader:
            self.reader.wake()

    @property
    def takes_events(self) -> bool:
        """It can carry more than responses."""
        return self.form != "json" and self.state is not CLOSED

    @property
    def finished(self) -> bool:
        ending = self.state in (ENDING, CLOSED)
        return not self.queue and (ending or (self.unanswered is not None and not self.owed))

    # For its reader.

    def attach(self, reader: Reader, *, streaming: bool) -> None:
        """A reader that it had before is woken, and finds itself replaced."""
        if self.state is UNREAD:
            self._move(STREAMING if streaming else UNDECIDED)
        else:
            self._wake()
        self.reader = reader
        self.must_pause = False
        self._pause_timer.cancel()
        if not streaming and self.form != "json":
            self.wait()

    def wait(self) -> None:
        """The reader has nothing to write. It is woken after --keepalive at the latest."""
        upstream = self.buffer.upstream
        seconds = upstream.settings.keepalive
        due = upstream.clock.now + seconds
        self._quiet_timer.cancel()
        # Rounded down, so that thousands of quiet streams share a few wake-ups.
        self._quiet_timer = upstream.clock.at(due - due % (seconds / 50), self.start_streaming)

    def pause_at(self, due: float) -> None:
        """For the present reader."""
        self._pause_timer = self.buffer.upstream.clock.at(due, self.pause)

    def pause(self) -> None:
        """It is the bridge that ends the present response, and not the client."""
        self.must_pause = True
        self.start_streaming()

    def take_sole(self) -> Encoded | None:
        """The response, if that is all that the stream will ever have."""
        sole = self._sole
        self._sole = None
        return sole

    def prime(self) -> bytes:
        """An id from which the client can resume it, before any event."""
        self.resumable = True
        return self.buffer.event_id(self, None)

    def take(self, *, with_id: bool = False) -> Event:
        """Whoever takes an event calls `buffer.written` when it needs it no more."""
        event = self.queue.popleft()
        self.resumable = with_id
        if event.weight:
            self._weigh(-event.weight)
        elif event.answers and self.unanswered and event.answers in self.unanswered:
            self.unanswered.remove(event.answers)
        self.buffer.taken(event)
        return event

    def detach(self, reader: Reader) -> None:
        """The reader's response has ended, or was cut."""
        if self.reader is not reader:
            return
        self._quiet_timer.cancel()
        self._pause_timer.cancel()
        if self._sole_size:
            self.buffer.charge(-self._sole_size)
            self._sole_size = 0
        on_cut = self._on_cut
        self._on_cut = ()
        self.reader = self._sole = None
        if not (self.owed or self.queue or self.unanswered is None):
            self.close()  # it has said all that it had to
            return
        if self.state in (UNDECIDED, STREAMING):
            self._move(UNREAD)
        self.buffer.detached(self)
        for action in on_cut if self.owed or self.unanswered is None else ():
            action()

    # For whoever has messages.

    def when_cut(self, action: Callable[[], None]) -> None:
        """It is called if the stream loses its reader before it has finished."""
        self._on_cut += (action,)

    def expect(self, request_id: bytes, *, still_owed: bool) -> None:
        """A client that resumes it has not seen the response to this request."""
        if self.unanswered is not None:
            self.unanswered.append(request_id)
        if still_owed:
            self.owed += 1

    def push(self, event: Event) -> None:
        if event.answers:
            self.owed -= 1
        if self.state is CLOSED:
            event.queued_on(self)
        else:
            self.add(event)
            self.buffer.grown(event)
            if event.answers:
                self._wake()
            else:
                self.start_streaming()

    def respond(self, request_id: bytes, outcome: jsonrpc.Outcome) -> None:
        if isinstance(outcome, Failure):
            self.push(Event(Kind.RESPONSE, jsonrpc.error(request_id, outcome), request_id, outcome))
        else:
            self.respond_with(request_id, outcome.readdressed(Raw(request_id)))

    def respond_with(self, request_id: bytes, data: Encoded) -> None:
        if self.owed == 1 and self.state is UNDECIDED and self.form != "sse" and not self.queue:
            self._sole = data
            self.owed = 0
            if isinstance(data, Large):  # writing it takes a while
                self._sole_size = len(data)
                self.buffer.charge(self._sole_size)
            self._wake()
        else:
            self.push(Event(Kind.RESPONSE, data, request_id))

    def accepted(self) -> None:
        """The upstream has taken a request of this stream."""
        if self.form == "sse":
            self.start_streaming()

    def start_streaming(self) -> None:
        if self.state is UNDECIDED and self._sole is None:
            self._move(STREAMING)
        else:
            self._wake()

    def add(self, event: Event, *, first: bool = False) -> None:
        """Queue an event that the buffer already counts."""
        event.queued_on(self)
        if event.kind is not Kind.NOTIFICATION:
            self._may_hold_logs = True
        (self.queue.appendleft if first else self.queue.append)(event)
        if event.weight:
            self._weigh(event.weight)

    def extract(self, wanted: Callable[[Event], object]) -> list[Event]:
        """Take some events out of the queue. The buffer still counts them."""
        found = list[Event]()
        kept = deque[Event]()
        for event in self.queue:
            (found if wanted(event) else kept).append(event)
        self.queue = kept
        self._weigh(-sum(event.weight for event in found))
        return found

    def move_to(self, other: "Stream", kinds: tuple[Kind, ...] = tuple(Kind)) -> None:
        for event in self.extract(lambda event: event.kind in kinds):
            other.add(event)
            other.start_streaming()

    def move_logs_and_requests_to(self, other: "Stream") -> None:
        if self._may_hold_logs:
            self._may_hold_logs = False
            self.move_to(other, (Kind.LOG, Kind.REQUEST))

    def drop(self, unwanted: Callable[[Event], object]) -> int:
        dropped = self.extract(unwanted)
        for event in dropped:
            self.buffer.let_go(event)
        return len(dropped)

    def end(self) -> None:
        """Nothing more will come. A reader still gets what is queued."""
        if self.state is UNREAD:
            self.close()
        elif self.state is STREAMING:
            self._move(ENDING)

    def close(self) -> None:
        """Nobody will read the rest."""
        if self.state is not CLOSED:
            self._move(CLOSED)
            if self.queue:
                self.drop(lambda _: True)
            self.buffer.remove_stream(self)

    def _weigh(self, weight: int) -> None:
        self.weight += weight
        self.buffer.weigh(weight)
