"""What is connected, and what an upstream offers."""

import asyncio
import heapq
import time
from collections import Counter
from datetime import UTC, datetime
from itertools import pairwise

from aiohttp import web

from bridge.core.caller import Caller
from bridge.core.mount import Mount
from bridge.core.pool import Loan
from bridge.core.registry import MAX_OLD_CLIENTS
from bridge.core.session import Session
from bridge.errors import Failure, shutting_down
from bridge.service.bridge import Bridge, borrowed
from bridge.upstream.discovery import reachable
from bridge.upstream.paging import list_all

DEFAULT_LIMIT = 1000


async def sessions(bridge: Bridge, request: web.Request, _: Caller) -> web.Response:
    limit = request.query.get("limit", str(DEFAULT_LIMIT))
    if not (limit.isascii() and limit.isdigit() and len(limit) < 10):
        raise Failure("invalid_params", "limit must be a whole number")
    mounts = list(bridge.mounts.values())
    upstreams = await asyncio.gather(*(_upstream(bridge, mount) for mount in mounts))
    recent = [session for mount in mounts for session in mount.registry.latest(int(limit))]
    latest = heapq.nlargest(int(limit), recent, key=lambda session: session.last_used)
    listing = {
        "activeSessions": [*map(_session, latest)],
        "total": sum(len(mount.registry.sessions) for mount in mounts),
        "oldClients": [client for mount in mounts for client in _old_clients(mount)],
        "upstreams": upstreams,
        "history": _history(mounts),
        "now": _time(time.time()),
    }
    return web.json_response(listing, headers={"Cache-Control": "no-store"})


def _session(session: Session) -> dict[str, object]:
    return {
        "id": session.name,
        "upstream": session.upstream.label,
        "client": session.client_name,
        "revision": session.revision,
        "transport": session.transport,
        "createdAt": _time(session.created),
        "lastUsed": _time(session.last_used + session.upstream.clock.unix_offset),
        "callsInFlight": session.calls_in_flight,
    }


def _old_clients(mount: Mount) -> list[dict[str, object]]:
    """Who is on /sse, or has been."""
    live = Counter(each.client_name for each in mount.registry.on_sse)
    seen = {**mount.registry.left_sse, **dict.fromkeys(live, time.time())}
    return [
        {"client": name, "upstream": mount.upstream.label, "sessions": live[name], "lastSeen": _time(seen[name])}
        for name in heapq.nlargest(MAX_OLD_CLIENTS, seen, key=seen.__getitem__)
    ]


def _history(mounts: list[Mount]) -> list[dict[str, int]]:
    each = [[*mount.upstream.tally.marks, mount.upstream.tally.totals] for mount in mounts]
    totals = [[sum(numbers) for numbers in zip(*moment, strict=True)] for moment in zip(*each, strict=True)]
    return [{"calls": now[0] - then[0], "errors": now[1] - then[1]} for then, now in pairwise(totals)]


async def _upstream(bridge: Bridge, mount: Mount) -> dict[str, object]:
    upstream, public = mount.upstream, mount.settings.public_base
    client = bridge.executor.clients[upstream]
    calls, errors = upstream.tally.totals
    return {
        "name": upstream.label,
        "upstream": upstream.shown,
        "path": mount.prefix + "/mcp",
        "url": public and public + mount.prefix + "/mcp",
        "needsToken": bool(mount.settings.token),
        "state": "draining" if bridge.core.draining else "reachable" if await reachable(client) else "unreachable",
        "connections": upstream.connected,
        "pooledChannels": len(mount.pool.lanes),
        "calls": calls,
        "errors": errors,
    }


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


async def tools(bridge: Bridge, mount: Mount, _: web.Request, caller: Caller) -> web.Response:
    if bridge.core.draining:
        raise shutting_down()
    async with borrowed(bridge.driver, mount, Loan(caller)) as lane:
        listed = await list_all(bridge.driver, lane.conversation, caller.credentials, "tools")
    return web.json_response(body=b'{"tools":%b}' % listed)
