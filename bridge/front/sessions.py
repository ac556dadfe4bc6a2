"""Streamable HTTP with sessions: revisions 2025-03-26 to 2025-11-25."""

from aiohttp import web

from bridge.errors import Failure
from bridge.front import owners, writer
from bridge.front.exchange import Exchange
from bridge.sessions.session import Session, SessionCall
from bridge.sessions.site import Site
from bridge.wire import message as jsonrpc
from bridge.wire import revisions
from bridge.wire.event_id import EventId

_RETRY_LATER = b"retry: 1000\n\n"


async def serve(site: Site, exchange: Exchange) -> web.StreamResponse:
    request, messages = exchange.request, exchange.messages
    if request.method not in ("POST", "GET", "DELETE"):
        raise Failure("http_method_not_allowed", "this endpoint takes POST, GET and DELETE", allow="POST, GET, DELETE")
    if messages and messages[0].method == "initialize" and messages[0].id and len(messages) == 1:
        return await _initialize(site, exchange)
    session_id = request.headers.get("Mcp-Session-Id") or request.headers.get("X-Session-ID")
    if not session_id and request.method == "GET":
        session_id = request.query.get("sessionId")  # EventSource cannot set a header
    if not session_id:
        raise Failure("session_required", "the request has no Mcp-Session-Id. Send `initialize` first.")
    try:
        session = owners.at_hand(site, exchange, session_id)
        if session is None:
            found = await owners.find(site, exchange, session_id)
            if not isinstance(found, Session):
                return found
            session = found
            await session.admit(exchange.caller, messages)
        if request.method == "POST":
            return await _post(site, exchange, session)
        if request.method == "GET":
            return await _get(site, exchange, session)
    except Failure as failure:
        if failure.status < 500:
            raise
        site.note(failure)
        return _excuse(exchange, failure)
    site.registry.end(session, "deleted")
    return web.Response(status=200)


async def _initialize(site: Site, exchange: Exchange) -> web.StreamResponse:
    if site.draining:
        return await owners.hand_over(site, exchange)
    session = site.registry.create(exchange.caller)
    try:
        body = await session.initialize(exchange.messages[0], exchange.caller)
        await site.store.register(session)
    except BaseException:
        site.registry.end(session, "its handshake failed")
        raise
    return writer.immediate(exchange.request, body, exchange.batch, site.settings.reply, {"Mcp-Session-Id": session.id})


async def _post(site: Site, exchange: Exchange, session: Session) -> web.StreamResponse:
    request, credentials, requests = exchange.request, exchange.caller.credentials, exchange.requests
    for message in exchange.messages:
        if message.method == "initialize":
            raise Failure("invalid_request", "`initialize` must be a request on its own")
        if not message.is_request:
            await session.tell(message, credentials)
    if not requests:
        return web.Response(status=202)
    if site.draining and not site.store.shared:
        raise site.closed()
    stream = writer.stream_for(request, session.outbox, requests)
    session.outbox.offer(stream)
    for message in requests:
        session.start(SessionCall(message, credentials, session, stream))
    try:
        return await writer.reply(request, stream, batch=exchange.batch, ids=True, prime=_primes(session))
    finally:
        if stream.owed:  # a dropped POST does not cancel its calls
            for call in [call for call in session.calls if call.stream is stream]:
                call.outlive_request()


async def _get(site: Site, exchange: Exchange, session: Session) -> web.StreamResponse:
    stream = session.listen(EventId.decode(exchange.request.headers.get("Last-Event-ID", "")))
    try:
        return await writer.events(exchange.request, stream, ids=True, prime=_primes(session))
    finally:
        session.touch()


def _primes(session: Session) -> bool:
    """Older clients choke on an event without data."""
    return session.revision >= revisions.NEWEST_HANDSHAKE


def _excuse(exchange: Exchange, failure: Failure) -> web.Response:
    """A passing failure inside a session, where a 5xx would crash the Python 1.x client."""
    if exchange.request.method == "GET":
        return web.Response(body=_RETRY_LATER, content_type="text/event-stream")
    if exchange.request.method == "DELETE":
        return writer.failed(failure)
    errors = b",".join(jsonrpc.error(message.id, failure) for message in exchange.requests)
    return writer.immediate(exchange.request, errors, exchange.batch, "json") if errors else web.Response(status=202)
