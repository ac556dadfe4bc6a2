"""The two process-wide limits: on held bytes, and on how many sessions or connections exist."""

from collections import OrderedDict
from itertools import chain
from typing import Protocol


class Holder(Protocol):
    """Holds messages that can be dropped."""

    size: int

    def shed(self, excess: int, *, responses: bool) -> None:
        """Let go of `excess` bytes of replay copies and notifications, or of undelivered responses."""


class Budget:
    """Counts held bytes against --max-buffered."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self.holders: set[Holder] = set()

    def charge(self, size: int, *, polite: bool = False) -> bool:
        """Count `size` more bytes, and say whether they fit once the largest holders have given way.

        Polite bytes, such as a request that can still be refused, never cost anyone a response.
        """
        self.used += size
        if self.used <= self.limit:
            return True
        for responses in (False,) if polite else (False, True):
            for holder in sorted(self.holders, key=lambda holder: -holder.size):
                # Some more than must go, so that the next message does not start this over.
                headroom = 0 if responses else self.limit // 16
                holder.shed(self.used - self.limit + headroom, responses=responses)
                if self.used <= self.limit:
                    return True
        return False

    def release(self, size: int) -> None:
        self.used -= size


class Member(Protocol):
    """A session or a connection."""

    share: int  # the caller that it counts against

    @property
    def busy(self) -> bool: ...

    def evict(self) -> None:
        """Give way, which includes leaving the roster."""


class Roster:
    """At most `limit` members. The never-used give way first, then those of whoever holds most."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.size = 0
        self._unused: dict[Member, None] = {}
        self._by_share: dict[int, OrderedDict[Member, None]] = {}

    def admit(self, member: Member) -> bool:
        if self.size >= self.limit:
            victim = self._victim()
            if victim is None:
                return False
            victim.evict()
        self.size += 1
        self._unused[member] = None
        self._by_share.setdefault(member.share, OrderedDict())[member] = None
        return True

    def touch(self, member: Member) -> None:
        members = self._by_share.get(member.share)
        if members and member in members:
            members.move_to_end(member)
            if self._unused:
                self._unused.pop(member, None)

    def remove(self, member: Member) -> None:
        members = self._by_share.get(member.share)
        if members and member in members:
            self.size -= 1
            del members[member]
            self._unused.pop(member, None)
            if not members:
                del self._by_share[member.share]

    def _victim(self) -> Member | None:
        by_share = sorted(self._by_share.values(), key=len, reverse=True)
        return next((member for member in chain(self._unused, *by_share) if not member.busy), None)
