"""One GET stream to an old server, and the POST URL from its `endpoint` event."""

import asyncio
import time
from typing import Protocol

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from bridge.errors import Failure
from bridge.logs import log, payloads
from bridge.upstream import network
from bridge.upstream.credentials import Credentials, Headers
from bridge.upstream.ids import fresh_id
from bridge.upstream.reader import Reader
from bridge.upstream.server import TRANSPORT_ERRORS, Upstream, read_up_to
from bridge.wire import message as jsonrpc
from bridge.wire import scrub, urls
from bridge.wire.large import Encoded
from bridge.wire.message import Message
from bridge.wire.skim import Skimmer

_GET_HEADERS = (("Accept", "text/event-stream"), ("Cache-Control", "no-cache"))
_NO_REPAIRS = frozenset[str]()
_MAX_REDIRECTS = 5
_MAX_ERROR_BODY = 16384
_SHORTEST_REPLY = len('{"id":1,"result":0}')


class Receiver(Protocol):
    def replied(self, connection: "Connection", request_id: int, outcome: Message | Failure) -> None: ...

    def received(self, connection: "Connection", message: Message) -> None:
        """A notification or a request."""

    def lost(self, connection: "Connection", failure: Failure) -> None: ...


class Connection:
    def __init__(self, upstream: Upstream, receiver: Receiver | None, credentials: Credentials) -> None:
        self.upstream = upstream
        self.credentials = credentials  # the latest that the upstream accepted
        self.failure: Failure | None = None  # why it is closed
        self.heard = 0  # messages so far
        self.opened_at = 0.0
        self.endpoint_form = ""
        self.repairs: frozenset[str] = _NO_REPAIRS
        self._receiver = receiver
        self._base = upstream.url
        self._url: URL | None = None
        self._other_url: URL | None = None  # tried if the first POST gets 404
        self._prefixed = upstream.needs_prefix
        self._cookies: aiohttp.CookieJar | None = None
        self._reader = Reader(upstream, self)
        self._reading: asyncio.Task[None] | None = None
        self._stream: aiohttp.ClientResponse | None = None
        self._waiting: dict[int, asyncio.Future[Message | Failure | None]] = {}  # 0 is the endpoint event

    async def open(self) -> None:
        try:
            await self._open()
        except Failure as failure:
            self.close(failure)
            raise

    async def _open(self) -> None:
        upstream, timeout = self.upstream, self.upstream.settings.connect_timeout
        try:
            async with asyncio.timeout(timeout):
                self._stream = await self._get()
                self._reading = upstream.tasks.spawn(self._read(self._stream))
                await self._outcome(0)
        except TimeoutError:
            if self._stream is None:
                upstream.missed()
            reason, what = (
                ("upstream_no_endpoint", "`endpoint` event") if self._stream else ("upstream_timeout", "answer")
            )
            raise upstream.failure(
                reason,
                f"sent no {what} within {timeout:g} s (--connect-timeout): "
                f"a proxy in between may be buffering or compressing the stream. {upstream.advice}",
            ) from None
        self.opened_at = time.monotonic()
        upstream.reached()

    def close(self, failure: Failure) -> None:
        if self.failure:
            return
        self.failure = failure
        if self._reading:
            self._reading.cancel()
        if self._stream:
            self._stream.close()
        for request_id in self._waiting:
            self._settle(request_id, failure)
        if self._receiver:
            self._receiver.lost(self, failure)
        self._receiver = self._reading = self._stream = None

    async def post(self, body: Encoded, credentials: Credentials) -> None:
        """Returns when the upstream has accepted the message, which proves nothing more."""
        assert self._url is not None
        upstream = self.upstream
        if payloads.enabled:
            payloads.log("to upstream", bytes(body))
        for _ in range(_MAX_REDIRECTS):
            url = urls.with_query(self._url, credentials.query) if credentials.query else self._url
            try:
                response = await upstream.http.post(
                    url,
                    data=network.json_body(body),
                    headers=self._headers(url, credentials),
                    allow_redirects=False,  # aiohttp would turn it into a GET, or take credentials elsewhere
                )
                try:
                    accepted = response.status < 300
                    # Also a 202's body must be read, or its socket cannot be used again.
                    if accepted and response.content.is_eof() and response.content.total_bytes < _SHORTEST_REPLY:
                        reply = b""
                    else:
                        limit = upstream.settings.max_message if accepted else _MAX_ERROR_BODY
                        reply = await read_up_to(response, limit)
                finally:
                    response.release()
            except TRANSPORT_ERRORS as error:
                raise upstream.translate(error) from None
            if "Set-Cookie" in response.headers:
                self._keep_cookies(response)
            if accepted:
                self.credentials = credentials
                if self._other_url:
                    self._other_url, upstream.needs_prefix = None, self._prefixed
                if reply:
                    self._reader.read_body(reply)
                return
            if response.status in (307, 308):
                target = self._redirect(response, url)
                same_query = target.raw_query_string == url.raw_query_string
                query = (self._url if same_query else target).raw_query_string
                self._url = urls.located(target, target.raw_path, query)
            elif response.status == 404 and self._other_url and "prefix" not in self.repairs:
                self._url, self._prefixed = self._other_url, not self._prefixed
                self.repairs |= {"prefix"}
            else:
                break
        raise upstream.refusal(response, reply, credentials)

    def post_aside(self, body: bytes) -> asyncio.Task[Failure | None]:
        return self.upstream.tasks.spawn(self.try_post(body, self.credentials))

    async def try_post(self, body: Encoded, credentials: Credentials) -> Failure | None:
        """For a message that gets no response, so that no call's timer bounds its POST."""
        timeout = self.upstream.settings.connect_timeout
        try:
            async with asyncio.timeout(timeout):
                await self.post(body, credentials)
        except Failure as failure:
            return failure
        except TimeoutError:
            return self.upstream.failure("upstream_timeout", f"held a POST for {timeout:g} s (--connect-timeout).")
        return None

    async def exchange(self, method: str, params: object, credentials: Credentials) -> Message:
        """A request of the bridge's own. The caller bounds the wait."""
        request_id = fresh_id()

        async def post() -> None:
            try:
                await self.post(jsonrpc.notification(method, params, id=request_id), credentials)
            except Failure as failure:
                self._settle(request_id, failure)
            except Exception as error:
                self._settle(request_id, self.upstream.internal(error))

        posting = self.upstream.tasks.spawn(post())
        try:
            reply = await self._outcome(request_id)
            await asyncio.wait([posting], timeout=1)  # it may bring a cookie, or prove the URL
        finally:
            posting.cancel()
        assert reply is not None
        return reply

    def excerpt(self, text: bytes) -> str:
        cookies = ";".join(morsel.value for morsel in self._cookies or ())
        return scrub.excerpt(text, self.upstream.secrets(self._url or self._base, self.credentials, cookies))

    async def _outcome(self, request_id: int) -> Message | None:
        self._waiting[request_id] = self.upstream.loop.create_future()
        try:
            outcome = self.failure or await self._waiting[request_id]
        finally:
            del self._waiting[request_id]
        if isinstance(outcome, Failure):
            raise outcome
        return outcome

    def _settle(self, request_id: int, outcome: Message | Failure | None) -> None:
        waiter = self._waiting.get(request_id)
        if waiter and not waiter.done():
            waiter.set_result(outcome)

    async def _get(self) -> aiohttp.ClientResponse:
        upstream = self.upstream
        url = urls.with_query(upstream.url, self.credentials.query)
        try:
            for hops_left in reversed(range(_MAX_REDIRECTS)):
                headers = _GET_HEADERS + self._headers(url, self.credentials)
                response = await upstream.http.get(url, headers=headers, allow_redirects=False)
                if "Set-Cookie" in response.headers:
                    self._keep_cookies(response)
                if response.status == 200 and response.content_type == "text/event-stream":
                    self._base = url
                    return response
                async with response:
                    if response.status < 300:
                        what = f"answered GET with {response.content_type[:60]!r}, not an event stream"
                        raise upstream.failure("upstream_not_sse", f"{what}: is the path right? {upstream.advice}")
                    if response.status >= 400 or not hops_left:
                        raise upstream.refusal(response, await read_up_to(response, _MAX_ERROR_BODY), self.credentials)
                    url = urls.with_query(self._redirect(response, url), url.raw_query_string)
        except TRANSPORT_ERRORS as error:
            raise upstream.translate(error) from None
        raise AssertionError("the last hop raises")

    def _redirect(self, response: aiohttp.ClientResponse, url: URL) -> URL:
        target = urls.redirected(url, response.headers.get("Location", ""))
        if target is None:
            raise self.upstream.failure(
                "upstream_refused",
                f"redirected {response.method} to another origin, where the bridge does not follow. "
                "Give the bridge the final URL, with its scheme.",
                status=response.status,
            )
        self.repairs |= {"redirect"}
        return target

    def _headers(self, url: URL, credentials: Credentials) -> Headers:
        headers = self.upstream.header_pairs + credentials.headers + credentials.trace
        if not (self._cookies and (cookies := self._cookies.filter_cookies(url))):
            return headers
        given = CIMultiDict(headers)
        pairs = given.popall("Cookie", list[str]())
        pairs += [f"{name}={morsel.coded_value}" for name, morsel in cookies.items()]
        return (*given.items(), ("Cookie", "; ".join(pairs)))

    def _keep_cookies(self, response: aiohttp.ClientResponse) -> None:
        if self._cookies is None:
            self._cookies = aiohttp.CookieJar(unsafe=True, quote_cookie=False)  # unsafe: IP hosts too
        self._cookies.update_cookies_from_headers(response.headers.getall("Set-Cookie"), response.url)

    async def _read(self, stream: aiohttp.ClientResponse) -> None:
        how = "sent something that the bridge failed at."
        try:
            how = await self._reader.read(stream.content)
        finally:
            self.close(self.upstream.failure("upstream_lost", how))

    # For the reader.

    def named_endpoint(self, data: bytes) -> None:
        upstream = self.upstream
        try:
            reference, self.endpoint_form = urls.read_endpoint(data)
            named = urls.resolve(self._base, reference)
        except ValueError:
            self.close(upstream.failure("upstream_not_sse", "sent an `endpoint` event that holds no URL."))
            return
        url = urls.with_query(named, upstream.url.raw_query_string)
        if url != named:
            self.repairs |= {"query"}
        if self.endpoint_form.startswith("absolute") and not reference.startswith(f"{url.origin()}/"):
            self.repairs |= {"origin"}
        prefixed = urls.with_prefix(self._base, url)
        if upstream.settings.messages_url:
            given = URL(upstream.settings.messages_url)
            self._url = urls.with_query(given, url.raw_query_string)
        else:
            self._url, other = (prefixed, url) if self._prefixed else (url, prefixed)
            self._other_url = other if other != self._url else None
        self._settle(0, None)

    def route(self, message: Message) -> None:
        if message.method:
            self.heard += 1
            if message.method == "ping" and message.id and self._url:
                self.post_aside(jsonrpc.result(message.id, {}))
            elif self._receiver:
                self._receiver.received(self, message)
        else:
            usable = "result" in message.fields or message.error
            self._reply(message.id, message if usable else self._reader.malformed())

    def _reply(self, raw_id: bytes, outcome: Message | Failure) -> None:
        request_id = jsonrpc.our_id(raw_id)
        if not request_id:
            return  # a heartbeat, or an error with a null id
        self.heard += 1
        if request_id in self._waiting:
            self._settle(request_id, outcome)
        elif self._receiver:
            self._receiver.replied(self, request_id, outcome)

    def unusable(self, skimmed: Skimmer, failure: Failure) -> None:
        """Nobody is left waiting for a message that cannot be passed on."""
        if skimmed.id and not skimmed.is_request:
            self._reply(skimmed.id, failure)
        elif skimmed.is_request:
            self.upstream.tally.drops["unusable"] += 1
            log.warning("dropped a message", upstream=self.upstream.label, cause=str(failure))
            if skimmed.id and self._url:
                self.post_aside(jsonrpc.error(skimmed.id, failure))
