"""Background tasks with an owner, and timeouts in bulk."""

import asyncio
from collections.abc import Coroutine
from itertools import islice, takewhile
from time import monotonic
from typing import Any, Protocol, TypeVar

T = TypeVar("T")


class Tasks:
    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    async def close(self, grace: float = 0) -> None:
        """Wait up to `grace` seconds for the tasks, then cancel the rest."""
        if self._running and grace:
            await asyncio.wait(self._running, timeout=grace)
        while self._running:
            for task in self._running:
                task.cancel()
            await asyncio.wait(self._running)


class Timed(Protocol):
    def time_is_up(self) -> None: ...


class Countdown:
    """Waits of one length, on one timer. Nearly all are stopped early, and a timer each would be dear."""

    __slots__ = ("_due", "_seconds", "_timer")

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._due: dict[Timed, float] = {}  # soonest first
        self._timer: asyncio.TimerHandle | None = None

    def start(self, item: Timed) -> None:
        """It must not be running already."""
        self._due[item] = monotonic() + self._seconds
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(self._seconds, self._fire)

    def stop(self, item: Timed) -> None:
        self._due.pop(item, None)

    def _fire(self) -> None:
        now = monotonic()
        try:
            for item, _ in list(takewhile(lambda entry: entry[1] <= now, self._due.items())):
                if self._due.pop(item, None):
                    item.time_is_up()
        finally:
            self._timer = None
            for due in islice(self._due.values(), 1):
                # Those that fall due close together share a wake-up.
                self._timer = asyncio.get_running_loop().call_later(
                    max(due - now, min(self._seconds / 50, 0.25)), self._fire
                )
