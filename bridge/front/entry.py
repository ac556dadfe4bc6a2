"""The one way in for a client's request, whichever front then serves it."""

import asyncio
from collections.abc import Awaitable, Callable

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from bridge import cors
from bridge.core.base.caller import Caller
from bridge.core.mount import Mount
from bridge.core.status.clients import Summary
from bridge.core.status.tally import ROUTINE
from bridge.errors import Failure
from bridge.front import oauth, writer
from bridge.front.bodies import read_body, small_body
from bridge.front.guard import Guard, bearer_token
from bridge.http_exchange import HttpExchange
from bridge.runtime.bridge import Bridge
from bridge.runtime.gate import Claim, Gate
from bridge.wire import message as jsonrpc
from bridge.wire.stateless import CLIENT_INFO, version_in

# Checks a request's form, and says what it needs.
Front = Callable[[HttpExchange], Awaitable[Claim]]
PlainServe = Callable[[web.Request, Caller], Awaitable[web.Response]]
Identify = Callable[[web.Request], Awaitable[Caller]]

_GREETINGS = ("initialize", "server/discover")


def handler(bridge: Bridge, mount: Mount, guard: Guard, front: Front, resource: oauth.Resource) -> Handler:
    """`resource` is what OAuth clients of this front log in to."""
    gate = Gate(bridge)
    driver = bridge.driver
    verifier = resource.verifier

    def note(request: web.Request, exchange: HttpExchange | None, failure: Failure) -> None:
        with driver:
            client = None if failure.reason == ROUTINE else _client(mount, request, exchange)
            if client:
                client.count_call()
            if exchange is None:
                mount.status.refused(failure, guard.stranger(request), client, let_in=False)
            else:
                session_name = exchange.client.name if exchange.client else ""
                mount.status.refused(
                    failure, exchange.caller, client, next(iter(exchange.messages), None), session_name
                )

    def refuse(
        request: web.Request, exchange: HttpExchange | None, claim: Claim | None, failure: Failure
    ) -> web.Response:
        messages = exchange.messages if exchange else []
        if failure.reason != "misdirected":  # routine between replicas
            note(request, exchange, failure)
        if exchange and claim and claim.passing_failure and not failure.is_clients_fault:
            return claim.passing_failure(exchange, failure)
        request_id = messages[0].id if len(messages) == 1 and messages[0].method else None
        return writer.failed(failure, request_id, version_in(request.headers))

    async def handle(request: web.Request) -> web.StreamResponse:
        exchange = claim = None
        try:
            guard.check_place(request)
            if request.method == "OPTIONS":
                return cors.preflight(request)
            if guard.serves_only_its_user:
                await guard.check_user(request)
            user = None
            if verifier:
                token = bearer_token(request)
                user = verifier.known(token) or await verifier.verify(token)
            exchange = HttpExchange(
                gate.vouched(request, guard.identify(request, user)), mount, driver, request=request, came=driver.now()
            )
            if request.method == "POST":
                exchange.received(small_body(exchange) or await read_body(exchange))
            claim = await front(exchange)
            response = await gate.admit(exchange, claim)
            if response is None:
                if not exchange.mount.upstream.admits(exchange.caller):  # a reload came while its body did
                    raise Failure("unauthorized", "the token has just been revoked.")
                response = await claim.serve(exchange)
        except Failure as failure:
            response = refuse(request, exchange, claim, failure.bare())
        except asyncio.CancelledError:  # the socket has closed
            if exchange and (exchange.requests or hdrs.LAST_EVENT_ID in request.headers):
                mount.status.hung_up(exchange.came, driver.now())
            if exchange and any(message.method in _GREETINGS for message in exchange.requests):
                note(request, exchange, Failure("cancelled", "the client gave up waiting for the handshake"))
            raise
        finally:
            if exchange:
                exchange.end()
        if response.status in (401, 403):
            await resource.complete_refusal(request, response)
        if driver.process.draining and not response.prepared:  # a socket that was promised to stay open must do so
            response.force_close()
        cors.add_headers(request, response)
        return response

    return handle


def _client(mount: Mount, request: web.Request, exchange: HttpExchange | None) -> Summary:
    """Whose request has failed. One whose body was not read, or names no program, goes by its User-Agent."""
    clients = mount.status.clients
    if exchange and exchange.client and exchange.client.revision:
        return clients.seen(exchange.client.summary_key)
    name = ""
    for message in exchange.messages[:1] if exchange else ():
        name = jsonrpc.client_name(message.meta.get(CLIENT_INFO) or message.params.get("clientInfo"))
    return clients.named(name or request.headers.get("User-Agent", "")[:100].encode(errors="replace").decode())


def plain_handler(guard: Guard, serve: PlainServe, identify: Identify | None = None) -> Handler:
    """For the routes that carry no MCP. With `identify`, only an operator gets in."""

    async def handle(request: web.Request) -> web.Response:
        try:
            guard.check_place(request)
            if request.method == "OPTIONS":
                return cors.preflight(request)
            response = await serve(request, await identify(request) if identify else Caller())
        except Failure as failure:
            response = writer.failed(failure.bare())
        cors.add_headers(request, response)
        return response

    return handle


def probe_handler(guard: Guard, probe: Callable[[], Awaitable[web.Response]]) -> Handler:
    """A balancer's check may send no Host, or the name that it has for its servers. A probe tells no secret."""

    async def handle(request: web.Request) -> web.Response:
        try:
            guard.check_origin(request)
        except Failure as failure:
            return writer.failed(failure.bare())
        response = await probe()
        cors.add_headers(request, response)
        return response

    return handle
