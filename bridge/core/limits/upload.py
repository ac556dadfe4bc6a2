"""A client's request that is still arriving."""

from collections.abc import Callable

from bridge.core.base.clock import Clock
from bridge.core.limits.budget import Budget, Loss
from bridge.errors import Failure

# An upload ends if no byte of it comes for this long.
UPLOAD_STALL_SECONDS = 20.0


class Upload:
    """A request's body, from its first byte to the end of its exchange. `stop` ends one that has not come whole."""

    def __init__(
        self, budget: Budget, clock: Clock, share: int, timeout: float, stop: Callable[[Failure], None]
    ) -> None:
        self.size = 0
        self._budget = budget
        self._clock = clock
        self._share = share
        self._stop = stop
        self._whole = False
        self._last_byte_at = clock.now
        self._deadline = clock.now + max(timeout, UPLOAD_STALL_SECONDS)
        self._timer = clock.after(UPLOAD_STALL_SECONDS, self._check_progress)
        budget.add_holder(share, self)

    def grew(self, size: int) -> None:
        """Raises Failure if there is no room."""
        self.size += size
        self._last_byte_at = self._clock.now
        self._budget.charge(self._share, size)
        if not self._budget.make_room(self._share, for_result=False):
            raise self._budget.full()

    def came_whole(self) -> None:
        self._budget.count_as_request(self.size)
        self._whole = True
        self._stop_watching()

    def release(self) -> None:
        self._stop_watching()
        if self._whole:
            self._budget.count_as_request(-self.size)
        self._budget.release(self._share, self.size)
        self.size = 0

    def _stop_watching(self) -> None:
        self._timer.cancel()
        self._budget.remove_holder(self._share, self)

    def shed(self, loss: Loss, excess: int) -> None:
        if loss is Loss.UPLOADS and self.size:
            self._end(self._budget.full())

    def _check_progress(self) -> None:
        due = min(self._last_byte_at + UPLOAD_STALL_SECONDS, self._deadline)
        if due > self._clock.now:
            self._timer = self._clock.at(due, self._check_progress)
        else:
            text = f"the request's body stood still for {UPLOAD_STALL_SECONDS:g} s, or outlasted --request-timeout"
            self._end(Failure("upload_stalled", text))

    def _end(self, failure: Failure) -> None:
        self.release()
        self._stop(failure)
