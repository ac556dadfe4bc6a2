"""Liveness and readiness."""

import asyncio
from datetime import UTC, datetime

from aiohttp import web

from bridge.sessions.site import Site
from bridge.upstream.credentials import Caller
from bridge.upstream.discovery import reachable


async def health(sites: list[Site], _: web.Request, __: Caller) -> web.Response:
    return web.json_response(
        {
            "status": "ok",
            "timestamp": datetime.now(UTC).isoformat(timespec="seconds"),
            "activeClients": sum(len(site.registry.sessions) for site in sites),
            "transport": "streamable-http",
            **({"replica": sites[0].store.id} if sites[0].store.shared else {}),
        }
    )


async def ready(sites: list[Site], _: web.Request, __: Caller) -> web.Response:
    if sites[0].draining:
        status = "draining"
    elif any(await asyncio.gather(*(reachable(site.upstream) for site in sites))):
        status = "ready"
    else:
        status = "no upstream is reachable"
    return web.json_response({"status": status}, status=200 if status == "ready" else 503)
