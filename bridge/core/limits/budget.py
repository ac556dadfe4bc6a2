"""The limit on held bytes, --max-buffered. Every byte is counted to a caller."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Protocol

from bridge.core.base.process import ignore
from bridge.errors import Failure

# A handshake as small as real ones are is bounded by --max-sessions and --max-connections.
_UNCOUNTED_FOOTPRINT = 4096


class Loss(Enum):
    """What can be given up to make room, the least harmful first."""

    OLD_COPIES = auto()  # messages kept for resumption, for which a client would have come back by now
    NOTIFICATIONS = auto()  # those that a client has not taken
    COPIES = auto()  # any of the above, and fresh copies too
    UPLOADS = auto()  # requests that have not come whole, and so have not run
    IDLE = auto()  # idle conversations that remember a large handshake
    RESULTS = auto()  # those that no client is reading


class Holder(Protocol):
    size: int

    def shed(self, loss: Loss, excess: int) -> None:
        """Let go of up to `excess` bytes of that kind, if it has any."""


class Budget:
    """The last sixteenth is kept for callers who hold little, so that one caller cannot starve the rest."""

    def __init__(self, limit: int) -> None:
        self.resize(limit)
        self.used = 0
        self.in_requests = 0  # of `used`: the bodies of requests that wait for their results
        self.in_copies = 0  # of `used`: messages that have been written, and are only kept for resumption
        self.held: dict[int, int] = {}  # by share
        self._on_release: Callable[[], None] | None = None
        self._holders: dict[int, dict[Holder, None]] = {}  # by share

    def resize(self, limit: int) -> None:
        self.limit = limit
        self.reserved = limit // 16
        self.little = self.reserved // 4

    def charge(self, share: int, size: int) -> None:
        """Count bytes, whether or not they fit."""
        self.used += size
        if held := self.held.get(share, 0) + size:
            self.held[share] = held
        else:
            self.held.pop(share, None)
        if size < 0 and self._on_release:
            self._on_release()

    def release(self, share: int, size: int) -> None:
        self.charge(share, -size)

    def count_as_request(self, size: int) -> None:
        """So many of the bytes that are charged belong to a whole request. A negative size takes that back."""
        self.in_requests += size

    def count_as_copy(self, size: int) -> None:
        """To whatever waits for room, a copy is as good as a release, since it can be given up."""
        self.in_copies += size
        if size > 0 and self._on_release:
            self._on_release()

    def tell_of_releases(self, listener: Callable[[], None] | None) -> None:
        self._on_release = listener

    def add_holder(self, share: int, holder: Holder) -> None:
        self._holders.setdefault(share, {})[holder] = None

    def remove_holder(self, share: int, holder: Holder) -> None:
        holders = self._holders.get(share, {})
        holders.pop(holder, None)
        if not holders:
            self._holders.pop(share, None)

    def holds_little(self, share: int) -> bool:
        return self.held.get(share, 0) <= self.little

    def shed(self, loss: Loss, ceiling: int, *, holding_over: int = 0) -> bool:
        """Callers give way, whoever holds most first, until `ceiling` is kept. Says whether it is."""
        if self.used <= ceiling or (loss is Loss.COPIES and self.shed(Loss.OLD_COPIES, ceiling)):
            return True
        # Some more than must go, where that is cheap, so that the next message does not start this over.
        target = ceiling - (self.reserved if loss in (Loss.OLD_COPIES, Loss.NOTIFICATIONS, Loss.COPIES) else 0)
        shares = [share for share in self._holders if self.held.get(share, 0) > holding_over]
        for share in sorted(shares, key=self.held.__getitem__, reverse=True):
            for holder in sorted(self._holders.get(share, ()), key=lambda holder: -holder.size):
                holder.shed(loss, self.used - target)
                if self.used <= target:
                    return True
        return self.used <= ceiling

    def make_room(self, share: int, *, for_result: bool, more: int = 0) -> bool:
        """Whether a caller may keep what it has been charged, and `more`.

        Anyone's copies may go. All else is taken only from callers who hold more than this one, except that a result
        may also displace its own caller's uploads, and an upload its own caller's idle conversations.
        """
        # Results can wait, so they leave half of what is reserved to requests, which cannot.
        kept_free = (self.reserved // 2 if for_result else 0) if self.holds_little(share) else self.reserved
        ceiling = self.limit - kept_free - more
        held = self.held.get(share, 0)
        as_much = held - 1
        return (
            self.shed(Loss.COPIES, ceiling)
            or self.shed(Loss.UPLOADS, ceiling, holding_over=as_much if for_result else held)
            or self.shed(Loss.IDLE, ceiling, holding_over=held if for_result else as_much)
            or (for_result and self.shed(Loss.RESULTS, ceiling, holding_over=held))
        )

    def enforce(self) -> bool:
        """For bytes that cannot be refused or kept waiting. Says whether the limit is kept."""
        return self.shed(Loss.COPIES, self.limit) or self.shed(Loss.RESULTS, self.limit)

    def full(self) -> Failure:
        return Failure(
            "buffer_full", f"the bridge holds {self.limit} bytes already (--max-buffered). Try again shortly."
        )


class Footprint:
    """What a conversation remembers while it lives. `give_up` closes it if it is idle."""

    __slots__ = ("_budget", "_give_up", "_share", "size")

    def __init__(self, budget: Budget, share: int, size: int, give_up: Callable[[], object]) -> None:
        self.size = 0
        self._give_up = give_up
        self._budget = budget
        self._share = share
        self.count(size)

    def count(self, clients: int, servers: int = 0) -> None:
        """A client is never evicted for the size of what its server said."""
        size = clients + servers if clients + servers > _UNCOUNTED_FOOTPRINT else 0
        if size != self.size:
            large = clients > _UNCOUNTED_FOOTPRINT
            (self._budget.add_holder if large else self._budget.remove_holder)(self._share, self)
            grown = size - self.size
            self.size = size
            self._budget.charge(self._share, grown)

    def close(self) -> None:
        self.count(0)
        self._give_up = ignore

    def shed(self, loss: Loss, excess: int) -> None:
        if loss is Loss.IDLE:
            self._give_up()
