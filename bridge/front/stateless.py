"""Streamable HTTP without sessions: revision 2026-07-28, and 2025 clients under --sessions never.

That revision does not say whose request is whose, and an old server keeps each client's state in its connection. So a
request must name its client by an ID in its URL. Any other is told to take a session, unless no state can be mixed up,
or the operator has chosen who may share it.
"""

from collections.abc import Awaitable
from functools import partial

from aiohttp import web
from multidict import CIMultiDictProxy

from bridge.core.clients.record import ids_of
from bridge.core.delivery.stream import Stream
from bridge.core.status.clients import CLIENT_ID
from bridge.errors import Failure
from bridge.front import oauth, sessionless, writer
from bridge.front.expiry import UntilExpiry
from bridge.http_exchange import HttpExchange
from bridge.runtime.gate import Claim, Serve
from bridge.wire import revisions, stateless, tools, urls

_MIRRORED = ("mcp-protocol-version", "mcp-method", "mcp-name", tools.PARAM_HEADER)


def claim(exchange: HttpExchange, version: str, chosen_id: str) -> Claim:
    """`version` is the revision that its header names."""
    if version and not exchange.requests and version not in revisions.HANDSHAKE_REVISIONS:
        stateless.check_version(version)
    _check_post(exchange.request)
    message = exchange.messages[0]
    if exchange.batch or not message.method:
        raise Failure("invalid_request", f"revision {revisions.STATELESS} takes one request or notification a POST")
    if not message.id and message.method in sessionless.POINTLESS:
        return Claim(_serve_without_session, writer.passing_failure)
    if chosen_id or _may_use_pool(exchange):
        return _claim_message(exchange, version, chosen_id)
    if not (message.meta.get(stateless.VERSION) or version == revisions.STATELESS):
        stateless.check_version(version)  # a request of 2025 with a wrong header
    return Claim(partial(_refuse_unless_stateless, version))


def _claim_message(exchange: HttpExchange, version: str, chosen_id: str) -> Claim:
    message = exchange.messages[0]
    parked = ""
    serve: Serve = _serve_without_session
    if message.id:
        _check_repeats(exchange.request.headers)
        stateless.check_headers(exchange.request.headers, version, message)
        profile = stateless.validate(message, version)
        parked = sessionless.parked_as(message)
        serve = _resume if parked else partial(_discover if message.method == "server/discover" else _call, profile)
    else:
        profile = stateless.profile_of(message)
    claim = claim_by_id(exchange, chosen_id, serve) if chosen_id else Claim(serve)
    claim.parked = parked
    claim.opens = profile if chosen_id else None
    claim.passing_failure = None if message.id else writer.passing_failure
    return claim


def claim_by_id(exchange: HttpExchange, chosen_id: str, serve: Serve) -> Claim:
    client_id, use_key = ids_of(exchange.mount.upstream.name, chosen_id, exchange.caller.principal)
    return Claim(serve, client_id=client_id, transport=CLIENT_ID, use_key=use_key)


def _may_use_pool(exchange: HttpExchange) -> bool:
    """A client that can take a session begins with `server/discover`, and takes one if that is refused."""
    settings = exchange.mount.settings
    discovers = exchange.messages[0].method == "server/discover"
    if discovers and settings.sessions == "prefer":
        return False
    if settings.keeps_no_state or exchange.mount.upstream.keeps_state is False:
        return True
    return settings.shares_state and not (discovers and settings.sharing == "caller" and settings.sessions != "never")


async def _refuse_unless_stateless(version: str, exchange: HttpExchange) -> web.StreamResponse:
    """A server on Streamable HTTP that gives no session id keeps no state. Only a handshake shows that."""
    mount = exchange.mount
    settings = mount.settings
    on_sse = settings.upstream_transport == "sse" or (
        settings.upstream_transport == "auto" and urls.mcp_beside(mount.upstream.url)
    )
    if mount.upstream.keeps_state is None and not (settings.command or on_sse):
        await sessionless.try_server(exchange)
    if _may_use_pool(exchange):
        return await _claim_message(exchange, version, "").serve(exchange)
    url = f"{oauth.public_base(settings, exchange.request)}{mount.prefix}/mcp/client/ID"
    refusal = Failure(
        "session_required",
        f"this server needs a session, so send `initialize`. A client that speaks only {revisions.STATELESS} must use "
        f"{url}, where ID is its own, such as a new UUID for each run.",
    )
    request = exchange.messages[0]
    if request.method != "server/discover":
        raise refusal
    with exchange.driver:
        mount.status.discovery_refused(refusal, exchange.caller, request)
    return writer.failed(refusal, request.id, version)


def _check_repeats(headers: CIMultiDictProxy[str]) -> None:
    """A gateway that routes by such a header may have read the other copy."""
    if len(set(map(str.lower, headers))) == len(headers):  # no name is repeated
        return
    for name, content in headers.items():
        if content != headers[name] and name.lower().startswith(_MIRRORED):
            raise Failure("header_mismatch", f"the {name[:100]} header is repeated with different values")


def claim_without_session(exchange: HttpExchange) -> Claim:
    _check_post(exchange.request)
    if [message.method for message in exchange.requests] == ["initialize"]:
        return Claim(_initialize)
    return Claim(_serve_without_session, writer.passing_failure)


def _check_post(request: web.Request) -> None:
    if request.method != "POST":
        raise Failure("http_method_not_allowed", "without a session there is only POST")


def _call(profile: stateless.Profile, exchange: HttpExchange) -> Awaitable[web.StreamResponse]:
    stream = sessionless.call(exchange, profile, writer.form(exchange), _param_headers(exchange.request))
    listens = exchange.messages[0].method == "subscriptions/listen"
    return _listen(exchange, stream) if listens else writer.reply(exchange, stream, strict=True)


async def _listen(exchange: HttpExchange, stream: Stream) -> web.StreamResponse:
    with UntilExpiry(exchange, stream):
        return await writer.reply(exchange, stream, strict=True)


def _param_headers(request: web.Request) -> dict[str, str]:
    if tools.PARAM_HEADER not in " ".join(request.headers).lower():
        return {}
    return {name.lower(): text for name, text in request.headers.items() if name.lower().startswith(tools.PARAM_HEADER)}


def _resume(exchange: HttpExchange) -> Awaitable[web.StreamResponse]:
    return writer.reply(exchange, sessionless.resume(exchange, writer.form(exchange)), strict=True)


async def _discover(profile: stateless.Profile, exchange: HttpExchange) -> web.StreamResponse:
    return writer.immediate(exchange, await sessionless.discover(exchange, profile))


async def _initialize(exchange: HttpExchange) -> web.StreamResponse:
    return writer.immediate(exchange, await sessionless.initialize(exchange))


async def _serve_without_session(exchange: HttpExchange) -> web.StreamResponse:
    await sessionless.pass_on_notifications(exchange)
    if not exchange.requests:
        return web.Response(status=202)
    with exchange.driver:
        stream = exchange.mount.call(exchange.requests, exchange.caller, None, None, writer.form(exchange), exchange)
    return await writer.reply(exchange, stream)
