"""The HTTP+SSE transport, for clients that have not moved yet. One stream is one session."""

import asyncio
from dataclasses import replace

from aiohttp import web
from msgspec import structs

from bridge.errors import Failure
from bridge.front import owners, writer
from bridge.front.exchange import Exchange
from bridge.sessions.session import Session, SessionCall
from bridge.sessions.site import Site
from bridge.sessions.streams import Event, Kind, Stream
from bridge.upstream.credentials import Caller, Credentials
from bridge.wire import message as jsonrpc
from bridge.wire import sse
from bridge.wire.message import Message

TRANSPORT = "sse"
# Old clients send one POST at a time, so this is as long as one waits to learn that its token has expired.
_VERDICT = 1.0


class _Call(SessionCall):
    def __init__(self, message: Message, credentials: Credentials, session: Session, stream: Stream) -> None:
        super().__init__(message, credentials, session, stream)
        self.denial: asyncio.Future[Failure | None] = session.upstream.loop.create_future()

    def accepted(self) -> None:
        if not self.denial.done():
            self.denial.set_result(None)

    def deliver(self, outcome: Message | Failure) -> None:
        if isinstance(outcome, Failure) and outcome.status in (401, 403) and not self.denial.done():
            self.denial.set_result(outcome)
        elif not (isinstance(outcome, Failure) and outcome.reason == "cancelled"):  # no POST waits for that here
            super().deliver(outcome)
        self.accepted()


async def serve_stream(site: Site, exchange: Exchange) -> web.StreamResponse:
    if exchange.request.method != "GET":
        text = f"this is the old transport's stream. Streamable HTTP is at {site.prefix}/mcp."
        raise Failure("http_method_not_allowed", text, allow="GET")
    site.check_open()
    session = site.registry.create(exchange.caller, TRANSPORT)
    try:
        await site.store.register(session)
        endpoint = f"{site.settings.public_base or ''}{site.prefix}/messages/?session_id={session.id}"
        opening = sse.head(b"", b"endpoint") + endpoint.encode() + b"\n\n"
        return await writer.events(exchange.request, session.listen(None), opening=opening)
    finally:
        site.registry.end(session, "its stream was closed")


async def serve_message(site: Site, exchange: Exchange) -> web.StreamResponse:
    if exchange.request.method != "POST":
        raise Failure("http_method_not_allowed", "this endpoint takes POST")
    session_id = exchange.request.query.get("session_id")
    if not session_id:
        raise Failure("session_required", f"the URL has no session_id. Open {site.prefix}/sse first.")
    session = await owners.find(site, exchange, session_id, TRANSPORT)
    if not isinstance(session, Session):
        return session
    # The query that counts is that of the stream's URL.
    caller = structs.replace(exchange.caller, credentials=replace(exchange.caller.credentials, query=session.query))
    stream = session.outbox.standalone()
    for message in exchange.messages:
        try:
            await session.admit(caller, [message])
            await _take(site, session, message, caller, stream)
        except Failure as failure:
            if failure.status in (401, 403):
                raise
            site.note(failure)
            if message.is_request:
                stream.respond(message.id, failure)
    return web.Response(status=202, text="Accepted")


async def _take(site: Site, session: Session, message: Message, caller: Caller, stream: Stream) -> None:
    if not message.is_request:
        if session.revision:
            await session.tell(message, caller.credentials)
        return
    site.check_open()
    if message.method == "initialize":
        if session.revision or session.opening or session.outbox.closed:
            raise Failure("invalid_request", "this session is past its `initialize`")
        stream.push(Event(Kind.RESPONSE, await session.initialize(message, caller), message.id))
    elif session.revision:
        call = _Call(message, caller.credentials, session, stream)
        session.start(call)
        try:
            if caller.credentials:
                await asyncio.wait([call.denial], timeout=_VERDICT)
        finally:
            call.accepted()
            call.outlive_request()
        if denial := call.denial.result():
            raise denial
    elif message.method == "ping":
        stream.push(Event(Kind.RESPONSE, jsonrpc.result(message.id, {}), message.id))
    else:
        raise Failure("method_not_found", "send `initialize` first")
