"""Finds out about an upstream without opening a stream, which would upset a server that takes only one."""

import asyncio
import re
from typing import Any

import aiohttp
from msgspec import Raw
from yarl import URL

from bridge.upstream.handshake import OWN_HELLO
from bridge.upstream.server import TRANSPORT_ERRORS, Upstream, read_up_to
from bridge.wire import message as jsonrpc
from bridge.wire import rawjson, urls

Document = dict[str, Any]

METADATA_PARAMETER = re.compile(r'resource_metadata\s*=\s*(?:"([^"]*)"|([^\s,]*))', re.IGNORECASE)
_MAX_DOCUMENT = 1 << 18
_REACH_TIMEOUT = 0.8  # Kubernetes gives a probe one second


async def reachable(upstream: Upstream) -> bool:
    if upstream.connected:
        return True
    target = upstream.proxy or upstream.url
    try:
        async with asyncio.timeout(_REACH_TIMEOUT):
            transport, _ = await upstream.loop.create_connection(
                asyncio.Protocol, target.raw_host or "", target.port or 80
            )
    except OSError:
        return False
    transport.close()
    return True


async def protected_resource(upstream: Upstream) -> Document | None:
    named = METADATA_PARAMETER.search(upstream.challenge)
    well_known = "/.well-known/oauth-protected-resource"
    places = [named[1] or named[2]] if named else []
    document = await _first(upstream, "authorization_servers", *places, well_known + upstream.url.raw_path, well_known)
    if document:
        return {key: content for key, content in document.items() if key != "signed_metadata"}
    server = await authorization_server(upstream)
    if server is None:
        return None
    scopes = {key: server[key] for key in ("scopes_supported",) if key in server}
    return {"authorization_servers": [server["issuer"]], "bearer_methods_supported": ["header"], **scopes}


async def authorization_server(upstream: Upstream) -> Document | None:
    return await _first(
        upstream, "issuer", "/.well-known/oauth-authorization-server", "/.well-known/openid-configuration"
    )


async def _first(upstream: Upstream, required_key: str, *places: str) -> Document | None:
    """Every place is taken to be on the configured origin."""
    headers = {**upstream.headers, "Accept": "application/json"}
    timeout = aiohttp.ClientTimeout(total=upstream.settings.connect_timeout)
    for place in places:
        try:
            url = urls.resolve(upstream.url, place)
            async with upstream.http.get(url, headers=headers, allow_redirects=False, timeout=timeout) as response:
                usable = response.status == 200 and response.content_type != "text/event-stream"
                document = rawjson.value(await read_up_to(response, _MAX_DOCUMENT)) if usable else None
        except TRANSPORT_ERRORS as error:
            raise upstream.translate(error) from None
        except ValueError:
            continue
        if isinstance(document, dict) and required_key in document:
            return document
    return None


async def speaks_streamable_http(upstream: Upstream, url: URL) -> bool:
    """Whether a POST of `initialize` gets JSON-RPC back. A session that this opens is deleted."""
    headers = {**upstream.headers, "Accept": "application/json, text/event-stream", "Content-Type": "application/json"}
    body = jsonrpc.notification("initialize", Raw(OWN_HELLO), id=1)
    try:
        async with asyncio.timeout(upstream.settings.connect_timeout):
            for _ in range(2):
                async with upstream.http.post(url, data=body, headers=headers, allow_redirects=False) as response:
                    start = await response.content.readany()
                if target := response.status in (307, 308) and urls.redirected(
                    url, response.headers.get("Location", "")
                ):
                    url = target
                else:
                    break
            if session_id := response.headers.get("Mcp-Session-Id"):
                headers["Mcp-Session-Id"] = session_id
                (await upstream.http.delete(url, headers=headers, allow_redirects=False)).release()
    except TRANSPORT_ERRORS:
        return False
    streams = response.status == 200 and response.content_type == "text/event-stream" and b"endpoint" not in start
    return streams or (b'"jsonrpc"' in start and response.status != 405)
