"""Liveness and readiness."""

import asyncio
from datetime import UTC, datetime

from aiohttp import web

from bridge.core.caller import Caller
from bridge.service.bridge import Bridge
from bridge.upstream.discovery import reachable


async def health(bridge: Bridge, _: web.Request, __: Caller) -> web.Response:
    return web.json_response(
        {
            "status": "ok",
            "timestamp": datetime.now(UTC).isoformat(timespec="seconds"),
            "activeClients": sum(len(mount.registry.sessions) for mount in bridge.mounts.values()),
            "transport": "streamable-http",
            **({"replica": bridge.store.id} if bridge.store.shared else {}),
        }
    )


async def ready(bridge: Bridge, _: web.Request, __: Caller) -> web.Response:
    if bridge.core.draining:
        status = "draining"
    elif any(await asyncio.gather(*map(reachable, bridge.executor.clients.values()))):
        status = "ready"
    else:
        status = "no upstream is reachable"
    return web.json_response({"status": status}, status=200 if status == "ready" else 503)
