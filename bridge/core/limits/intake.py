"""Servers' messages that are still arriving, and whether there is room to read on."""

from collections.abc import Callable
from enum import Enum, auto
from itertools import islice

from bridge.core.base.clock import NO_TIMER, Clock
from bridge.core.limits.budget import Budget, Loss

# A stream is left unread for this long at most, counted from when the event at the head of the queue last came whole.
# It is longer than a client that takes no bytes may hold a result.
PAUSE_SECONDS = 75.0
# An event whose server sends nothing for this long goes to the back of the queue.
_STALL_SECONDS = 2.0
# A stream is read in pieces of this size at least. The start of an event is never kept waiting while it is smaller.
PIECE = 1 << 16
# So this much of an event may have come before anyone could ask. Like its socket's buffers, it is not counted.
_UNCOUNTED = 2 * PIECE
_LARGEST_PIECE = 1 << 20


class Verdict(Enum):
    READ_ON = auto()
    WAIT = auto()  # until woken, and then ask again
    DROP = auto()


class Downloads:
    """The queue of large events that are arriving from upstreams. Each gets room for a piece before it reads one.

    Their tools have run, so when room is short they wait rather than being dropped. All but the head of the queue
    stop early enough to leave room for a whole message. That one finishes and is delivered, which frees room for
    the next. Callers take turns. A small part of the limit lets callers who hold little, and shared connections, go
    ahead of their turn, so that a modest result need not wait for a slow reader of large ones.
    """

    def __init__(self, budget: Budget, clock: Clock, max_message: int) -> None:
        self._budget = budget
        self._clock = clock
        self._queue: dict[Download, int] = {}  # each with the bytes that it has read ahead of its turn
        self._ahead = 0  # their sum
        self._moved_at = 0.0  # when the head last came whole
        self.resize(max_message)

    def __len__(self) -> int:
        return len(self._queue)

    def resize(self, max_message: int) -> None:
        budget = self._budget
        self.piece = min(max(budget.reserved // 64, PIECE), _LARGEST_PIECE)
        self._headroom = min(max_message, budget.limit // 2)
        self._most_ahead = budget.reserved // 2
        self._common_room = budget.limit - budget.reserved - self._most_ahead - self._headroom

    @property
    def _head(self) -> "Download | None":
        return next(iter(self._queue), None)

    def judge(self, download: "Download", waiting_since: float) -> Verdict:
        """Whether there is room for another piece of it."""
        budget = self._budget
        self._queue.setdefault(download, 0)
        # Copies may stay in the room that is left for the head, since they can go the moment that it needs it.
        common_room = self._common_room + budget.in_copies
        uncrowded = budget.shed(Loss.NOTIFICATIONS, common_room - self.piece, holding_over=budget.little)
        ceiling = budget.limit - budget.reserved - self.piece
        if uncrowded and budget.shed(Loss.COPIES, ceiling, holding_over=budget.little):
            return Verdict.READ_ON
        if self._head and self._head.stalled:
            self._send_back(lambda each: each.stalled)
        its_turn = download is self._head
        more = download.size + self.piece - max(download.granted, _UNCOUNTED)
        favoured = download.shared or budget.holds_little(download.share)
        may_read = its_turn or (favoured and self._ahead + more <= self._most_ahead)
        if may_read and budget.make_room(download.share, for_result=True, more=self.piece):
            if not its_turn:
                self._queue[download] += more
                self._ahead += more
            return Verdict.READ_ON
        if (its_turn and self._nothing_to_wait_for) or self._clock.now >= self.deadline(waiting_since):
            # Heads whose servers stalled may have taken this one's room.
            displaced = self._nothing_to_wait_for and download.size <= self._headroom
            return Verdict.READ_ON if budget.enforce() or displaced else Verdict.DROP
        budget.tell_of_releases(self._wake)
        return Verdict.WAIT

    @property
    def _nothing_to_wait_for(self) -> bool:
        budget = self._budget
        being_delivered = budget.used - budget.in_requests - sum(each.charged for each in self._queue)
        return being_delivered < budget.reserved

    def deadline(self, waiting_since: float) -> float:
        return max(waiting_since, self._moved_at) + PAUSE_SECONDS

    def remove(self, download: "Download") -> None:
        was_head = download is self._head
        self._ahead -= self._queue.pop(download, 0)
        if was_head:
            self._moved_at = self._clock.now
            self._send_back(lambda each: each.share == download.share)

    def _send_back(self, must_go: Callable[["Download"], bool]) -> None:
        for download in [download for download in self._queue if must_go(download)]:
            self._queue[download] = self._queue.pop(download)
        if self._head and self._head.waiting:
            self._head.wake()

    def _wake(self) -> None:
        plenty = self._budget.used - self._budget.in_copies < self._common_room - self._budget.reserved
        for download in islice(self._queue, None if plenty else 1):
            if download.waiting:
                download.wake()
        if plenty or not self._queue:
            self._budget.tell_of_releases(None)


class Download:
    """What has come so far of one connection's current event. `woken` is called when a wait is over."""

    def __init__(
        self, queue: Downloads, budget: Budget, clock: Clock, share: int, woken: Callable[[], object], *, shared: bool
    ) -> None:
        self.share = share
        self.shared = shared  # by several callers, who would all wait with it
        self.size = 0
        self.piece = PIECE  # how much may be read next
        self.granted = 0  # the size that it has last been allowed to reach
        self.charged = 0
        self._queue = queue
        self._budget = budget
        self._clock = clock
        self._woken = woken
        self._active_at = 0.0
        self._waiting_since: float | None = None
        self._timer = NO_TIMER

    @property
    def waiting(self) -> bool:
        return bool(self._timer)

    @property
    def stalled(self) -> bool:
        return not self.waiting and self._clock.now - self._active_at > _STALL_SECONDS

    def holds(self, size: int) -> Verdict:
        """With 0, the event has come whole or been dropped."""
        now = self._active_at = self._clock.now
        self._timer.cancel()
        if size < max(self.size, PIECE):
            self._waiting_since = None
            self.granted = 0
            self._queue.remove(self)
        self.size = size
        self.piece = PIECE
        self._charge(size)
        if size < PIECE:
            return Verdict.READ_ON
        since = now if self._waiting_since is None else self._waiting_since
        verdict = self._queue.judge(self, since)
        if verdict is Verdict.READ_ON:
            self.piece = self._queue.piece
            self.granted = size + self.piece
            self._charge(self.granted)
        elif verdict is Verdict.WAIT:
            self._waiting_since = since
            self._timer = self._clock.at(min(self._queue.deadline(since), now + _STALL_SECONDS), self.wake)
        return verdict

    def _charge(self, size: int) -> None:
        before = self.charged
        self.charged = max(size - _UNCOUNTED, 0)
        self._budget.charge(self.share, self.charged - before)

    def wake(self) -> None:
        self._timer.cancel()
        self._active_at = self._clock.now
        self._woken()
