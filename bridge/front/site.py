"""Everything that serves one upstream, and the one way in for a client's message."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from aiohttp import web

from bridge.errors import Failure
from bridge.front import writer
from bridge.front.bodies import read_body
from bridge.front.guard import Guard
from bridge.limits import Roster
from bridge.logs import log
from bridge.sessions.registry import Registry
from bridge.sessions.sessionless import Parking
from bridge.upstream.credentials import Caller
from bridge.upstream.pool import Pool
from bridge.upstream.server import Upstream
from bridge.wire import message as jsonrpc
from bridge.wire.message import Message


@dataclass(slots=True)
class Exchange:
    """One HTTP request that the guard has let in."""

    request: web.Request
    caller: Caller
    body: bytes | bytearray = b""
    messages: list[Message] = field(default_factory=list)

    @property
    def requests(self) -> list[Message]:
        return [message for message in self.messages if message.is_request]

    @property
    def batch(self) -> bool:
        return jsonrpc.is_batch(self.body)


Front = Callable[["Site", Exchange], Awaitable[web.StreamResponse]]
Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class Site:
    draining = False

    def __init__(self, upstream: Upstream, sessions: Roster) -> None:
        self.upstream = upstream
        self.settings = upstream.settings
        self.pool = Pool(upstream)
        self.registry = Registry(upstream, sessions, self.pool)
        self.parking = Parking()
        self.guard = Guard(upstream)
        self.prefix = f"/{upstream.name}" if upstream.name else ""

    def handler(self, front: Front) -> Handler:
        budget, limit = self.upstream.budget, self.settings.max_message

        async def handle(request: web.Request) -> web.StreamResponse:
            body: bytes | bytearray = b""
            messages: list[Message] = []
            try:
                caller = self.guard.admit(request)
                if request.method == "POST":
                    body = await read_body(request, limit, budget)
                    messages = jsonrpc.decode_from_client(body)
                return await front(self, Exchange(request, caller, body, messages))
            except Failure as failure:
                self.note(failure)
                return writer.failed(failure, messages[0].id if len(messages) == 1 and messages[0].method else None)
            finally:
                budget.release(len(body))

        return handle

    def note(self, failure: Failure) -> None:
        self.upstream.tally.refusals[failure.reason] += 1
        say = log.warning if failure.status >= 500 else log.info
        say("request refused", upstream=self.upstream.label, reason=failure.reason, cause=str(failure))

    def check_open(self) -> None:
        if self.draining:
            raise Failure("shutting_down", "the bridge is shutting down and takes no new work. Try again shortly.")

    @property
    def busy(self) -> bool:
        in_sessions = any(session.calls or session.opening for session in self.registry.sessions.values())
        return in_sessions or bool(self.parking.calls) or any(lane.users for lane in self.pool.lanes)

    def close(self) -> None:
        text = "the bridge shut down before the call ended (--drain-timeout). The request may or may not have run."
        failure = Failure("shutting_down", text)
        for call in list(self.parking.calls.values()):
            call.abandon(failure)
        self.pool.close(failure)
        self.registry.close(failure)
