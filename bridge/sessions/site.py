"""Everything that the bridge keeps for the clients of one upstream."""

from bridge.errors import Failure
from bridge.limits import Roster
from bridge.logs import log
from bridge.sessions.registry import Registry
from bridge.sessions.sessionless import Parking
from bridge.sessions.store import Store
from bridge.upstream.pool import Pool
from bridge.upstream.server import Upstream


class Site:
    def __init__(self, upstream: Upstream, sessions: Roster, store: Store) -> None:
        self.upstream = upstream
        self.settings = upstream.settings
        self.prefix = f"/{upstream.name}" if upstream.name else ""
        self.pool = Pool(upstream)
        self.registry = Registry(self.pool, sessions, store)
        self.store = store
        self.draining = False
        self.passing_on = 0  # requests on their way to another replica
        self.parking = Parking(store)

    def note(self, failure: Failure) -> None:
        """A request was turned away before it became a call."""
        self.upstream.tally.refusals[failure.reason] += 1
        say = log.warning if failure.status >= 500 else log.info
        say("request refused", upstream=self.upstream.label, reason=failure.reason, cause=str(failure))

    def check_open(self) -> None:
        if self.draining:
            raise self.closed()

    def closed(self) -> Failure:
        return Failure("shutting_down", "the bridge is shutting down and takes no new work. Try again shortly.")

    @property
    def busy(self) -> bool:
        in_sessions = any(session.calls or session.opening for session in self.registry.sessions.values())
        return in_sessions or bool(self.parking.calls) or any(lane.users for lane in self.pool.lanes)

    def close(self) -> None:
        text = "the bridge shut down before the call ended (--drain-timeout). The request may or may not have run."
        failure = Failure("shutting_down", text)
        failure.status = 502  # a 503 would invite a second run
        for call in list(self.parking.calls.values()):
            call.abandon(failure)
        self.pool.close(failure)
        self.registry.close(failure)
