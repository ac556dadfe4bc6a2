"""What all connections to one upstream have in common."""

from collections.abc import Callable

from bridge.core.base.process import Process
from bridge.core.base.upstream import Upstream
from bridge.core.limits.limits import Limits
from bridge.core.limits.roster import Member, Roster
from bridge.core.link.departures import Departures
from bridge.core.link.inquiry import Inquiry
from bridge.core.link.outage import Outage
from bridge.core.status.status import Status
from bridge.errors import Failure


class Dialer:
    """One for each upstream. It has what it takes to open a connection there, and says whether one may be opened."""

    def __init__(self, process: Process, limits: Limits, upstream: Upstream, status: Status) -> None:
        self.process = process
        self.limits = limits
        self.upstream = upstream
        self.status = status
        self.outage = Outage(process, upstream)
        self.departures = Departures()
        self.inquiry = Inquiry(upstream, status.health)
        self._own = Roster(upstream.max_connections)
        self._rosters = self._own, limits.connections
        self._spares: set[Member] = set()
        self._waiting_spares: dict[Member, Callable[[], None]] = {}

    @property
    def connected(self) -> int:
        """Connections that are past their handshake."""
        return len(self.inquiry.witnesses)

    @property
    def vacant(self) -> bool:
        """It has no connection in any state, and a new one would cost no other upstream's client its own."""
        return not (self._own.size or self._spares) and self.limits.connections.size < self.limits.connections.limit

    @property
    def has_room(self) -> bool:
        """For another connection, with nobody giving way."""
        return all(roster.has_room for roster in self._rosters)

    def configure(self) -> None:
        self._own.resize(self.upstream.max_connections)

    def admit(self, connection: Member, *, modest: bool) -> None:
        """Raises Failure at --max-connections, the upstream's or the process's."""
        for roster in self._rosters:
            if roster is self._own and roster.limit >= self.limits.connections.limit:
                roster.add(connection)  # else two would give way for one
            elif not roster.admit(connection, modest=modest):
                self.remove(connection)
                processes = roster is self._own and roster.limit < self.upstream.settings.max_connections
                what = "processes (--max-processes)" if processes else "connections (--max-connections)"
                text = f"none of the {roster.limit} {what} is free for this caller."
                raise Failure("at_capacity", text + " Try again shortly.")

    def touch(self, connection: Member) -> None:
        for roster in self._rosters:
            roster.touch(connection)

    def remove(self, connection: Member) -> None:
        for roster in self._rosters:
            roster.remove(connection)
        self._spares.discard(connection)
        self._waiting_spares.pop(connection, None)
        self._open_spares()

    def queue_spare(self, connection: Member, open_it: Callable[[], None]) -> None:
        """A spare is open for a moment, and must cost nobody a connection. So at the limit they go one at a time."""
        self._waiting_spares[connection] = open_it
        self._open_spares()

    def _open_spares(self) -> None:
        while self._waiting_spares:
            if len(self._spares) >= max(min(roster.limit - roster.size for roster in self._rosters), 1):
                return
            connection = next(iter(self._waiting_spares))
            self._spares.add(connection)
            self._waiting_spares.pop(connection)()
