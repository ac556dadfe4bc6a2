"""One caller's part of the pool."""

from collections.abc import Callable, Hashable
from functools import partial

from bridge.core.base.caller import Caller
from bridge.core.base.clock import NO_TIMER, Timer
from bridge.core.base.local import LocalClient
from bridge.core.calls.line import RESTING
from bridge.core.link.dialer import Dialer
from bridge.core.pool.loan import ALONE, Loan, PooledLane
from bridge.errors import Failure

# A request that was parked more lately than this is probably being answered, and does not give way to a new one.
PARKED_GRACE_SECONDS = 5.0
# How often the queue looks for a parked request that could give way.
_POLL_SECONDS = 0.25
# A lane that discovered the server for a caller who cannot be recognised waits this long for its cookie.
_COOKIE_SECONDS = 5.0
SEEM_TO_SHARE = (
    "two clients that keep no cookies seem to share a connection, and so the server's state. "
    "To keep them apart, set --sessions prefer"
)

Granted = Callable[[PooledLane | Failure], object]


class Group:
    """The lanes of one caller, oldest first, and the loans that wait for one. The pool owns it.

    Unless it is `lasting`, the caller cannot be recognised again, and a lane serves one loan.
    """

    def __init__(self, dialer: Dialer, key: Hashable, process: LocalClient | None, *, lasting: bool) -> None:
        self.key = key
        self.process = process  # no other uses these lanes
        self.lanes: list[PooledLane] = []
        self.queue: dict[Loan, tuple[Granted, Timer]] = {}
        self._dialer = dialer
        self._upstream = dialer.upstream
        self._lasting = lasting
        self._lent: dict[Loan, PooledLane] = {}
        self._timer = NO_TIMER  # serves the queue

    def borrow(self, loan: Loan, granted: Granted) -> None:
        if not (self.queue and loan.use is ALONE) and (lane := self._lend(loan)):
            granted(lane)
        else:
            timer = self._upstream.clock.after(self._upstream.settings.request_timeout, partial(self._expire, loan))
            self.queue[loan] = granted, timer
            self._serve_soon(0)

    def take_back(self, loan: Loan) -> None:
        if loan in self.queue:
            self._dequeue(loan)
        elif lane := self._lent.pop(loan, None):
            lane.take_back(loan.use)
            if not ((self._lasting or lane.only_discovered) and lane.conversation.line.greeting):
                self.close_if_unused(lane)
        if self.queue:
            self._serve_soon(0)

    def add_lane(self, loan: Loan) -> PooledLane:
        self.lanes.append(PooledLane(self._dialer, loan, self.lanes, self.close_if_unused))
        return self.lanes[-1]

    def remove_without_closing(self, lane: PooledLane) -> None:
        self.lanes.remove(lane)

    def close_if_unused(self, lane: PooledLane) -> None:
        if lane.unused and lane in self.lanes:
            self.lanes.remove(lane)
            lane.close(Failure("session_closed", "the channel was closed"))

    def turn_out(self, revoked: Callable[[Caller], bool], failure: Failure) -> None:
        for loan in [loan for loan in self.queue if revoked(loan.caller)]:
            self._dequeue(loan)(failure)
        for lane in list(self.lanes):
            lane.turn_out(revoked, failure)
            if not lane.conversation.shared and revoked(lane.caller):
                self.close_if_unused(lane)

    def close(self, failure: Failure) -> None:
        for loan in list(self.queue):
            self._dequeue(loan)(failure)
        for lane in list(self.lanes):
            lane.close(failure)
        self.lanes.clear()

    def sweep(self) -> None:
        """Close the lanes that are idle."""
        patience = self._upstream.settings.idle_timeout
        long_ago = self._upstream.clock.now - (patience if self._lasting else min(patience, _COOKIE_SECONDS))
        for lane in list(self.lanes):
            conversation = lane.conversation
            if conversation.line.state is RESTING and not lane.users:
                lane.stop_watchers()  # their credentials no longer work, so they must listen anew
            elif lane.last_used < long_ago and not (lane.listening or conversation.busy):
                conversation.line.disconnect()
            if not conversation.line.connection:
                self.close_if_unused(lane)

    def _lend(self, loan: Loan) -> PooledLane | None:
        settings = self._upstream.settings
        for lane in self.lanes:
            if lane.suits(loan):
                break
        else:
            if len(self.lanes) >= settings.max_channels_per_caller:
                spare = next((lane for lane in self.lanes if lane.unused), None)  # initialized for another client
                if spare is None:
                    return None
                self.close_if_unused(spare)
            lane = self.add_lane(loan)
        lane.lend(loan.use)
        if lane.discovered_again and lane.users and settings.knows_clients:
            self._dialer.status.warn_once(SEEM_TO_SHARE)
        self._lent[loan] = lane
        return lane

    # The queue.

    def _dequeue(self, loan: Loan) -> Granted:
        granted, timer = self.queue.pop(loan)
        timer.cancel()
        if not self.queue:
            self._timer.cancel()
        return granted

    def _serve_soon(self, seconds: float) -> None:
        """Never at once: a loan that fails at once would serve the next from inside this one, a thousand deep."""
        self._timer.cancel()
        self._timer = self._upstream.clock.after(seconds, self._serve)

    def _serve(self) -> None:
        while (loan := next(iter(self.queue), None)) and (lane := self._lend(loan)):
            self._dequeue(loan)(lane)
        if not self.queue:
            return
        self._serve_soon(_POLL_SECONDS)
        long_ago = self._upstream.clock.now - PARKED_GRACE_SECONDS
        requests = [request for lane in self.lanes if (request := lane.only_request)]
        if parked := [each for each in requests if each.parked_at is not None and each.parked_at <= long_ago]:
            oldest = min(parked, key=lambda request: request.parked_at or 0)
            oldest.abandon(Failure("cancelled", "the parked call gave way at --max-channels-per-caller"))

    def _expire(self, loan: Loan) -> None:
        limit = self._upstream.settings.max_channels_per_caller
        timeout = self._upstream.settings.request_timeout
        text = f"all {limit} channels of this caller (--max-channels-per-caller) stayed busy for {timeout:g} s."
        self._dequeue(loan)(Failure("at_capacity", text))
