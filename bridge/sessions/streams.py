"""Messages on their way to a client, and the bounds on how many are held."""

import asyncio
from collections import deque
from collections.abc import Callable
from enum import Enum, auto

from msgspec import Raw

from bridge.errors import Failure
from bridge.logs import log
from bridge.upstream.server import Upstream
from bridge.wire import message as jsonrpc
from bridge.wire.large import Encoded

MAX_QUEUED = 8 << 20  # of notifications that a client has not taken yet
MAX_REPLAY = 2 << 20  # of messages that it has, in case they were lost on the way
HOLD_TIME = 300.0
_OVERHEAD = 256  # what an event costs beyond its bytes
_RESPONSE_OVERHEAD = 1792  # a response also keeps its call's stream alive


class Kind(Enum):
    NOTIFICATION = auto()
    LOG = auto()  # a notification that any stream may carry
    REQUEST = auto()
    RESPONSE = auto()


class Event:
    __slots__ = ("answers", "at", "data", "failure", "kind", "sequence", "size", "stream", "weight")
    stream: "Stream"
    at: float

    def __init__(self, kind: Kind, data: Encoded, answers: bytes = b"", failure: Failure | None = None) -> None:
        self.kind = kind
        self.data = data
        self.size = len(data) + (_RESPONSE_OVERHEAD if answers else _OVERHEAD)
        self.answers = answers  # the client's request id
        self.failure = failure
        self.sequence = 0  # set when a writer takes it
        # Its share of MAX_QUEUED. Capped, so that one very large notification still gets through.
        self.weight = 0 if answers or kind is Kind.REQUEST else min(self.size, MAX_QUEUED // 3)


class Stream:
    """The messages for one HTTP response. It can outlive that response, and go on in another."""

    def __init__(self, buffer: "Buffer", request_ids: list[bytes] | None, number: int = 0) -> None:
        self.buffer = buffer
        self.number = number or buffer.next_number()
        self.unanswered = request_ids  # as far as the client knows; None for a stream without end
        self.owed = len(request_ids or ())  # responses that have not come yet
        self.queue: deque[Event] = deque()
        self.weight = 0
        self.sole: Encoded | None = None  # a response that is all there is, and so never needs the queue
        self.reader: object = None  # whoever writes it to the client now
        self.streamable = True  # the client takes an event stream
        self.eager = False  # stream as soon as the upstream has accepted the request
        self.live = False  # it can no longer be one JSON body
        self.resumable = False  # the client has seen an event id
        self.ending = False  # nothing will follow what is queued
        self.closed = False
        self._waiter: asyncio.Future[None] | None = None
        buffer.streams[self.number] = self

    @property
    def finished(self) -> bool:
        return not self.queue and (self.ending or (self.unanswered is not None and not self.owed))

    def push(self, event: Event) -> None:
        if event.answers:
            self.owed -= 1
        else:
            self.live = True
        if not self.closed:
            self.add(event)
            self.buffer.grown(event)
            self.wake()

    def respond(self, request_id: bytes, outcome: jsonrpc.Message | Failure) -> None:
        if isinstance(outcome, Failure):
            self.push(Event(Kind.RESPONSE, jsonrpc.error(request_id, outcome), request_id, outcome))
        else:
            self.respond_with(request_id, outcome.readdressed(Raw(request_id)))

    def respond_with(self, request_id: bytes, data: Encoded) -> None:
        if self.owed == 1 and self.reader and not (self.live or self.eager or self.queue):
            self.sole, self.owed = data, 0
            self.wake()
        else:
            self.push(Event(Kind.RESPONSE, data, request_id))

    def accepted(self) -> None:
        """The upstream has taken a request of this stream."""
        if self.eager:
            self.go_live()

    def time_is_up(self) -> None:
        """It has been quiet for --keepalive."""
        self.go_live()

    def go_live(self) -> None:
        self.live = True
        self.wake()

    def wake(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter and not waiter.done():
            waiter.set_result(None)

    def changed(self) -> asyncio.Future[None]:
        if self._waiter:  # a reader that has been replaced
            self.wake()
        self._waiter = self.buffer.upstream.loop.create_future()
        return self._waiter

    def take(self) -> Event:
        event = self.queue.popleft()
        self._weigh(-event.weight)
        if event.answers and self.unanswered and event.answers in self.unanswered:
            self.unanswered.remove(event.answers)
        self.buffer.taken(event)
        return event

    def add(self, event: Event, *, first: bool = False) -> None:
        """Queue an event that the buffer already counts."""
        event.stream, event.sequence = self, 0
        (self.queue.appendleft if first else self.queue.append)(event)
        self._weigh(event.weight)

    def remove(self, event: Event) -> None:
        self.queue.remove(event)
        self._weigh(-event.weight)

    def move_to(self, other: "Stream", kinds: tuple[Kind, ...] = tuple(Kind)) -> None:
        for event in [event for event in self.queue if event.kind in kinds]:
            self.remove(event)
            other.add(event)
            other.go_live()

    def drop(self, event: Event) -> None:
        self.remove(event)
        self.buffer.shrunk(event.size)

    def close(self) -> None:
        """Nobody will read the rest."""
        self.ending = self.closed = True
        while self.queue:
            self.drop(self.queue[0])
        if self.buffer.streams.get(self.number) is self:
            del self.buffer.streams[self.number]
        self.wake()

    def _weigh(self, weight: int) -> None:
        self.weight += weight
        self.buffer.weight += weight


class Buffer:
    """Everything that is held for one session, or for one request without a session."""

    def __init__(self, upstream: Upstream) -> None:
        self.upstream = upstream
        self.streams: dict[int, Stream] = {}
        self.replay: deque[Event] | tuple[()] = ()  # an empty deque is half a kilobyte
        self.size = self.weight = self._replay_weight = self._counter = 0
        self.closed = self._warned = False
        self._timer: asyncio.TimerHandle | None = None

    def next_number(self) -> int:
        """Numbers streams and events alike."""
        self._counter += 1
        return self._counter

    def grown(self, event: Event) -> None:
        upstream = self.upstream
        event.at = upstream.loop.time()
        upstream.budget.holders.add(self)
        self.size += event.size
        upstream.budget.charge(event.size)
        if self.weight > MAX_QUEUED:
            self._drop_notifications(until=lambda: self.weight <= MAX_QUEUED * 3 // 4)
        if event.stream.reader is None:
            self.expire_later()

    def shrunk(self, size: int) -> None:
        self.size -= size
        self.upstream.budget.release(size)
        if not self.size:
            self.upstream.budget.holders.discard(self)

    def taken(self, event: Event) -> None:
        event.sequence = self.next_number()
        if self.closed or not event.stream.resumable:
            self.shrunk(event.size)
            return
        self.replay = self.replay or deque()
        self.replay.append(event)
        event.at = self.upstream.loop.time()
        self._replay_weight += _replay_weight(event)
        while self._replay_weight > MAX_REPLAY:
            self._forget_oldest()
        self.expire_later()

    def rewind(self, stream: Stream, after: int) -> None:
        """Queue again what was written on a stream of this number after the event that the client saw last."""
        missed = [event for event in self.replay if event.stream.number == stream.number and event.sequence > after]
        if missed:
            again = set(missed)
            self.replay = deque(event for event in self.replay if event not in again)
        for event in reversed(missed):
            self._replay_weight -= _replay_weight(event)
            stream.add(event, first=True)
            if event.answers and stream.unanswered is not None:
                stream.unanswered.append(event.answers)

    def shed(self, excess: int, *, responses: bool) -> None:
        target = self.size - excess
        while self.replay and self.size > target:
            self._forget_oldest()
        self._drop_notifications(until=lambda: self.size <= target)
        if not responses:
            return
        for event in [event for stream in self.streams.values() for event in stream.queue]:
            if event.kind is Kind.RESPONSE and not event.failure and self.size > target:
                event.failure = Failure("result_gone", "the result was dropped undelivered, at --max-buffered")
                event.data, before = jsonrpc.error(event.answers, event.failure), event.size
                event.size = len(event.data) + _RESPONSE_OVERHEAD
                self.shrunk(before - event.size)
                self._count_drop("response")

    def close(self) -> None:
        """Streams with a reader keep what they have, which is each call's last word."""
        self.closed = True
        while self.replay:
            self._forget_oldest()
        for stream in list(self.streams.values()):
            stream.ending = True
            stream.wake()
            if stream.reader is None:
                stream.close()
        if self._timer:
            self._timer.cancel()

    def detach(self, stream: Stream) -> None:
        """Its response has ended, or was cut."""
        stream.reader = None
        stream.close()

    def event_id(self, stream: Stream, event: Event | None) -> bytes:
        """Without an event, the id of the stream's present position. Empty if it cannot be resumed."""
        return b""

    def expire_later(self) -> None:
        if self._timer is None and not self.closed:
            self._timer = self.upstream.loop.call_later(HOLD_TIME / 5, self._expire)

    def _expire(self) -> None:
        self._timer, self._warned = None, False
        too_old = self.upstream.loop.time() - HOLD_TIME
        while self.replay and self.replay[0].at < too_old:
            self._forget_oldest()
        for stream in list(self.streams.values()):
            # Resuming it later gives an error for each request that the event id names.
            if not stream.reader and stream.unanswered and not stream.owed and stream.queue[-1].at < too_old:
                self._count_drop("response")
                stream.close()
        if self.replay or any(stream.unanswered for stream in self.streams.values()):
            self.expire_later()

    def _forget_oldest(self) -> None:
        assert self.replay
        event = self.replay.popleft()
        self._replay_weight -= _replay_weight(event)
        self.shrunk(event.size)

    def _drop_notifications(self, until: Callable[[], bool]) -> None:
        for stream in sorted(self.streams.values(), key=lambda stream: -stream.weight):
            for event in [event for event in stream.queue if event.weight]:
                if until():
                    return
                stream.drop(event)
                self._count_drop("notification")

    def _count_drop(self, kind: str) -> None:
        self.upstream.tally.drops[kind] += 1
        if not self._warned:
            self._warned = True
            log.warning("dropping messages that a client has not taken", upstream=self.upstream.label, kind=kind)


def _replay_weight(event: Event) -> int:
    return min(event.size, MAX_REPLAY // 2)
