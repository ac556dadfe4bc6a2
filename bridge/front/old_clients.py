"""The HTTP+SSE transport, for clients that have not moved yet. One stream is one session."""

from functools import partial

from aiohttp import web

from bridge.core.clients.session import Session, listen
from bridge.core.status.clients import OLD_TRANSPORT
from bridge.errors import Failure
from bridge.front import duplex, writer
from bridge.front.expiry import UntilExpiry
from bridge.http_exchange import HttpExchange
from bridge.runtime.gate import Claim
from bridge.upstream.client import UpstreamClient
from bridge.upstream.visitor import MARK_HEADER
from bridge.wire import sse

# A client that can log in begins to do so within this time of a refusal.
_LOGIN_SECONDS = 3.0


async def claim_stream(exchange: HttpExchange) -> Claim:
    if exchange.request.method != "GET":
        text = f"this is the old transport's stream. Streamable HTTP is at {exchange.mount.prefix}/mcp."
        raise Failure("http_method_not_allowed", text, allow="GET")
    return Claim(_serve_stream, transport=OLD_TRANSPORT)


async def claim_message(client: UpstreamClient | None, exchange: HttpExchange) -> Claim:
    if exchange.request.method != "POST":
        raise Failure("http_method_not_allowed", "this endpoint takes POST")
    session_id = exchange.request.query.get("session_id")
    if not session_id:
        raise Failure("session_required", f"the URL has no session_id. Open {exchange.mount.prefix}/sse first.")
    return Claim(partial(_serve_messages, client), _passing_failure, session_id, OLD_TRANSPORT)


async def _serve_stream(exchange: HttpExchange) -> web.StreamResponse:
    mount = exchange.mount
    driver = exchange.driver
    with driver:
        session = mount.clients.open_session(exchange.caller, OLD_TRANSPORT)
    exchange.join(session)
    try:
        await driver.wait(session.save)
        endpoint = f"{mount.settings.public_base or ''}{mount.prefix}/messages/?session_id={session.id}"
        with driver:
            stream = listen(session, None, exchange)
        opening = sse.head(b"", b"endpoint") + endpoint.encode() + b"\n\n"
        with UntilExpiry(exchange, stream):
            return await writer.events(exchange, stream, opening=opening, headers={MARK_HEADER: mount.upstream.mark})
    finally:
        with driver:
            session.end("its stream was closed")


async def _serve_messages(client: UpstreamClient | None, exchange: HttpExchange) -> web.StreamResponse:
    session = exchange.client
    assert session is not None
    try:
        await duplex.take(exchange, session)
    except Failure as denial:
        if client and not session.revision:
            _repeat_on_stream(client, exchange, session, denial)
        raise
    return _accepted()


def _repeat_on_stream(client: UpstreamClient, exchange: HttpExchange, session: Session, denial: Failure) -> None:
    """A server refuses a stranger's GET, but here it is `initialize` that fails, and Python's client ignores that.

    A client that logs in must not hear it again, since it will repeat its POST. It may do so at another replica.
    """
    clock = client.upstream.clock
    denied_at = clock.now

    def repeat() -> None:
        logs_in = client.login_began_at >= denied_at or (client.upstream.settings.replicated and denial.challenge)
        for request in () if logs_in or session.closed or session.working or session.revision else exchange.requests:
            session.audience.standalone().respond(request.id, denial)

    with exchange.driver:
        clock.after(_LOGIN_SECONDS, repeat)


def _passing_failure(exchange: HttpExchange, failure: Failure) -> web.Response:
    if exchange.client is None:
        return writer.failed(failure)
    duplex.fail(exchange, exchange.client, exchange.requests, failure)
    return _accepted()


def _accepted() -> web.Response:
    return web.Response(status=202, text="Accepted")
