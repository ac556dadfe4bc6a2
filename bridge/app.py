"""Wiring."""

import asyncio
from collections.abc import AsyncIterator

from aiohttp import web

from bridge.errors import UsageError
from bridge.front import mcp
from bridge.front.site import Site
from bridge.limits import Budget, Roster
from bridge.logs import server_logger
from bridge.ops import health
from bridge.settings import Settings
from bridge.upstream.server import MAX_HEADER, Upstream

SITES = web.AppKey("sites", list[Site])

_SERVER_OPTIONS = {
    "handler_cancellation": True,  # else a quiet handler never learns that its client has gone
    "access_log": None,  # it doubles the cost of a request, and prints the query
    "logger": server_logger,
    "max_field_size": MAX_HEADER,
    "max_line_size": MAX_HEADER,
}


def create_app(settings: Settings) -> web.Application:
    """An aiohttp application that serves `settings`. Its shutdown drains calls."""
    if not settings.url:
        raise UsageError("no upstream: give the old server's SSE URL, such as http://localhost:8000/sse")
    budget = Budget(settings.max_buffered)
    connections, session_roster = Roster(settings.max_connections), Roster(settings.max_sessions)
    upstreams = [Upstream("", settings, budget, connections)]
    sites = [Site(upstream, session_roster) for upstream in upstreams]

    app = web.Application(handler_args=_SERVER_OPTIONS)
    app[SITES] = sites
    for site in sites:
        for path in ("/mcp", "/mcp/"):
            app.router.add_route("*", site.prefix + path, site.handler(mcp.serve))
    app.router.add_get("/health", health.handler(sites))

    async def run_upstreams(_: web.Application) -> AsyncIterator[None]:
        for upstream in upstreams:
            await upstream.start()
        yield
        for upstream in upstreams:
            await upstream.close()

    app.cleanup_ctx.append(run_upstreams)
    app.on_shutdown.append(drain)
    return app


async def drain(app: web.Application) -> None:
    """Take no new work, let calls finish, and end every stream: aiohttp would wait minutes for them."""
    sites = app[SITES]
    if sites[0].draining:
        return
    for site in sites:
        site.draining = True
    loop = asyncio.get_running_loop()
    deadline = loop.time() + sites[0].settings.drain_timeout
    try:
        while loop.time() < deadline and any(site.busy for site in sites):
            await asyncio.sleep(0.05)
    finally:
        for site in sites:
            site.close()
