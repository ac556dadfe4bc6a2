"""Streamable HTTP without sessions: revision 2026-07-28, and 2025 clients under --sessions never."""

from collections.abc import Sequence

from aiohttp import web

from bridge.errors import Failure
from bridge.front import owners, writer
from bridge.front.exchange import Exchange
from bridge.sessions.sessionless import BorrowedCall, StatelessCall
from bridge.sessions.site import Site
from bridge.sessions.streams import Buffer, Stream
from bridge.sessions.subscription import Subscription
from bridge.upstream.credentials import Caller
from bridge.upstream.handshake import OWN_HELLO, Greeting
from bridge.wire import message as jsonrpc
from bridge.wire import rawjson, revisions, stateless
from bridge.wire.message import Message

# They concern a conversation, and these clients have none.
_POINTLESS = ("notifications/initialized", "notifications/cancelled", "notifications/roots/list_changed")
_WITH_SESSIONS = revisions.HANDSHAKE_REVISIONS[:0:-1]


async def serve(site: Site, exchange: Exchange) -> web.StreamResponse:
    request, caller = exchange.request, exchange.caller
    _check_post(request)
    message = exchange.messages[0]
    if exchange.batch or not message.method:
        raise Failure("invalid_request", f"revision {revisions.STATELESS} takes one request or notification a POST")
    if not message.id:
        await _pass_on(site, caller, message)
        return web.Response(status=202)
    supported = _WITH_SESSIONS if site.settings.sessions == "prefer" else (revisions.STATELESS, *_WITH_SESSIONS)
    profile, level = stateless.validate(request.headers, message, supported)
    may_ask = message.method in revisions.MAY_ASK
    if may_ask and "inputResponses" in message.params:
        _check_answers(message)

    if may_ask and rawjson.value(message.params.get("requestState")) is not None:
        handle = rawjson.text(message.params["requestState"])
        if (response := await owners.at_maker(site, exchange, handle)) is not None:
            return response
        call = site.parking.find(message, caller)
        stream = writer.stream_for(request, call.stream.buffer, [message])
        call.resume(message, caller, stream, level)
        return await _reply(exchange, stream, [call], strict=True)

    if site.draining:
        return await owners.hand_over(site, exchange)
    if message.method == "server/discover":
        return await _discover(site, exchange, profile, supported)
    if message.method == "subscriptions/listen":
        return await _listen(site, exchange, profile)
    loan = await site.pool.borrow(caller, profile.hello, alone=bool(level) or (may_ask and profile.can_be_asked))
    if level and loan.lane.reserved:
        try:
            await loan.lane.lower_level(level, caller.credentials)
        except BaseException:
            site.pool.give_back(loan)
            raise
    stream = writer.stream_for(request, Buffer(site.upstream), [message])
    call = StatelessCall(message, caller, site.pool, loan, stream, site.parking, profile, level)
    loan.lane.channel.start(call)
    return await _reply(exchange, stream, [call], strict=True)


async def serve_without_session(site: Site, exchange: Exchange) -> web.StreamResponse:
    request, caller, requests = exchange.request, exchange.caller, exchange.requests
    _check_post(request)
    if site.draining and site.store.any_peer():
        return await owners.hand_over(site, exchange)
    for message in exchange.messages:
        if message.method and not message.id:
            await _pass_on(site, caller, message)
    if not requests:
        return web.Response(status=202)
    if requests[0].method == "initialize" and len(requests) == 1:
        site.check_open()
        members = (await _greeting(site, caller, OWN_HELLO)).members
        capabilities = stateless.deliverable(members, logs=not site.pool.common, changes=False)
        revision = revisions.agree(rawjson.text(requests[0].params.get("protocolVersion")))
        body = jsonrpc.result(requests[0].id, {**members, "protocolVersion": revision, "capabilities": capabilities})
        return writer.immediate(request, body, exchange.batch, site.settings.reply)

    stream, calls = writer.stream_for(request, Buffer(site.upstream), requests), list[BorrowedCall]()
    try:
        for message in requests:
            try:
                site.check_open()
                if message.method in revisions.REMOVED - {"ping", "logging/setLevel"}:
                    raise Failure("method_not_found", f"{message.method[:80]} needs a session (--sessions never)")
                loan = await site.pool.borrow(caller, alone=message.method in revisions.MAY_ASK)
            except Failure as failure:
                stream.respond(message.id, failure)
                continue
            calls.append(BorrowedCall(message, caller, site.pool, loan, stream))
            loan.lane.channel.start(calls[-1])
    except BaseException:
        _hang_up(stream, calls)
        raise
    return await _reply(exchange, stream, calls, strict=False)


def _check_post(request: web.Request) -> None:
    if request.method != "POST":
        raise Failure("http_method_not_allowed", "without a session there is only POST")


def _check_answers(message: Message) -> None:
    answers = message.params["inputResponses"]
    if not rawjson.is_object(answers) or not all(map(rawjson.is_object, rawjson.members_or_none(answers).values())):
        raise Failure("invalid_params", "inputResponses must be an object that holds a result object for each key")


async def _reply(
    exchange: Exchange, stream: Stream, calls: Sequence[BorrowedCall], *, strict: bool
) -> web.StreamResponse:
    try:
        return await writer.reply(exchange.request, stream, batch=exchange.batch, strict=strict)
    finally:
        if stream.owed:
            _hang_up(stream, calls)


def _hang_up(stream: Stream, calls: Sequence[BorrowedCall]) -> None:
    stream.close()
    for call in calls:
        call.abandon(Failure("cancelled", "the client closed the response"))


async def _greeting(site: Site, caller: Caller, hello: bytes) -> Greeting:
    loan = await site.pool.borrow(caller, hello, watch=True)
    try:
        return await loan.lane.greeting(caller.credentials)
    finally:
        site.pool.give_back(loan)


async def _pass_on(site: Site, caller: Caller, notification: Message) -> None:
    if notification.method in _POINTLESS:
        return
    try:
        site.check_open()
        loan = await site.pool.borrow(caller)
        try:
            plain = Message(rawjson.members(notification.encode(params=stateless.plain_params(notification))))
            await loan.lane.channel.notify(plain, caller.credentials)
        finally:
            site.pool.give_back(loan)
    except Failure as failure:
        if failure.status < 500:
            raise
        site.note(failure)


async def _discover(
    site: Site, exchange: Exchange, profile: stateless.Profile, supported: tuple[str, ...]
) -> web.Response:
    message = exchange.messages[0]
    greeting = await _greeting(site, exchange.caller, profile.hello)
    members = greeting.members
    capabilities = stateless.deliverable(members, logs=not site.pool.common)
    rest = {key: raw for key, raw in members.items() if key not in ("protocolVersion", "serverInfo")}
    content = {**rest, "supportedVersions": supported, "capabilities": capabilities}
    body = jsonrpc.result(message.id, stateless.result(message.method, content, greeting.server_info))
    return writer.immediate(exchange.request, body, False, site.settings.reply)


async def _listen(site: Site, exchange: Exchange, profile: stateless.Profile) -> web.StreamResponse:
    message = exchange.messages[0]
    loan = await site.pool.borrow(exchange.caller, profile.hello, watch=True)
    stream = Stream(Buffer(site.upstream), [message.id])
    stream.reader = exchange.request
    subscription = Subscription(message, loan.lane, stream)
    try:
        await subscription.open(exchange.caller.credentials)
        return await writer.events(exchange.request, stream)
    finally:
        stream.close()
        loan.lane.unwatch(subscription)
        site.pool.give_back(loan)
