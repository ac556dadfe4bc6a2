"""Both eras on the one /mcp."""

from collections.abc import Awaitable

from aiohttp import web

from bridge.front import sessions, stateless
from bridge.front.exchange import Exchange
from bridge.sessions.site import Site
from bridge.wire.stateless import selects


def serve(site: Site, exchange: Exchange) -> Awaitable[web.StreamResponse]:
    if selects(exchange.request.headers.get("MCP-Protocol-Version"), exchange.messages):
        return stateless.serve(site, exchange)
    if site.settings.sessions == "never":
        return stateless.serve_without_session(site, exchange)
    return sessions.serve(site, exchange)
