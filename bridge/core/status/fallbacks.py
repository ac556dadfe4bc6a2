"""Notices a client that was told to take a session, and has not. Some hide those words from their user."""

from collections.abc import Callable

from bridge.core.base.clock import Clock, Timer

# A client that can take a session sends `initialize` within this time of the refusal.
FALLBACK_SECONDS = 5.0
_MAX_AWAITED = 1000


class Fallbacks:
    """The clients whose `server/discover` has lately been refused, by their address and the name of their program."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._awaited: dict[tuple[str, str], Timer] = {}

    def expect(self, address: str, program: str, otherwise: Callable[[], None]) -> None:
        def overdue() -> None:
            del self._awaited[address, program]
            otherwise()

        if (address, program) not in self._awaited and len(self._awaited) < _MAX_AWAITED:
            self._awaited[address, program] = self._clock.after(FALLBACK_SECONDS, overdue)

    def came(self, address: str, program: str) -> None:
        """A discovery need not name its program."""
        for key in ((address, program), (address, "")):
            if timer := self._awaited.pop(key, None):
                timer.cancel()
