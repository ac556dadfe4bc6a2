"""Time as the core knows it: a number that it is told, and timers that run when that number passes them."""

import heapq
import math
from collections.abc import Callable

# Nearly every timer is cancelled long before it is due. They are swept out once they are this many, and the majority.
_SWEEP_AT = 256


class Timer:
    """Runs its action once, unless it is cancelled first. It is true for as long as it is pending."""

    __slots__ = ("_clock", "action")

    def __init__(self, clock: "Clock", action: Callable[[], object] | None) -> None:
        self._clock = clock
        self.action = action

    def __bool__(self) -> bool:
        return self.action is not None

    def cancel(self) -> None:
        if self.action is not None:
            self.action = None
            self._clock.note_cancelled()


class Clock:
    """One for the process. `now` is in seconds and never goes back; whoever drives the core sets it."""

    def __init__(self) -> None:
        self.now = 0.0
        self.unix_offset = 0.0  # added to `now`, it gives the time of day
        self._heap: list[tuple[float, int, Timer]] = []
        self._made = self._cancelled = 0

    @property
    def next_due(self) -> float:
        return self._heap[0][0] if self._heap else math.inf

    @property
    def pending(self) -> int:
        return len(self._heap) - self._cancelled

    def after(self, seconds: float, action: Callable[[], object]) -> Timer:
        return self.at(self.now + seconds, action)

    def at(self, due: float, action: Callable[[], object]) -> Timer:
        timer = Timer(self, action)
        self._made += 1
        heapq.heappush(self._heap, (due, self._made, timer))
        return timer

    def run_due(self) -> None:
        while self._heap and (self._heap[0][0] <= self.now or not self._heap[0][2]):
            timer = heapq.heappop(self._heap)[2]
            action, timer.action = timer.action, None
            if action is None:
                self._cancelled -= 1
            else:
                action()

    def note_cancelled(self) -> None:
        self._cancelled += 1
        if self._cancelled > _SWEEP_AT and self._cancelled * 2 > len(self._heap):
            self._heap = [entry for entry in self._heap if entry[2].action is not None]
            heapq.heapify(self._heap)
            self._cancelled = 0


NO_TIMER = Timer(Clock(), None)
