"""Wiring."""

from collections.abc import AsyncIterator
from functools import partial

from aiohttp import web

from bridge.errors import UsageError
from bridge.front import mcp, oauth, old_clients
from bridge.front.exchange import handler, plain_handler
from bridge.front.guard import Guard
from bridge.limits import Budget, Roster
from bridge.logs import server_logger
from bridge.ops import health, listings, metrics, page
from bridge.sessions.draining import drain, finish_relays
from bridge.sessions.site import Site
from bridge.sessions.store import Store
from bridge.settings import Settings
from bridge.upstream.network import MAX_HEADER
from bridge.upstream.server import Upstream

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
    budget = Budget(settings.max_buffered)
    connections, sessions = Roster(settings.max_connections), Roster(settings.max_sessions)
    upstreams = [Upstream(name, own, budget, connections) for name, own in settings.by_upstream().items()]
    store = _store(settings)
    sites = [Site(upstream, sessions, store) for upstream in upstreams]

    app = web.Application(handler_args=_SERVER_OPTIONS)
    app[SITES] = sites
    for site in sites:
        _add_site(app.router, site, at_root=not site.prefix or len(sites) == 1)
    guard = Guard(upstreams[0])
    for path, serve, admin in (
        ("/health", health.health, False),
        ("/ready", health.ready, False),
        ("/sessions", listings.sessions, True),
        ("/metrics", metrics.metrics, True),
    ):
        app.router.add_get(path, plain_handler(guard, partial(serve, sites), admin=admin))
    app.router.add_get("/", plain_handler(guard, page.page))

    async def run_upstreams(_: web.Application) -> AsyncIterator[None]:
        for upstream in upstreams:
            await upstream.start()
        await store.start(lambda: (session for site in sites for session in site.registry.sessions.values()))
        upstreams[0].tasks.spawn(listings.mark_time(sites))
        yield
        await store.close()
        for upstream in upstreams:
            await upstream.close()

    async def shut_down(_: web.Application) -> None:
        if not sites[0].draining:  # the command has its own order: it drains while the port is open
            await drain(sites)
            await finish_relays(sites)

    app.cleanup_ctx.append(run_upstreams)
    app.on_shutdown.append(shut_down)
    return app


def _add_site(router: web.UrlDispatcher, site: Site, at_root: bool) -> None:
    guard, prefix = Guard(site.upstream), site.prefix
    for path, front, resource in (
        ("/mcp", mcp.serve, "/mcp"),
        ("/sse", old_clients.serve_stream, "/sse"),
        ("/messages", old_clients.serve_message, "/sse"),
    ):
        for slash in ("", "/"):
            router.add_route("*", prefix + path + slash, handler(site, guard, front, prefix + resource))
    router.add_get(prefix + "/tools", plain_handler(guard, partial(listings.tools, site), admin=True))

    documents = {
        oauth.RESOURCE_METADATA + resource: partial(oauth.protected_resource, site, resource)
        for resource in (prefix + "/mcp", prefix + "/sse")
    }
    if at_root:
        documents[oauth.RESOURCE_METADATA] = partial(oauth.protected_resource, site, prefix + "/mcp")
        documents["/.well-known/oauth-authorization-server"] = partial(oauth.authorization_server, site)
    for path, serve in documents.items():
        for method in ("GET", "OPTIONS"):
            router.add_route(method, path, plain_handler(guard, serve))


def _store(settings: Settings) -> Store:
    if not settings.store:
        return Store()
    try:
        from bridge.sessions.redis_store import RedisStore
    except ImportError:
        raise UsageError("--store needs the redis extra: pip install '.[redis]'") from None
    return RedisStore(settings)
