"""OAuth discovery and challenges. Clients log in to the bridge, whether it or the upstream judges their tokens."""

import asyncio
import math
import re
from contextlib import suppress
from typing import TYPE_CHECKING

from aiohttp import web
from msgspec import Raw
from yarl import URL

from bridge.core.base.caller import Caller
from bridge.core.base.upstream import Upstream
from bridge.errors import Failure
from bridge.logs import log
from bridge.settings import Settings
from bridge.upstream import discovery
from bridge.upstream.client import UpstreamClient
from bridge.wire import rawjson

if TYPE_CHECKING:
    from bridge.auth.verifier import Verifier

RESOURCE_METADATA = "/.well-known/oauth-protected-resource"
CHALLENGE = 'Bearer realm="mcp-sse-bridge"'
INVALID_TOKEN = 'error="invalid_token"'
_SCHEME = re.compile(r"(?i)((?:^|,)\s*(?:bearer|dpop))(?:\s*(?=,|$)|(\s+))")  # the second group: parameters follow
_METADATA_PARAMETER = re.compile(r'(?i)resource_metadata\s*=\s*(?:"[^"]*"|[^\s,]*)')
_HAS_ERROR = re.compile(r"(?i)[\s,]error\s*=")
# To explain a refusal, the upstream's metadata is fetched this seldom, and waited for this long.
_METADATA_KEPT_SECONDS = 60.0
_METADATA_WAIT_SECONDS = 1.0


class Resource:
    """One URL of the bridge that clients log in to, such as /mcp. Its name is the audience of their tokens."""

    def __init__(
        self, upstream: Upstream, client: UpstreamClient | None, path: str, verifier: "Verifier | None"
    ) -> None:
        """With a `verifier`, the bridge itself judges tokens."""
        self.verifier = verifier
        self._upstream = upstream
        self._client = client
        self._settings = upstream.settings
        self._path = path
        self._upstream_metadata: discovery.Document | None = None
        self._fetched_at = -math.inf
        self._warned = False

    @property
    def metadata_paths(self) -> list[str]:
        """RFC 9728 puts the whole path of the public URL after the well-known part. A proxy may also strip it."""
        outer = URL(self._settings.public_base or "").raw_path.rstrip("/")
        prefixes = dict.fromkeys(("", outer))
        return [RESOURCE_METADATA + prefix + self._path for prefix in prefixes]

    async def metadata(self, request: web.Request, _: Caller) -> web.Response:
        document: discovery.Document | None = None
        if verifier := self.verifier:
            if not verifier.keys.metadata:  # clients compare its name letter for letter
                with suppress(Failure):
                    await verifier.keys.look_again(0)
            issuer = verifier.keys.metadata.get("issuer", verifier.keys.name)
            scopes = {"scopes_supported": verifier.scopes} if verifier.scopes else {}
            document = {"authorization_servers": [issuer], "bearer_methods_supported": ["header"], **scopes}
        elif client := self._judge():
            await discovery.learn_challenge(client)
            document = await discovery.protected_resource(client)
        return _found(document and {**document, "resource": public_base(self._settings, request) + self._path})

    async def issuers_metadata(self, _: web.Request, __: Caller) -> web.Response:
        """Clients of 2025-03-26 look for it on the MCP server's own origin."""
        if self.verifier:
            if not self.verifier.keys.metadata:
                await self.verifier.keys.look_again(0)
            return _found(self.verifier.keys.metadata)
        client = self._judge()
        return _found(await discovery.authorization_server(client) if client else None)

    def _judge(self) -> UpstreamClient | None:
        """The upstream, for a client that wants to log in, if it gets that client's token."""
        if self._settings.token or self._settings.logs_in or not self._client:
            return None
        self._client.login_began()
        return self._client

    async def complete_refusal(self, request: web.Request, response: web.StreamResponse) -> None:
        """Give a 401 or 403 the challenge that RFC 6750 asks for, and say why a fresh token may have failed."""
        challenge = response.headers.get("WWW-Authenticate", "")
        unauthorized = response.status == 401
        if unauthorized and challenge.lower() in (("", "bearer") if self._settings.token else ("",)):
            response.headers["WWW-Authenticate"] = challenge = CHALLENGE
        if self._settings.token or not _SCHEME.search(challenge):
            return
        # A client rejects metadata that names another resource than the URL that it called.
        base = public_base(self._settings, request)
        ours = f'resource_metadata="{base}{RESOURCE_METADATA}{self._path}"'
        rewritten, count = _METADATA_PARAMETER.subn(lambda _: ours, challenge)
        challenge = rewritten if count else _with_parameter(challenge, ours)
        bad_token = unauthorized and has_token(request)
        if bad_token and not _HAS_ERROR.search(challenge):
            challenge = _with_parameter(challenge, INVALID_TOKEN)
        response.headers["WWW-Authenticate"] = challenge
        if bad_token and not self.verifier and isinstance(response, web.Response):
            await self._name_audience(response, base + self._path)

    async def _name_audience(self, response: web.Response, audience: str) -> None:
        """An opaque token does not show whether it has expired or is for another audience, so this only suggests."""
        envelope = rawjson.members_or_none(Raw(response.body)) if isinstance(response.body, bytes) else {}
        error = rawjson.value(envelope.get("error"))
        data = error.get("data") if isinstance(error, dict) else None
        if not isinstance(data, dict) or "audience" in data:  # a batch, or another replica has said it
            return
        document = await self._recent_metadata()
        if not document or document.get("resource") == audience:
            return
        issuer = ", ".join(discovery.issuers(document))
        advice = (
            f"If the token is fresh, the upstream probably refuses its audience: clients ask {issuer} for tokens "
            f"for {audience}. Make the upstream accept that audience, and keep it constant with --public-url."
        )
        error["message"] += " " + advice
        data.update(issuer=issuer, audience=audience)
        response.body = rawjson.encode({**envelope, "error": error})
        if not self._warned:  # few clients show the body of a 401
            self._warned = True
            log.warning("the upstream refused a token", upstream=self._upstream.label, advice=advice)

    async def _recent_metadata(self) -> discovery.Document | None:
        now = self._upstream.clock.now
        if self._client and now > self._fetched_at + _METADATA_KEPT_SECONDS:
            self._fetched_at = now
            with suppress(Failure, TimeoutError):
                async with asyncio.timeout(_METADATA_WAIT_SECONDS):
                    self._upstream_metadata = await discovery.protected_resource(self._client)
        return self._upstream_metadata


def has_token(request: web.Request) -> bool:
    """A challenge names an error only to a request that has tried one."""
    return bool(re.match(r"(?i)(?:bearer|dpop) +\S", request.headers.get("Authorization", "")))


def public_base(settings: Settings, request: web.Request) -> str:
    return settings.public_base or request.scheme + "://" + re.sub(r"[^A-Za-z0-9.:_\[\]-]", "", request.host)


def _with_parameter(challenge: str, parameter: str) -> str:
    return _SCHEME.sub(lambda match: f"{match[1]} {parameter}" + (", " if match[2] else ""), challenge)


def _found(document: discovery.Document | None) -> web.Response:
    if not document:
        raise Failure("no_metadata", "there is no OAuth metadata for this upstream")
    return web.json_response(document)
