"""Lends channels to requests that have no session."""

import asyncio
from collections import Counter, deque
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field

from bridge.errors import Failure
from bridge.logs import log
from bridge.upstream.credentials import Caller
from bridge.upstream.handshake import OWN_HELLO
from bridge.upstream.lane import Lane
from bridge.upstream.link import State
from bridge.upstream.server import Upstream

# A call parked more lately than this is probably being answered, and does not give way to a new one.
PARKED_GRACE = 5.0
_POLL = 0.25


@dataclass(eq=False, slots=True)
class Group:
    """The lanes of one caller, oldest first, and its requests that wait for one."""

    key: Hashable
    lasting: bool
    lanes: list[Lane] = field(default_factory=list)
    queue: deque[asyncio.Event] = field(default_factory=deque)


@dataclass(eq=False, slots=True)
class Loan:
    group: Group
    lane: Lane
    holder: int
    counted: bool = True  # as a user of the lane


class Pool:
    def __init__(self, upstream: Upstream) -> None:
        self.upstream = upstream
        self.settings = upstream.settings
        self.common = self.settings.sharing in ("all", "single")
        self.groups: dict[Hashable, Group] = {}
        self._loans: Counter[int] = Counter()
        self._sweeper: asyncio.TimerHandle | None = None
        self._explained = False
        self._closed: Failure | None = None

    @property
    def lanes(self) -> list[Lane]:
        return [lane for group in self.groups.values() for lane in group.lanes]

    async def borrow(
        self, caller: Caller, hello: bytes = OWN_HELLO, *, alone: bool = False, watch: bool = False
    ) -> Loan:
        """With `alone`, nobody else uses the lane meanwhile. With `watch`, anybody may, even alone."""
        holder, limit = caller.holder, self.settings.max_calls
        if self._loans[holder] >= limit:
            raise Failure("at_capacity", f"this caller already has {limit} calls in flight (--max-calls).")
        if self.common:
            hello, alone = OWN_HELLO, False
        group = self._group(caller)
        self._loans[holder] += 1
        try:
            lane = None if group.queue and alone else self._pick(group, caller, hello, alone, watch)
            lane = lane or await self._queue(group, caller, hello, alone, watch)
        except BaseException:
            self._settle(group, holder)
            raise
        lane.users += not watch
        lane.watches += watch
        lane.reserved |= alone
        return Loan(group, lane, holder, counted=not watch)

    def give_back(self, loan: Loan) -> None:
        group, lane = loan.group, loan.lane
        lane.last_used = self.upstream.loop.time()
        if loan.counted:
            lane.users -= 1
            lane.reserved = False
        else:
            lane.watches -= 1
        if lane.unused and not (group.lasting and lane.link.greeting):
            self._remove(group, lane)
        self._settle(group, loan.holder)

    def retire(self, loan: Loan, told: asyncio.Task[Failure | None] | None) -> None:
        """Give back a lane whose call was cut short, and may yet log or ask something that is not the next call's."""
        lane = loan.lane

        def finish(_: object = None) -> None:
            if lane.reserved:
                lane.link.disconnect()
            self.give_back(loan)

        if told:
            told.add_done_callback(finish)
        else:
            finish()

    def close(self, failure: Failure) -> None:
        if self._sweeper:
            self._sweeper.cancel()
        self._closed = failure
        for lane in self.lanes:
            lane.close(failure)
        for group in self.groups.values():
            for turn in group.queue:
                turn.set()

    def _group(self, caller: Caller) -> Group:
        sharing = self.settings.sharing
        key: Hashable = None
        if self.common:
            key = caller.credentials
        elif sharing == "caller" and (caller.local or not caller.anonymous):
            key = caller.identity
        elif sharing == "caller" and not self._explained:
            self._explained = True
            log.warning(
                "callers without credentials cannot be told apart, so each of their requests opens a connection. "
                "To reuse connections, set --token, --caller-header or --sharing all",
                upstream=self.upstream.label,
            )
        group = self.groups.get(key)
        if group is None:
            group = Group(object() if key is None else key, lasting=key is not None)
            self.groups[group.key] = group
            self._sweep_later()
        return group

    def _pick(self, group: Group, caller: Caller, hello: bytes, alone: bool, watch: bool) -> Lane | None:
        if self._closed:
            raise self._closed
        for lane in group.lanes:
            if lane.hello == hello and (watch or not (lane.users if alone else lane.reserved)):
                return lane
        if len(group.lanes) >= self.settings.max_channels_per_caller:
            spare = next((lane for lane in group.lanes if lane.unused), None)  # initialized for another client
            if spare is None:
                return None
            self._remove(group, spare)
        group.lanes.append(Lane(self.upstream, group.lanes, hello, caller, self.common))
        return group.lanes[-1]

    async def _queue(self, group: Group, caller: Caller, hello: bytes, alone: bool, watch: bool) -> Lane:
        turn, timeout = asyncio.Event(), self.settings.request_timeout
        group.queue.append(turn)
        try:
            async with asyncio.timeout(timeout):
                while True:
                    first = group.queue[0] is turn
                    if first and (lane := self._pick(group, caller, hello, alone, watch)):
                        return lane
                    turn.clear()
                    if first:
                        self._cancel_oldest_parked(group)
                    with suppress(TimeoutError):
                        async with asyncio.timeout(_POLL if first else None):
                            await turn.wait()
        except TimeoutError:
            limit = self.settings.max_channels_per_caller
            text = f"all {limit} channels of this caller (--max-channels-per-caller) stayed busy for {timeout:g} s."
            raise Failure("at_capacity", text) from None
        finally:
            group.queue.remove(turn)
            if group.queue:
                group.queue[0].set()

    def _cancel_oldest_parked(self, group: Group) -> None:
        if any(lane.reserved and not lane.channel.calls for lane in group.lanes):
            return  # one is being retired already
        parked = [(call.parked_at, call) for lane in group.lanes if (call := lane.only_call) and call.parked_at]
        if parked:
            since, call = min(parked, key=lambda pair: pair[0])
            if self.upstream.loop.time() - since >= PARKED_GRACE:
                call.abandon(Failure("cancelled", "the parked call gave way at --max-channels-per-caller"))

    def _settle(self, group: Group, holder: int) -> None:
        self._loans[holder] -= 1
        if not self._loans[holder]:
            del self._loans[holder]
        if group.queue:
            group.queue[0].set()
        elif not group.lanes:
            self.groups.pop(group.key, None)

    def _remove(self, group: Group, lane: Lane) -> None:
        group.lanes.remove(lane)
        lane.close(Failure("session_closed", "the channel was closed"))

    def _sweep_later(self) -> None:
        if self._sweeper is None and not self._closed:
            self._sweeper = self.upstream.loop.call_later(min(self.settings.idle_timeout / 4, 15), self._sweep)

    def _sweep(self) -> None:
        self._sweeper = None
        long_ago = self.upstream.loop.time() - self.settings.idle_timeout
        for group in list(self.groups.values()):
            for lane in list(group.lanes):
                if lane.link.state is State.RESTING and not lane.users:
                    for watcher in list(lane.watchers):
                        watcher.stop()  # its credentials no longer work: the client must listen anew
                elif lane.last_used < long_ago and not (lane.pinned or lane.listening or lane.channel.busy):
                    lane.link.disconnect()
                if lane.unused and not lane.link.connection and lane in group.lanes:
                    self._remove(group, lane)
            if not group.lanes and not group.queue:
                self.groups.pop(group.key, None)
        if self.groups:
            self._sweep_later()
