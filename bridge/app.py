"""The routes."""

from collections.abc import AsyncIterator
from functools import partial

from aiohttp import web

from bridge.core.mount import Mount
from bridge.front import mcp, oauth, old_clients
from bridge.front.entry import Front, PlainServe, handler, plain_handler, probe_handler
from bridge.front.guard import Guard
from bridge.front.socket_users import SocketUsers
from bridge.logs import server_logger
from bridge.ops import health, listings, metrics, page, tools
from bridge.runtime.bridge import Bridge
from bridge.settings import Settings
from bridge.upstream.network import MAX_HEADER

BRIDGE = web.AppKey("bridge", Bridge)

_SERVER_OPTIONS = {
    "handler_cancellation": True,  # else a quiet handler never learns that its client has gone
    "access_log": None,  # it doubles the cost of a request, and prints the query
    "logger": server_logger,
    "max_field_size": MAX_HEADER,
    "max_line_size": MAX_HEADER,
}


def create_app(settings: Settings) -> web.Application:
    """An aiohttp application that serves `settings`. Its shutdown drains calls."""
    bridge = Bridge(settings)
    app = routes(bridge)

    async def run(_: web.Application) -> AsyncIterator[None]:
        await bridge.start()
        yield
        await bridge.close()

    async def shut_down(_: web.Application) -> None:
        if not bridge.process.leaving:  # the command has its own order: it drains while the port is open
            await bridge.drain()
            await bridge.finish_relays()

    app.cleanup_ctx.append(run)
    app.on_shutdown.append(shut_down)
    return app


def routes(bridge: Bridge) -> web.Application:
    """For the bridge's present settings. aiohttp cannot change routes, so a reload makes them anew."""
    app = web.Application(handler_args=_SERVER_OPTIONS)
    app[BRIDGE] = bridge
    users = SocketUsers()
    # An upstream that was removed still takes the answers that its last calls need.
    for mount in {mount.prefix: mount for mount in (*bridge.retired, *bridge.mounts.values())}.values():
        _add_mount(app.router, bridge, mount, users)
    guard = Guard(bridge.settings, users)
    for path, probe in (("/health", health.health), ("/ready", health.ready), ("/ready/self", health.ready_itself)):
        app.router.add_get(path, probe_handler(guard, partial(probe, bridge)))
        app.router.add_options(path, probe_handler(guard, partial(probe, bridge)))
    app.router.add_options("/", probe_handler(guard, partial(health.ready_itself, bridge)))  # HAProxy's default check
    operator = partial(guard.identify_operator, guarded=bridge.guarded)
    app.router.add_get("/sessions", plain_handler(guard, partial(listings.sessions, bridge), operator))
    # Prometheus runs as a user of its own, and the metrics hold no caller's words.
    app.router.add_get(
        "/metrics", plain_handler(guard, partial(metrics.metrics, bridge), partial(operator, any_user=True))
    )
    app.router.add_get("/", plain_handler(guard, page.page))
    return app


def _add_mount(router: web.UrlDispatcher, bridge: Bridge, mount: Mount, users: SocketUsers) -> None:
    client = bridge.client_of(mount)
    prefix = mount.prefix
    guard = Guard(mount.settings, users, client.operator.names if client else (), mount.status.left_out)
    streamable, sse = (
        oauth.Resource(mount.upstream, client, path, bridge.logins.verifier(mount.settings, path))
        for path in (prefix + "/mcp", prefix + "/sse")
    )
    fronts: tuple[tuple[str, Front, oauth.Resource], ...] = (
        ("/mcp", mcp.claim, streamable),
        ("/sse", old_clients.claim_stream, sse),
        ("/messages", partial(old_clients.claim_message, client), sse),
    )
    for path, front, resource in fronts:
        for slash in ("", "/"):
            router.add_route("*", prefix + path + slash, handler(bridge, mount, guard, front, resource))
    router.add_route(
        "*", prefix + "/mcp" + mcp.CLIENT_PATH, handler(bridge, mount, guard, mcp.claim_with_id, streamable)
    )
    operator = partial(guard.identify_operator, guarded=bridge.guarded)
    router.add_get(prefix + "/tools", plain_handler(guard, partial(tools.tools, bridge, mount), operator))

    documents: dict[str, PlainServe] = {
        path + end: resource.metadata
        for resource, ends in ((streamable, ("", "/", mcp.CLIENT_PATH)), (sse, ("", "/")))
        for path in resource.metadata_paths
        for end in ends
    }
    if (client or streamable.verifier) and not mount.retired and (not prefix or len(bridge.mounts) == 1):
        documents[oauth.RESOURCE_METADATA] = streamable.metadata
        documents["/.well-known/oauth-authorization-server"] = streamable.issuers_metadata
    for path, serve in documents.items():
        for method in ("GET", "OPTIONS"):
            router.add_route(method, path, plain_handler(guard, serve))
