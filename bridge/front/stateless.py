"""Streamable HTTP without sessions: revision 2026-07-28, and 2025 clients under --sessions never."""

from collections.abc import Awaitable
from functools import partial

from aiohttp import web

from bridge.core.call import Goal
from bridge.core.handshake import OWN_PARAMS, Greeting
from bridge.core.pool import Loan, Use
from bridge.errors import Failure
from bridge.exchange import Exchange
from bridge.front import writer
from bridge.service.bridge import borrowed
from bridge.service.gate import Claim
from bridge.settings import Settings
from bridge.wire import message as jsonrpc
from bridge.wire import rawjson, revisions, stateless
from bridge.wire.message import Message

# They concern a conversation, and these clients have none.
_POINTLESS = ("notifications/initialized", "notifications/cancelled", "notifications/roots/list_changed")
_WITH_SESSIONS = revisions.HANDSHAKE_REVISIONS[:0:-1]


def claim(exchange: Exchange) -> Claim:
    _check_post(exchange.request)
    message = exchange.messages[0]
    if exchange.batch or not message.method:
        raise Failure("invalid_request", f"revision {revisions.STATELESS} takes one request or notification a POST")
    if not message.id:
        return Claim(_serve_without_session, writer.excuse)
    profile = stateless.validate(exchange.request.headers, message, _supported(exchange.mount.settings))
    if message.method in revisions.MAY_ASK:
        if "inputResponses" in message.params:
            _check_answers(message)
        if rawjson.value(message.params.get("requestState")) is not None:
            return Claim(_resume, parked=rawjson.text(message.params["requestState"]) or "?")
    serve = _discover if message.method == "server/discover" else _call
    return Claim(partial(serve, profile))


def claim_without_session(exchange: Exchange) -> Claim:
    _check_post(exchange.request)
    if [message.method for message in exchange.requests] == ["initialize"]:
        return Claim(_initialize)
    return Claim(_serve_without_session, writer.excuse)


def _check_post(request: web.Request) -> None:
    if request.method != "POST":
        raise Failure("http_method_not_allowed", "without a session there is only POST")


def _check_answers(message: Message) -> None:
    answers = message.params["inputResponses"]
    if not rawjson.is_object(answers) or not all(map(rawjson.is_object, rawjson.members_or_none(answers).values())):
        raise Failure("invalid_params", "inputResponses must be an object that holds a result object for each key")


def _supported(settings: Settings) -> tuple[str, ...]:
    return _WITH_SESSIONS if settings.sessions == "prefer" else (revisions.STATELESS, *_WITH_SESSIONS)


def _call(profile: stateless.Profile, exchange: Exchange) -> Awaitable[web.StreamResponse]:
    mount, message = exchange.mount, exchange.messages[0]
    with exchange.driver:
        if message.method == "subscriptions/listen":
            stream = mount.listen(message, exchange.caller, profile, exchange)
        else:
            stream = mount.call([message], exchange.caller, profile, writer.form(exchange), exchange)
    return writer.reply(exchange, stream, strict=True)


async def _resume(exchange: Exchange) -> web.StreamResponse:
    with exchange.driver:
        stream = exchange.mount.resume(exchange.messages[0], exchange.caller, writer.form(exchange), exchange)
    return await writer.reply(exchange, stream, strict=True)


async def _discover(profile: stateless.Profile, exchange: Exchange) -> web.StreamResponse:
    mount, message = exchange.mount, exchange.messages[0]
    greeting = await _greeting(exchange, profile.initialize_params)
    members = greeting.members
    capabilities = stateless.deliverable(members, logs=not mount.pool.common)
    rest = {key: raw for key, raw in members.items() if key not in ("protocolVersion", "serverInfo")}
    content = {**rest, "supportedVersions": _supported(mount.settings), "capabilities": capabilities}
    result = stateless.result(message.method, content, greeting.server_info)
    return writer.immediate(exchange, jsonrpc.result(message.id, result))


async def _initialize(exchange: Exchange) -> web.StreamResponse:
    request, members = exchange.requests[0], (await _greeting(exchange, OWN_PARAMS)).members
    capabilities = stateless.deliverable(members, logs=not exchange.mount.pool.common, changes=False)
    revision = revisions.agree(rawjson.text(request.params.get("protocolVersion")))
    result = {**members, "protocolVersion": revision, "capabilities": capabilities}
    return writer.immediate(exchange, jsonrpc.result(request.id, result))


async def _serve_without_session(exchange: Exchange) -> web.StreamResponse:
    for message in exchange.messages:
        if message.method and not message.id and message.method not in _POINTLESS:
            await _pass_on(exchange, message)
    if not exchange.requests:
        return web.Response(status=202)
    with exchange.driver:
        stream = exchange.mount.call(exchange.requests, exchange.caller, None, writer.form(exchange), exchange)
    return await writer.reply(exchange, stream)


async def _greeting(exchange: Exchange, initialize_params: bytes) -> Greeting:
    driver, caller = exchange.driver, exchange.caller
    async with borrowed(driver, exchange.mount, Loan(caller, initialize_params, Use.WATCH)) as lane:
        return await driver.wait(partial(lane.conversation.greet, caller.credentials))


async def _pass_on(exchange: Exchange, notification: Message) -> None:
    driver, caller = exchange.driver, exchange.caller
    plain = Message(rawjson.members(notification.encode(params=stateless.plain_params(notification))))
    try:
        async with borrowed(driver, exchange.mount, Loan(caller)) as lane:
            await driver.wait(partial(lane.conversation.request, plain, caller.credentials, goal=Goal.ACCEPTANCE))
    except Failure as failure:
        if failure.status < 500:
            raise
        exchange.mount.upstream.note_refusal(failure)  # the requests in its batch still get their chance
