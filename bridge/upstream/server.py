"""One old server: its address, the HTTP client for it, and what the bridge has learned about it."""

import asyncio
import base64
import os
import re
import time
from urllib.parse import unquote

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from bridge.errors import Failure
from bridge.limits import Budget, Roster
from bridge.logs import log
from bridge.settings import Settings
from bridge.tasks import Countdown, Tasks
from bridge.upstream import network
from bridge.upstream.credentials import AUTH_HEADERS, Credentials
from bridge.upstream.tally import Tally
from bridge.wire import scrub, urls

TRANSPORT_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)


class Upstream:
    http: aiohttp.ClientSession

    def __init__(self, name: str, settings: Settings, budget: Budget, connections: Roster) -> None:
        self.name = name
        self.settings = settings
        self.budget = budget
        self.connections = connections
        self.tasks = Tasks()
        self.tally = Tally()
        self.request_timeouts = Countdown(settings.request_timeout)
        self.keepalives = Countdown(settings.keepalive)
        self.label = name or ("(default)" if "default" in settings.upstreams else "default")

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
        self.header_pairs = tuple(self.headers.items())
        self._secrets = [*self.headers.values(), given.raw_user or "", given.raw_password or ""]

        self.proxy = network.proxy_for(self.url)
        self._trust = network.trust(settings)

        self.challenge = ""  # its latest WWW-Authenticate
        self.connected = 0
        self.reached_at: float | None = None
        self.down_since: float | None = None
        self.needs_prefix = False
        self.survives_cancel: bool | None = None

    async def start(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.http = network.http_client(self._trust, self.proxy)

    async def close(self) -> None:
        await self.tasks.close()
        await self.http.close()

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
        if isinstance(error, aiohttp.ClientConnectorCertificateError):
            why = getattr(error.certificate_error, "verify_message", "no reason given")
            what = f"has a certificate that is not trusted ({why}). Give its CA with --upstream-ca."
            return self.failure("upstream_untrusted", what)
        if isinstance(error, aiohttp.ClientSSLError):
            cause = "the TLS handshake failed. Does it speak https?"
        elif isinstance(error, aiohttp.ClientHttpProxyError | aiohttp.ClientProxyConnectionError):
            cause = "the proxy did not connect to it. Check HTTP_PROXY, HTTPS_PROXY and NO_PROXY."
        elif isinstance(error, aiohttp.ClientConnectorDNSError):
            cause = "its name does not resolve."
        elif isinstance(error, aiohttp.ClientConnectorError):
            cause = f"{os.strerror(error.os_error.errno) if error.os_error.errno else 'no connection'}. Is it running?"
        else:
            return self.failure("upstream_lost", f"broke off an HTTP exchange ({type(error).__name__}).")
        self.missed()
        failure = self.failure("upstream_unreachable", f"is unreachable: {cause}")
        failure.unsent = True
        return failure

    def internal(self, error: Exception) -> Failure:
        """Even a fault of the bridge's own must end its request."""
        log.error("internal error", upstream=self.label, exc_info=error)
        return Failure("internal_error", f"the bridge failed ({type(error).__name__}). Its log has the details.")

    def refusal(self, response: aiohttp.ClientResponse, body: bytes, credentials: Credentials) -> Failure:
        status = response.status
        what = f"answered {response.method} with {status}"
        secrets = self.secrets(response.url, credentials, response.request_info.headers.get("Cookie", ""))
        if excerpt := scrub.excerpt(body, secrets):
            what += f" ({excerpt})"
        if status in (401, 403):
            return self._denial(response, what, credentials, secrets)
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

    def _denial(
        self, response: aiohttp.ClientResponse, what: str, credentials: Credentials, secrets: list[str]
    ) -> Failure:
        status, challenge = response.status, ", ".join(response.headers.getall("WWW-Authenticate", ()))
        if challenge:  # it is about Authorization, whoever sent that
            operators = "Authorization" in self.headers or (not credentials.headers and self.has_credentials)
        else:
            operators = not credentials.headers and bool(self.headers or self.url.query_string)
        if operators:
            what += ": it refuses the bridge's own credentials. Check --upstream-header and the URL."
            return self.failure("upstream_unauthorized", what, status=status)
        failure = self.failure("unauthorized" if status == 401 else "forbidden", what + ".", status=status)
        if challenge and challenge.isprintable():
            self.challenge = challenge
            failure.challenge = scrub.challenge(challenge, secrets)
        return failure

    @property
    def has_credentials(self) -> bool:
        return any(name in self.headers for name in AUTH_HEADERS)

    def secrets(self, url: URL, credentials: Credentials, cookies: str) -> list[str]:
        """Whatever of a request an error must not echo."""
        sent = [*self._secrets, *(content for _, content in credentials.headers), *re.split(r"[;=]", cookies)]
        sent += [pair.partition("=")[2] or pair for pair in f"{url.raw_query_string}&{credentials.query}".split("&")]
        return sent + [part for part in url.raw_parts if part not in self.url.raw_parts]


async def read_up_to(response: aiohttp.ClientResponse, limit: int) -> bytes:
    """At most one chunk more than `limit`. `read()` would inflate a gzip bomb whole."""
    chunks, size = [], 0
    while size <= limit and not response.content.at_eof():
        chunks.append(await response.content.readany())
        size += len(chunks[-1])
    return b"".join(chunks)
