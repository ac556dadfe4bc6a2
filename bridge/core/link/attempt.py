"""A handshake that serves no client, and only finds out whether an upstream is there."""

from collections.abc import Callable
from functools import partial

from bridge.core.base.caller import NO_CREDENTIALS
from bridge.core.base.process import ignore
from bridge.core.link.dialer import Dialer
from bridge.core.link.handshake import Handshake
from bridge.core.link.setup import OWN_PARAMS, Setup
from bridge.errors import Failure


class _Nobody:
    """The user of its connection."""

    share = 0
    shared = pooled = busy = precious = owes_answer = False
    name = "health"
    received = closed = evict = staticmethod(ignore)

    def subscribes_to(self, uri: str) -> bool:
        return False


def attempt(dialer: Dialer) -> Callable[[], None] | None:
    """Returns what aborts it. It starts no process, and opens nothing beside a client's connection or at a limit."""
    if dialer.upstream.settings.command or not dialer.vacant:
        return None
    over = Failure("cancelled", "no longer needed")
    handshake = Handshake(dialer, _Nobody(), Setup(OWN_PARAMS), NO_CREDENTIALS, lambda _: handshake.abort(over))
    handshake.attempt()
    return partial(handshake.abort, over)
