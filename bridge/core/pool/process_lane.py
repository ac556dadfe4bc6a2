"""The lane of a client that is known by its process."""

from collections.abc import Callable

from bridge.core.base.caller import Caller
from bridge.core.calls.conversation import Conversation
from bridge.core.link.dialer import Dialer
from bridge.core.link.setup import Setup
from bridge.core.pool.lane import PrivateLane
from bridge.core.pool.request import Request
from bridge.wire.message import Outcome


class ProcessLane(PrivateLane):
    """Private while the process has one client. Once it is crowded, any two requests may be two clients'.

    From then on it keeps the pool's rule: a call that may get a question or a log has the connection to itself.
    """

    def __init__(
        self, dialer: Dialer, start: Conversation | Setup, caller: Caller, give_up: Callable[[], None]
    ) -> None:
        assert caller.process is not None
        self._process = caller.process
        self._cut_short_on = 0  # the id of the connection on which a call may have run on after its end
        self._running_until = 0.0  # at the latest
        super().__init__(dialer, start, caller, give_up)

    def takes(self, request: Request) -> bool:
        if not self._process.crowded:
            return True
        conversation = self.conversation
        taken = self.requests if request.needs_lane_alone else self._reserved
        same_handshake = request.profile and request.profile.initialize_params == conversation.setup.initialize_params
        return bool(same_handshake) and not (taken or conversation.owes_answer)

    def run(self, request: Request) -> None:
        connection = self.conversation.line.connection
        spoilt = connection and connection.id == self._cut_short_on and self._clock.now < self._running_until
        if spoilt and self._process.crowded and request.needs_lane_alone:
            self.conversation.line.disconnect()
        super().run(request)

    def finished(self, request: Request, outcome: Outcome) -> None:
        super().finished(request, outcome)
        if connection := request.cut_short_on(outcome):
            self._cut_short_on = connection.id
            self._running_until = self._clock.now + connection.upstream.settings.request_timeout

    @property
    def _reserved(self) -> bool:
        return any(request.needs_lane_alone for request in self.requests)

    def _recipients(self) -> list[Request]:
        return super()._recipients() if self._serves_one_client else []

    @property
    def _serves_one_client(self) -> bool:
        return not self._process.crowded or self._reserved
