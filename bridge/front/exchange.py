"""The one way in for a client's request, whichever front then serves it."""

from collections.abc import Awaitable, Callable

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from bridge.errors import Failure
from bridge.front import cors, oauth, relay, writer
from bridge.front.bodies import read_body
from bridge.front.guard import Guard
from bridge.sessions.site import Site
from bridge.upstream.credentials import Caller
from bridge.wire import message as jsonrpc
from bridge.wire.message import Message


class Exchange(msgspec.Struct):
    """One HTTP request that the guard has let in."""

    request: web.Request
    caller: Caller
    body: bytes | bytearray
    messages: list[Message]
    requests: list[Message]  # those of the messages that need a response
    batch: bool


Front = Callable[[Site, Exchange], Awaitable[web.StreamResponse]]


def handler(site: Site, guard: Guard, front: Front, resource: str) -> Handler:
    """`resource` is the path that OAuth clients of this front log in to."""
    budget, limit = site.upstream.budget, site.settings.max_message

    async def handle(request: web.Request) -> web.StreamResponse:
        body: bytes | bytearray = b""
        messages: list[Message] = []
        try:
            guard.check_place(request)
            if request.method == "OPTIONS":
                return cors.preflight(request)
            caller = guard.identify(request)
            if relay.HEADER in request.headers:
                caller = relay.unseal(site.store, request, caller)
            if request.method == "POST":
                body = await read_body(request, limit, budget)
                messages = jsonrpc.decode_from_client(body)
            requests = [message for message in messages if message.is_request]
            response = await front(site, Exchange(request, caller, body, messages, requests, jsonrpc.is_batch(body)))
        except Failure as failure:
            if failure.reason != "misdirected":  # routine between replicas
                site.note(failure)
            response = writer.failed(failure, messages[0].id if len(messages) == 1 and messages[0].method else None)
        finally:
            budget.release(len(body))
        if response.status in (401, 403):
            oauth.point_at_bridge(site, request, response, resource)
        if site.draining:
            response.force_close()
        cors.add_headers(request, response)
        return response

    return handle


def plain_handler(
    guard: Guard, serve: Callable[[web.Request, Caller], Awaitable[web.Response]], *, admin: bool = False
) -> Handler:
    """For the routes that carry no MCP."""

    async def handle(request: web.Request) -> web.Response:
        try:
            guard.check_place(request)
            if request.method == "OPTIONS":
                return cors.preflight(request)
            response = await serve(request, guard.identify_operator(request) if admin else Caller())
        except Failure as failure:
            response = writer.failed(failure)
        cors.add_headers(request, response)
        return response

    return handle
