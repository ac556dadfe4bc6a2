"""What is connected, and what an upstream offers."""

import asyncio
import heapq
import time
from collections import Counter
from datetime import UTC, datetime
from itertools import pairwise

from aiohttp import web

from bridge.errors import Failure
from bridge.sessions.registry import MAX_OLD_CLIENTS
from bridge.sessions.session import Session
from bridge.sessions.site import Site
from bridge.upstream.credentials import Caller
from bridge.upstream.discovery import reachable
from bridge.upstream.paging import list_all
from bridge.wire.message import Message

DEFAULT_LIMIT = 1000
STEP = 10.0  # seconds, of the history


async def sessions(sites: list[Site], request: web.Request, _: Caller) -> web.Response:
    limit = request.query.get("limit", str(DEFAULT_LIMIT))
    if not (limit.isascii() and limit.isdigit() and len(limit) < 10):
        raise Failure("invalid_params", "limit must be a whole number")
    upstreams = await asyncio.gather(*map(_upstream, sites))
    every = [session for site in sites for session in site.registry.sessions.values()]
    latest = heapq.nlargest(int(limit), every, key=lambda session: session.last_used)
    listing = {
        "activeSessions": [*map(_session, latest)],
        "total": len(every),
        "oldClients": [client for site in sites for client in _old_clients(site)],
        "upstreams": upstreams,
        "history": _history(sites),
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
        "createdAt": _time(session.created_at),
        "lastUsed": _time(session.last_used),
        "callsInFlight": len(session.calls),
    }


def _old_clients(site: Site) -> list[dict[str, object]]:
    """Who is on /sse, or has been."""
    live = Counter(each.client_name for each in site.registry.sessions.values() if each.transport == "sse")
    seen = {**site.registry.left_sse, **dict.fromkeys(live, time.time())}
    return [
        {"client": name, "upstream": site.upstream.label, "sessions": live[name], "lastSeen": _time(seen[name])}
        for name in heapq.nlargest(MAX_OLD_CLIENTS, seen, key=seen.__getitem__)
    ]


def _history(sites: list[Site]) -> list[dict[str, int]]:
    each = [[*site.upstream.tally.marks, site.upstream.tally.totals] for site in sites]
    totals = [[sum(numbers) for numbers in zip(*moment, strict=True)] for moment in zip(*each, strict=True)]
    return [{"calls": now[0] - then[0], "errors": now[1] - then[1]} for then, now in pairwise(totals)]


async def mark_time(sites: list[Site]) -> None:
    while True:
        await asyncio.sleep(STEP)
        for site in sites:
            site.upstream.tally.marks.append(site.upstream.tally.totals)


async def _upstream(site: Site) -> dict[str, object]:
    upstream, public = site.upstream, site.settings.public_base
    calls, errors = upstream.tally.totals
    return {
        "name": upstream.label,
        "upstream": upstream.shown,
        "path": site.prefix + "/mcp",
        "url": public and public + site.prefix + "/mcp",
        "needsToken": bool(site.settings.token),
        "state": "draining" if site.draining else "reachable" if await reachable(upstream) else "unreachable",
        "connections": upstream.connected,
        "pooledChannels": len(site.pool.lanes),
        "calls": calls,
        "errors": errors,
    }


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


async def tools(site: Site, _: web.Request, caller: Caller) -> web.Response:
    site.check_open()
    loan = await site.pool.borrow(caller)

    async def request(method: str, params: object) -> Message:
        return await loan.lane.channel.request(Message.of(method, params), caller.credentials)

    try:
        return web.json_response(body=b'{"tools":%b}' % await list_all(site.upstream, request, "tools"))
    finally:
        site.pool.give_back(loan)
