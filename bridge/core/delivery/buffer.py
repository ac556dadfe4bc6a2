"""The bounds on how many messages are held for a client, and for how long."""

from collections import deque
from collections.abc import Callable

from bridge.core.base.clock import NO_TIMER
from bridge.core.base.upstream import Upstream
from bridge.core.delivery.stream import MAX_QUEUED, Event, Stream
from bridge.core.limits.budget import Budget, Loss
from bridge.core.status.tally import Tally
from bridge.errors import Failure
from bridge.logs import log

MAX_REPLAY = 2 << 20  # bytes of messages that have been written, in case they were lost on the way
HOLD_SECONDS = 300.0  # for those, and for a result that nobody has come back for
_RETURN_SECONDS = 10.0  # a client whose stream was cut is back by then


class Buffer:
    """Everything that is held for one session, or for one request without a session. It all counts in the budget."""

    def __init__(self, upstream: Upstream, budget: Budget, tally: Tally, share: int) -> None:
        self.upstream = upstream
        self.share = share
        self.streams: dict[int, Stream] = {}
        self.replay: deque[Event] | tuple[()] = ()  # an empty deque is half a kilobyte
        self.size = self._weight = self._replay_weight = 0
        self.closed = self._warned = False
        self._budget = budget
        self._tally = tally
        self._counter = 0  # numbers streams and events alike
        self._timer = NO_TIMER

    def _next_number(self) -> int:
        self._counter += 1
        return self._counter

    def add_stream(self, stream: Stream, number: int) -> int:
        """Under that number, or with 0 under a new one."""
        number = number or self._next_number()
        self.streams[number] = stream
        return number

    def remove_stream(self, stream: Stream) -> None:
        del self.streams[stream.number]

    def charge(self, size: int) -> None:
        """For bytes that are no event, and cannot be given up. A negative size releases them."""
        self._budget.charge(self.share, size)

    def weigh(self, weight: int) -> None:
        self._weight += weight

    def grown(self, event: Event) -> None:
        event.stamp(self.upstream.clock.now)
        if not self.size:
            self._budget.add_holder(self.share, self)
        self.size += event.size
        self.charge(event.size)
        if self._budget.used > self._budget.limit:
            self._budget.enforce()
        if self._weight > MAX_QUEUED:
            self._drop_notifications(self._weight - MAX_QUEUED * 3 // 4, lambda event: event.weight)
        if event.stream.reader is None:
            self.expire_later()

    def let_go(self, event: Event) -> None:
        self.size -= event.size
        if not self.size:
            self._budget.remove_holder(self.share, self)
        self.charge(-event.let_go())

    def written(self, events: list[Event]) -> None:
        for event in events:
            self.charge(-event.let_go())
            self._budget.count_as_copy(event.spare)
        events.clear()

    def taken(self, event: Event) -> None:
        event.taken(self._next_number())
        if self.closed or not event.stream.resumable:
            self.let_go(event)
            return
        self.replay = self.replay or deque()
        self.replay.append(event)
        event.mark_as_copy(True)
        event.stamp(self.upstream.clock.now)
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
            self._no_longer_a_copy(event)
            stream.add(event, first=True)
            if event.answers:
                stream.expect(event.answers, still_owed=False)

    def shed(self, loss: Loss, excess: int) -> None:
        target = self.size - excess
        if loss is Loss.OLD_COPIES:
            recent = self.upstream.clock.now - _RETURN_SECONDS
            while self.replay and self.size > target and self.replay[0].at < recent:
                self._forget_oldest()
        elif loss is Loss.NOTIFICATIONS:
            self._drop_notifications(excess, lambda event: event.size)
        elif loss is Loss.COPIES:
            while self.replay and self.size > target:
                self._forget_oldest()
            self.shed(Loss.NOTIFICATIONS, self.size - target)
        elif loss is Loss.RESULTS:
            for event in [event for stream in self.streams.values() if not stream.reader for event in stream.queue]:
                if event.answers and not event.failure and event.holders == 1 and self.size > target:
                    freed = event.replace_with(
                        Failure("result_gone", "the result was dropped undelivered, at --max-buffered")
                    )
                    self.size -= freed
                    self.charge(-freed)
                    self._count_drop("response")

    def close(self) -> None:
        """Streams with a reader keep what they have, which is each call's last word."""
        self.closed = True
        while self.replay:
            self._forget_oldest()
        for stream in list(self.streams.values()):
            stream.end()
        self._timer.cancel()

    def detached(self, stream: Stream) -> None:
        """It has lost its reader."""
        stream.close()

    def event_id(self, stream: Stream, event: Event | None) -> bytes:
        """Without an event, the id of the stream's present position. Empty if it cannot be resumed."""
        return b""

    def expire_later(self) -> None:
        if not (self._timer or self.closed):
            self._timer = self.upstream.clock.after(HOLD_SECONDS / 5, self._expire)

    def _expire(self) -> None:
        self._warned = False
        too_old = self.upstream.clock.now - HOLD_SECONDS
        while self.replay and self.replay[0].at < too_old:
            self._forget_oldest()
        for stream in list(self.streams.values()):
            # Resuming it later gives an error for each request that the event id names.
            if not stream.reader and stream.unanswered and not stream.owed and stream.queue[-1].at < too_old:
                self._count_drop("response")
                stream.close()
        if self.replay or any(stream.unanswered and not stream.reader for stream in self.streams.values()):
            self.expire_later()

    def _forget_oldest(self) -> None:
        assert self.replay
        event = self.replay.popleft()
        self._no_longer_a_copy(event)
        self.let_go(event)

    def _no_longer_a_copy(self, event: Event) -> None:
        self._replay_weight -= _replay_weight(event)
        self._budget.count_as_copy(-event.spare)
        event.mark_as_copy(False)

    def _drop_notifications(self, excess: int, measure: Callable[[Event], int]) -> None:
        """The oldest of the fullest streams, until they add up to `excess`."""

        def must_go(event: Event) -> bool:
            nonlocal excess
            goes = excess > 0 and event.weight > 0
            if goes:
                excess -= measure(event)
            return goes

        for stream in sorted(self.streams.values(), key=lambda stream: -stream.weight):
            if excess > 0 and stream.weight:
                self._count_drop("notification", stream.drop(must_go))

    def _count_drop(self, kind: str, count: int = 1) -> None:
        self._tally.dropped(kind, count)
        if not self._warned:
            self._warned = True
            log.warning("dropping messages that a client has not taken", upstream=self.upstream.label, kind=kind)


def _replay_weight(event: Event) -> int:
    """At least a quarter of what it takes in memory. Capped, so that a large one does not displace all others."""
    return min(max(len(event.data), event.size // 4), MAX_REPLAY // 2)
