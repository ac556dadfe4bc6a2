"""The latest failed calls of the whole process, for an operator who looks for one."""

from collections import deque

from bridge.core.base.caller import Headers
from bridge.core.base.plain import Plain

MAX_FAILURES = 1000
# Requests that the guard turned away are kept apart, so that strangers cannot displace the rest.
MAX_TURNED_AWAY = 100


class FailedCall(Plain, kw_only=True):
    """It holds none of the call's arguments, but the server's words may quote them."""

    time: float  # of day
    upstream: str
    client: str
    user: str
    caller: str  # a fingerprint
    address: str
    session: str
    method: str
    tool: str
    outcome: str
    seconds: float | None  # None if it was refused before it began
    error: str  # as the client was told, or else in the bridge's words
    said: str  # the server's words, in an error or a result with `isError`
    logged: Headers


class Failures:
    def __init__(self) -> None:
        self.total = 0
        self._calls: deque[FailedCall] = deque(maxlen=MAX_FAILURES)
        self._turned_away: deque[FailedCall] = deque(maxlen=MAX_TURNED_AWAY)

    def add(self, failure: FailedCall, *, let_in: bool) -> None:
        self.total += 1
        (self._calls if let_in else self._turned_away).appendleft(failure)

    def newest_first(self) -> list[FailedCall]:
        return sorted([*self._calls, *self._turned_away], key=lambda failure: -failure.time)
