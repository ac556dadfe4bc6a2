"""What is connected, and what an upstream offers."""

import asyncio
import heapq
from datetime import UTC, datetime

from aiohttp import web

from bridge.errors import Failure
from bridge.sessions.session import Session
from bridge.sessions.site import Site
from bridge.upstream.credentials import Caller
from bridge.upstream.discovery import reachable
from bridge.wire import rawjson
from bridge.wire.message import Message

DEFAULT_LIMIT = 1000
MAX_PAGES = 1000


async def sessions(sites: list[Site], request: web.Request, _: Caller) -> web.Response:
    limit = request.query.get("limit", str(DEFAULT_LIMIT))
    if not (limit.isascii() and limit.isdigit() and len(limit) < 10):
        raise Failure("invalid_params", "limit must be a whole number")
    upstreams = await asyncio.gather(*map(_upstream, sites))
    every = [session for site in sites for session in site.registry.sessions.values()]
    latest = heapq.nlargest(int(limit), every, key=lambda session: session.last_used)
    listing = {"activeSessions": [*map(_session, latest)], "total": len(every), "upstreams": upstreams}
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


async def _upstream(site: Site) -> dict[str, object]:
    upstream, public = site.upstream, site.settings.public_base
    ended = [(outcome, sum(latencies.counts)) for (_, outcome), latencies in upstream.tally.calls.items()]
    return {
        "name": upstream.label,
        "upstream": upstream.shown,
        "path": site.prefix + "/mcp",
        "url": public and public + site.prefix + "/mcp",
        "needsToken": bool(site.settings.token),
        "state": "draining" if site.draining else "reachable" if await reachable(upstream) else "unreachable",
        "connections": upstream.connected,
        "pooledChannels": len(site.pool.lanes),
        "calls": sum(count for _, count in ended),
        "errors": sum(count for outcome, count in ended if outcome not in ("ok", "cancelled")),
    }


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


async def tools(site: Site, _: web.Request, caller: Caller) -> web.Response:
    site.check_open()
    loan = await site.pool.borrow(caller)
    pages, size, params = list[bytes](), 0, rawjson.Members()
    try:
        while len(pages) < MAX_PAGES and size <= site.settings.max_message:
            reply = await loan.lane.channel.request(Message.of("tools/list", params), caller.credentials)
            page = rawjson.members_or_none(reply.fields.get("result"))
            listed = bytes(page.get("tools", b""))
            if not listed.startswith(b"["):
                raise site.upstream.failure("upstream_refused", "answered tools/list with no list of tools.")
            pages.append(listed[1:-1].strip())
            size += len(listed)
            if not rawjson.value(page.get("nextCursor")):
                return web.json_response(body=b'{"tools":[%b]}' % b",".join(filter(None, pages)))
            params = {"cursor": page["nextCursor"]}
    finally:
        site.pool.give_back(loan)
    raise site.upstream.failure("reply_too_large", f"lists more than {MAX_PAGES} pages of tools, or --max-message.")
