"""Whether an upstream is down, and whose turn it is to try it."""

import math
from collections.abc import Callable
from typing import Protocol

from bridge.core.clock import NO_TIMER
from bridge.core.process import Core
from bridge.errors import Failure
from bridge.logs import log

# While it is down, requests try it this often at most, and listening clients back off to the longer time.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.1, 3.0
# How many listening clients reconnect at one time.
_PACE = 32

# Takes None for "try now", or the failure of another's attempt.
Turn = Callable[[Failure | None], None]


class Listener(Protocol):
    """A conversation that wants a connection though no call waits for one."""

    def reconnect(self) -> bool:
        """Whether it has begun a handshake. If so, it calls `reconnected` when that is over."""


class Outage:
    """One for each upstream. While that is down, one attempt at a time speaks for everyone who waits."""

    def __init__(self, core: Core, label: str) -> None:
        self.since: float | None = None
        self.failure: Failure | None = None  # of the latest attempt, in words that any caller may read
        self.was_up = False
        self._core = core
        self._label = label
        self._requests: dict[Turn, None] = {}
        self._listeners: dict[Listener, None] = {}
        self._reconnecting: set[Listener] = set()
        self._attempts = 0
        self._tried_at = -math.inf
        self._timer = NO_TIMER

    def wait(self, turn: Turn) -> None:
        """A request needs a connection. `turn` is called once, unless it is withdrawn."""
        self._requests[turn] = None
        self._schedule()

    def withdraw(self, turn: Turn) -> None:
        self._requests.pop(turn, None)

    def queue(self, listener: Listener) -> None:
        self._listeners[listener] = None
        self._schedule()

    def reconnected(self, listener: Listener) -> None:
        """It needs no turn any more, for better or worse."""
        self._listeners.pop(listener, None)
        if listener in self._reconnecting:
            self._reconnecting.remove(listener)
            self._schedule()

    def reached(self) -> None:
        self.was_up = True
        if self.since is not None:
            log.info("upstream is back", upstream=self._label)
            self.since, self.failure, self._attempts = None, None, 0
            self._schedule()

    def missed(self, failure: Failure) -> None:
        if self.since is None:
            self.since = self._tried_at = self._core.clock.now
        self.failure = failure
        for turn in self._take_requests(len(self._requests)):
            turn(failure)
        self._schedule()

    def _take_requests(self, count: int) -> list[Turn]:
        taken = list(self._requests)[:count]
        for turn in taken:
            del self._requests[turn]
        return taken

    def _schedule(self) -> None:
        if self.since is None:
            due = self._core.clock.now
        elif self._requests:
            due = self._tried_at + _SHORTEST_PAUSE
        else:
            due = self._tried_at + self._core.backoff(self._attempts, _SHORTEST_PAUSE, _LONGEST_PAUSE)
        if (self._requests or self._listeners) and not (self._timer and self._timer.due <= due):
            self._timer.cancel()
            self._timer = self._core.clock.at(due, self._give_turns)

    def _give_turns(self) -> None:
        if self.since is None:
            for turn in self._take_requests(len(self._requests)):
                turn(None)
            self._reconnect_listeners(_PACE)
            return
        self._tried_at, self._attempts = self._core.clock.now, self._attempts + 1
        if self._requests:
            self._take_requests(1)[0](None)
        else:
            self._reconnect_listeners(1)
        self._schedule()

    def _reconnect_listeners(self, at_most: int) -> None:
        while self._listeners and len(self._reconnecting) < at_most:
            listener = next(iter(self._listeners))
            del self._listeners[listener]
            self._reconnecting.add(listener)
            if not listener.reconnect():
                self._reconnecting.discard(listener)
