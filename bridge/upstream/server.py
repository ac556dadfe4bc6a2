"""One old server: its address, the HTTP client for it, and what the bridge has learned about it."""

import asyncio
import base64
import os
import re
import socket
import time
from typing import Any
from urllib.parse import unquote, unquote_plus

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from bridge.errors import Failure
from bridge.limits import Budget, Roster
from bridge.logs import log
from bridge.settings import Settings
from bridge.tasks import Tasks
from bridge.upstream.credentials import Credentials
from bridge.upstream.tally import Tally
from bridge.wire import urls

MAX_HEADER = 65536  # aiohttp's 8,190 bytes are too few for some tokens
_EXCERPT = 200
_MAX_SCRUBBED = 1 << 17
_SHORTEST_SECRET = 4
_TCP_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}


class Upstream:
    http: aiohttp.ClientSession

    def __init__(self, name: str, settings: Settings, budget: Budget, connections: Roster) -> None:
        self.name = name
        self.settings = settings
        self.budget = budget
        self.connections = connections
        self.tasks = Tasks()
        self.tally = Tally()
        self.label = name or "default"

        given = URL(settings.url or "", encoded=True)
        self.url = urls.resolve(URL(settings.url or "").origin(), str(given.with_user(None)))
        self.shown = str(self.url.with_query(None))
        self.headers = CIMultiDict[str]()  # the operator's
        for line in settings.upstream_header:
            header, _, content = line.partition(":")
            self.headers.add(header.strip(), content.strip())
        if given.raw_user or given.raw_password:
            login = unquote(given.raw_user or "") + ":" + unquote(given.raw_password or "")
            self.headers.setdefault("Authorization", "Basic " + base64.b64encode(login.encode()).decode())
        self._secrets = [*self.headers.values(), given.raw_user or "", given.raw_password or ""]

        self.connected = 0
        self.reached_at: float | None = None
        self.down_since: float | None = None
        self.needs_prefix = False
        self.survives_cancel: bool | None = None

    async def start(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0,  # with the default of 100 streams open, the next POST would hang
                keepalive_timeout=2,  # a POST fails if it meets the server's own idle close, at 5 s in uvicorn
                socket_factory=_keepalive_socket,
            ),
            timeout=aiohttp.ClientTimeout(total=None),  # the default ends every stream after five minutes
            cookie_jar=aiohttp.DummyCookieJar(),  # cookies belong to one connection
            max_field_size=MAX_HEADER,
        )

    async def close(self) -> None:
        await self.tasks.close()
        await self.http.close()

    def request_headers(self, credentials: Credentials, own: dict[str, str]) -> CIMultiDict[str]:
        headers = CIMultiDict(own)
        if credentials.headers or credentials.trace:
            headers.update(credentials.headers + credentials.trace)
        if self.headers:
            headers.update(self.headers)
        return headers

    def reached(self) -> None:
        if self.down_since is not None:
            log.info("upstream is back", upstream=self.label)
        self.reached_at, self.down_since = time.monotonic(), None

    def missed(self) -> None:
        self.down_since = self.down_since or time.monotonic()

    @property
    def restarting(self) -> bool:
        """It went away so lately that a request should wait for it."""
        if self.reached_at is None or self.down_since is None:
            return False
        return time.monotonic() - self.down_since < self.settings.connect_timeout

    def failure(self, reason: str, what: str, **data: object) -> Failure:
        return Failure(reason, f"upstream {self.shown} {what}", **data)

    @property
    def advice(self) -> str:
        return f"Try `mcp-sse-bridge check {self.shown}`."

    def translate(self, error: Exception) -> Failure:
        """aiohttp's own text is never used: it prints headers and queries."""
        if isinstance(error, aiohttp.ClientConnectorError):
            number = error.os_error.errno or 0
            cause = "its name does not resolve" if isinstance(error, aiohttp.ClientConnectorDNSError) else None
            cause = cause or (os.strerror(number) if number > 0 else "no connection")
            failure = self.failure("upstream_unreachable", f"is unreachable: {cause}. Is it running?")
            failure.unsent = True
            self.missed()
            return failure
        return self.failure("upstream_lost", f"broke off an HTTP exchange ({type(error).__name__}).")

    def refusal(self, response: aiohttp.ClientResponse, body: bytes, credentials: Credentials) -> Failure:
        status = response.status
        what = f"answered {response.method} with {status}"
        if excerpt := self.excerpt(body, response.url, credentials, response.request_info.headers.get("Cookie", "")):
            what += f" ({excerpt})"
        if status in (401, 403):
            failure = self.failure("unauthorized" if status == 401 else "forbidden", what + ".", status=status)
            failure.challenge = response.headers.get("WWW-Authenticate")
            return failure
        if response.method == "POST":
            failure = self.failure("upstream_refused", what + ".", status=status)
            failure.unsent = status in (404, 410)
            return failure
        if status >= 500 or status == 429:
            self.missed()
            return self.failure("upstream_unreachable", f"{what}. {self.advice}", status=status)
        guess = "it may already speak Streamable HTTP" if status in (400, 405, 406) else "is the path right?"
        guess += "" if guess.endswith("?") else "."
        return self.failure("upstream_not_sse", f"{what}: {guess} {self.advice}", status=status)

    def excerpt(self, body: bytes, url: URL, credentials: Credentials, cookies: str = "") -> str:
        """The start of an error's text, less whatever it echoes of the request."""
        sent = [*self._secrets, *(content for _, content in credentials.headers)]
        sent += [pair.partition("=")[2] or pair for pair in f"{url.raw_query_string}&{credentials.query}".split("&")]
        sent += [part for part in url.raw_parts if part not in self.url.raw_parts]
        sent += re.split(r"[;=]", cookies)
        words = {word for secret in sent for form in (secret, unquote_plus(secret)) for word in form.split()}
        text = body[:_MAX_SCRUBBED].decode(errors="replace")
        for word in sorted(words, key=len, reverse=True):
            if len(word) >= _SHORTEST_SECRET:
                text = text.replace(word, "***")
        # A server may also spell a secret its own way, as a UUID with dashes for one.
        text = re.sub(r"(?=[\w%+=-]*\d)[\w%+=-]{16,}", "***", text[: 4 * _EXCERPT])
        return " ".join("".join(c if c.isprintable() else " " for c in text).split())[:_EXCERPT]


async def read_up_to(response: aiohttp.ClientResponse, limit: int) -> bytes:
    """At most one chunk more than `limit`. `read()` would inflate a gzip bomb whole."""
    chunks, size = [], 0
    while size <= limit and not response.content.at_eof():
        chunks.append(await response.content.readany())
        size += len(chunks[-1])
    return b"".join(chunks)


def _keepalive_socket(address: tuple[Any, ...]) -> socket.socket:
    """A quiet stream is normal, so only TCP can notice a peer that has vanished."""
    sock = socket.socket(*address[:3])
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, setting in _TCP_KEEPALIVE.items():
        if hasattr(socket, option):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), setting)
    return sock
