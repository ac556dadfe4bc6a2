"""OAuth discovery. The bridge is the resource that clients log in to; the upstream judges the token."""

import re

from aiohttp import web

from bridge.core.caller import Caller
from bridge.errors import Failure
from bridge.settings import Settings
from bridge.upstream import discovery
from bridge.upstream.client import UpstreamClient

RESOURCE_METADATA = "/.well-known/oauth-protected-resource"
_SCHEME = re.compile(r"(?i)((?:^|,)\s*(?:bearer|dpop))(?:\s*(?=,|$)|(\s+))")  # the second group: parameters follow


def public_base(settings: Settings, request: web.Request) -> str:
    return settings.public_base or request.scheme + "://" + re.sub(r"[^A-Za-z0-9.:_\[\]-]", "", request.host)


def point_at_bridge(settings: Settings, request: web.Request, response: web.StreamResponse, resource: str) -> None:
    """A client rejects metadata that names another resource than the URL that it called."""
    challenge = response.headers.get("WWW-Authenticate", "")
    if settings.token or not _SCHEME.search(challenge):
        return
    ours = f'resource_metadata="{public_base(settings, request)}{RESOURCE_METADATA}{resource}"'
    rewritten, count = discovery.METADATA_PARAMETER.subn(lambda _: ours, challenge)
    if not count:
        rewritten = _SCHEME.sub(lambda match: f"{match[1]} {ours}" + (", " if match[2] else ""), challenge)
    response.headers["WWW-Authenticate"] = rewritten


async def protected_resource(client: UpstreamClient, resource: str, request: web.Request, _: Caller) -> web.Response:
    document = None if client.upstream.settings.token else await discovery.protected_resource(client)
    return _found(document and {**document, "resource": public_base(client.upstream.settings, request) + resource})


async def authorization_server(client: UpstreamClient, _: web.Request, __: Caller) -> web.Response:
    """Clients of 2025-03-26 look for it on the MCP server's own origin."""
    return _found(None if client.upstream.settings.token else await discovery.authorization_server(client))


def _found(document: discovery.Document | None) -> web.Response:
    if not document:
        raise Failure("no_metadata", "there is no OAuth metadata for this upstream")
    return web.json_response(document)
