"""Lends lanes to requests that have no session."""

from collections.abc import Callable, Hashable

from bridge.core.base.caller import Caller
from bridge.core.base.clock import NO_TIMER
from bridge.core.calls.conversation import Conversation
from bridge.core.link.dialer import Dialer
from bridge.core.link.setup import OWN_PARAMS
from bridge.core.pool.group import Granted, Group
from bridge.core.pool.loan import ALONE, DISCOVER, SHARED, Loan, PooledLane, Use
from bridge.core.pool.request import Request
from bridge.errors import Failure
from bridge.wire.message import Outcome

_CANNOT_TELL_APART = (
    "callers without credentials cannot be told apart, so each of their requests opens a connection. "
    "To reuse connections, set --token, --caller-header or --sharing all"
)


class Pool:
    """One for each upstream. A lane never serves two callers, unless --sharing says so."""

    def __init__(self, dialer: Dialer) -> None:
        self.groups: dict[Hashable, Group] = {}
        self._dialer = dialer
        self._upstream = dialer.upstream
        self._loans: dict[Loan, tuple[Group, int]] = {}  # each with the share that it counts against
        self._held: dict[int, int] = {}  # loans, by share
        self._sweeper = NO_TIMER
        self._closed: Failure | None = None

    @property
    def lanes(self) -> list[PooledLane]:
        return [lane for group in self.groups.values() for lane in group.lanes]

    def loan(self, caller: Caller, initialize_params: bytes = OWN_PARAMS, use: Use = SHARED) -> Loan:
        if self._upstream.shares_lanes:
            return Loan(caller, OWN_PARAMS, SHARED if use is ALONE else use)
        return Loan(caller, initialize_params, use)

    def run(self, request: Request) -> None:
        """Lend a lane for as long as a request's call lasts."""
        call = request.call
        profile = request.profile
        params = profile.initialize_params if profile else OWN_PARAMS
        loan = self.loan(request.caller, params, ALONE if request.needs_lane_alone else SHARED)
        lane: PooledLane | None = None

        def granted(outcome: PooledLane | Failure) -> None:
            nonlocal lane
            if isinstance(outcome, Failure):
                call.refuse(outcome)
            else:
                lane = outcome
                lane.run(request)

        def ended(outcome: Outcome) -> None:
            if lane:
                lane.finished(request, outcome)
                connection = request.cut_short_on(outcome)
                if connection and lane.reserved and connection is lane.conversation.line.connection:
                    lane.conversation.line.disconnect()
            self.give_back(loan)

        request.when_ended(ended)
        self.borrow(loan, granted)

    def borrow(self, loan: Loan, granted: Granted) -> None:
        """`granted` gets the lane, at once or after a wait in the caller's queue."""
        share = loan.caller.share
        limit = self._upstream.settings.max_calls
        held = self._held.get(share, 0)
        if self._closed or held >= limit:
            text = f"this caller already has {limit} calls in flight (--max-calls)."
            granted(self._closed or Failure("at_capacity", text))
            return
        group = self._group(loan.caller, discovering=loan.use is DISCOVER)
        self._held[share] = held + 1
        self._loans[loan] = group, share
        group.borrow(loan, granted)

    def give_back(self, loan: Loan) -> None:
        if loan in self._loans:
            group, share = self._loans.pop(loan)
            if held := self._held.pop(share) - 1:
                self._held[share] = held
            group.take_back(loan)
            self._forget_if_empty(group)

    def common_lane(self, caller: Caller) -> PooledLane:
        """The one lane of --sharing single. It stays for as long as it has a watcher."""
        if self._closed:
            raise self._closed
        group = self._group(caller)
        return group.lanes[0] if group.lanes else group.add_lane(self.loan(caller))

    def take_discovered(self, caller: Caller, initialize_params: bytes) -> Conversation | None:
        """Hand over one that was opened only for discovery, so that a lone client holds one connection."""
        group = self.groups.get((caller.principal, caller.process) if caller.recognisable else caller.cookie)
        wanted = Loan(caller, initialize_params, ALONE)
        for lane in group.lanes if group else ():
            if group and lane.only_discovered and lane.unused and lane.suits(wanted):
                if lane.conversation.line.principal in self._dialer.departures:
                    group.close_if_unused(lane)  # those who have left must close before this client's connection opens
                    break
                group.remove_without_closing(lane)
                self._forget_if_empty(group)
                return lane.hand_over()
        return None

    def turn_out(self, revoked: Callable[[Caller], bool], failure: Failure) -> None:
        for group in list(self.groups.values()):
            group.turn_out(revoked, failure)

    def close_orphans(self, failure: Failure) -> None:
        """Close the lanes of processes that have ended."""
        for group in [group for group in self.groups.values() if group.process and group.process.ended]:
            del self.groups[group.key]
            group.close(failure)

    def close(self, failure: Failure) -> None:
        self._closed = failure
        self._sweeper.cancel()
        for group in list(self.groups.values()):
            group.close(failure)

    def _group(self, caller: Caller, *, discovering: bool = False) -> Group:
        """A request whose cookie is malformed gets a lane to itself, since it is meant to meet no other's state."""
        by_caller = self._upstream.settings.sharing == "caller"
        key: Hashable = None
        if self._upstream.shares_lanes:
            key = caller.credentials
        elif by_caller and caller.recognisable and (discovering or not caller.cookie):
            key = caller.principal, caller.process
        elif by_caller and not caller.cookie:
            self._dialer.status.warn_once(_CANNOT_TELL_APART)
        lasting = key is not None
        if not lasting:
            key = caller.cookie if discovering and caller.cookie else object()
        group = self.groups.get(key)
        if group is None:
            group = self.groups[key] = Group(self._dialer, key, caller.process, lasting=lasting)
            self._sweep_later()
        return group

    def _forget_if_empty(self, group: Group) -> None:
        if not (group.lanes or group.queue) and self.groups.get(group.key) is group:
            del self.groups[group.key]

    def _sweep_later(self) -> None:
        if not (self._sweeper or self._closed):
            self._sweeper = self._upstream.clock.after(min(self._upstream.settings.idle_timeout / 4, 15), self._sweep)

    def _sweep(self) -> None:
        for group in list(self.groups.values()):
            group.sweep()
            self._forget_if_empty(group)
        if self.groups:
            self._sweep_later()
