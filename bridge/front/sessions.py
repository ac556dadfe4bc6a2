"""Streamable HTTP with sessions: revisions 2025-03-26 to 2025-11-25."""

from collections.abc import Awaitable
from contextlib import nullcontext
from functools import partial

from aiohttp import web

from bridge.core.clients import session
from bridge.errors import Failure
from bridge.front import writer
from bridge.front.expiry import UntilExpiry
from bridge.http_exchange import HttpExchange
from bridge.runtime.gate import Claim, Serve
from bridge.wire.event_id import EventId
from bridge.wire.message import client_name


def named_by(request: web.Request) -> str | None:
    return request.headers.get("Mcp-Session-Id") or request.headers.get("X-Session-ID")


def claim(exchange: HttpExchange) -> Claim:
    request = exchange.request
    messages = exchange.messages
    serve = _BY_METHOD.get(request.method)
    if serve is None:
        raise Failure("http_method_not_allowed", "this endpoint takes POST, GET and DELETE", allow="POST, GET, DELETE")
    if len(messages) == 1 and messages[0].is_request:
        if messages[0].method == "initialize":
            return Claim(_initialize)
        serve = _call
    session_id = named_by(request)
    if not session_id and request.method == "GET":
        session_id = request.query.get("sessionId")  # EventSource cannot set a header
        if not session_id:  # some clients try a GET before `initialize`, and take only 405 calmly
            raise Failure("http_method_not_allowed", "a GET needs an Mcp-Session-Id. Send `initialize` first.")
    if not session_id:
        raise Failure("session_required", "the request has no Mcp-Session-Id. Send `initialize` first.")
    return Claim(serve, writer.passing_failure, session_id)


async def _initialize(exchange: HttpExchange) -> web.StreamResponse:
    driver = exchange.driver
    request = exchange.messages[0]
    with driver:
        exchange.mount.status.fallbacks.came(exchange.caller.address, client_name(request.params.get("clientInfo")))
        client = exchange.mount.clients.open_session(exchange.caller)
    try:
        body: bytes = await driver.wait(partial(session.initialize, client, request, exchange.caller))
        await driver.wait(client.save)
    except BaseException:
        with driver:
            client.end("its handshake failed")
        raise
    return writer.immediate(exchange, body, {"Mcp-Session-Id": client.id})


async def _post(exchange: HttpExchange) -> web.StreamResponse:
    assert exchange.client is not None
    for message in exchange.messages:
        if message.method == "initialize":
            raise Failure("invalid_request", "`initialize` must be a request on its own")
        if not message.is_request:
            await exchange.driver.wait(partial(session.tell, exchange.client, message, exchange.caller.credentials))
    return await _call(exchange) if exchange.requests else web.Response(status=202)


def _call(exchange: HttpExchange) -> Awaitable[web.StreamResponse]:
    client = exchange.client
    requests = exchange.requests
    assert client is not None
    with exchange.driver:
        stream = client.audience.stream_for([message.id for message in requests], writer.form(exchange), exchange)
        for message in requests:
            session.call(client, message, exchange.caller, stream)
        session.limit_reading(client, stream, exchange.end_by)
    return writer.reply(exchange, stream, ids=True)


async def _get(exchange: HttpExchange) -> web.StreamResponse:
    client = exchange.client
    assert client is not None
    with exchange.driver:
        stream = session.listen(client, EventId.decode(exchange.request.headers.get("Last-Event-ID", "")), exchange)
        session.limit_reading(client, stream, exchange.end_by)
    with UntilExpiry(exchange, stream) if stream.unanswered is None else nullcontext():  # else it resumes a call
        return await writer.events(exchange, stream, ids=True)


async def delete(exchange: HttpExchange) -> web.StreamResponse:
    assert exchange.client is not None
    with exchange.driver:
        exchange.client.end("deleted", "delete")
    return web.Response(status=200)


_BY_METHOD: dict[str, Serve] = {"POST": _post, "GET": _get, "DELETE": delete}
