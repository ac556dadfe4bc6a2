"""The one writer: turns a stream into a JSON body or an event stream, whichever front it belongs to."""

import asyncio
from collections.abc import Awaitable, Iterable, Iterator
from contextlib import suppress

from aiohttp import web
from aiohttp_sse import EventSourceResponse

from bridge.errors import Failure
from bridge.front import cors
from bridge.sessions.streams import Buffer, Stream
from bridge.wire import message as jsonrpc
from bridge.wire import sse
from bridge.wire.large import SLICE, Encoded, Large

WRITE_TIMEOUT = 60.0  # for a client that takes nothing at all
_NEVER_BLOCKS = 1 << 14  # below the transport's high-water mark
_JSON = {"Content-Type": "application/json"}
_BOTH = "application/json, text/event-stream"


class _EventResponse(EventSourceResponse):
    _send_headers_immediately = False  # they go out with the first write, which follows at once


def _form(request: web.Request, reply: str) -> str:
    """Serves an Accept header that is missing, a wildcard, or names one type."""
    accept = request.headers.get("Accept", "")
    takes_json, takes_events = "application/json" in accept, "text/event-stream" in accept
    if takes_json != takes_events and "*/*" not in accept and reply != "json":
        return "json" if takes_json else "sse"
    return reply


def stream_for(request: web.Request, buffer: Buffer, requests: list[jsonrpc.Message]) -> Stream:
    """The stream for a POST's responses."""
    stream = Stream(buffer, [requests[0].id] if len(requests) == 1 else [message.id for message in requests])
    reply = buffer.upstream.settings.reply
    if reply != "auto" or request.headers.get("Accept") != _BOTH:
        form = _form(request, reply)
        stream.streamable, stream.eager = form != "json", form == "sse"
    stream.reader = request
    return stream


def immediate(
    request: web.Request, body: bytes, batch: bool, reply: str, headers: dict[str, str] | None = None
) -> web.Response:
    """A response that the bridge has at hand."""
    body = b"[%b]" % body if batch else body
    if _form(request, reply) == "sse":
        return web.Response(body=_framed(body), headers=headers, content_type="text/event-stream")
    return web.Response(body=body, headers=headers, content_type="application/json")


def failed(failure: Failure, request_id: bytes | None = None, status: int | None = None) -> web.Response:
    body = jsonrpc.error(request_id or failure.request_id, failure)
    status = status or failure.status
    return web.Response(body=body, status=status, headers=_headers(failure, status))


def lenient(failure: Failure) -> int:
    """The status inside a session, where an HTTP error crashes the Python 1.x client."""
    return failure.status if failure.status in (401, 403) else 200


async def reply(
    request: web.Request,
    stream: Stream,
    *,
    batch: bool = False,
    ids: bool = False,
    prime: bool = False,
    strict: bool = False,
) -> web.StreamResponse:
    """Answer a POST. With `strict`, a failure has its own HTTP status."""
    keepalives, status, failure = stream.buffer.upstream.keepalives, 200, None
    try:
        if stream.streamable:
            keepalives.start(stream)
        while stream.owed and not (stream.live or stream.ending):
            await stream.changed()
        body, stream.sole = stream.sole, None
        if body is None:
            if (
                not stream.live
                and all(event.failure for event in stream.queue)
                and (failure := stream.queue[0].failure)
            ):
                status = failure.status if strict else lenient(failure)
            if stream.live or (stream.eager and status == 200):
                return await events(request, stream, ids=ids, prime=prime)
            body = b",".join([bytes(stream.take().data) for _ in range(len(stream.queue))])
        if batch:
            body = b"[%b]" % bytes(body)
        if len(body) > SLICE and status == 200:
            return await _large_json(request, stream, body)
        return web.Response(body=bytes(body), status=status, headers=_headers(failure, status) if failure else _JSON)
    finally:
        _release(request, stream)


async def events(
    request: web.Request, stream: Stream, *, ids: bool = False, prime: bool = False, opening: bytes = b""
) -> web.StreamResponse:
    """Write a stream as events until it finishes, is cut, or goes on in another response."""
    keepalives = stream.buffer.upstream.keepalives
    # With a timeout it has the kernel notice a client that vanished, which a call's stream can do without.
    response = _EventResponse(allow_all_methods=True, send_timeout=None if ids and stream.unanswered else WRITE_TIMEOUT)
    stream.reader, stream.live = request, True
    try:
        await begin(request, response)
        response.stop_streaming()  # its own pings could land inside an event that is written in pieces
        if prime:
            stream.resumable = True
            opening = sse.priming(stream.buffer.event_id(stream, None))
        parts: list[Encoded] = [opening] if opening or stream.queue else [sse.KEEPALIVE]
        while stream.reader is request:
            parts += _frames(stream, ids)
            if stream.finished:
                await _write(request, response, stream, parts, last=True)
                break
            if parts:
                await _write(request, response, stream, parts)
                parts = []
                continue
            keepalives.stop(stream)
            keepalives.start(stream)
            await stream.changed()
            parts = [] if stream.queue or stream.finished else [sse.KEEPALIVE]
    except ConnectionError:
        pass
    finally:
        _release(request, stream)
    return response


def _release(request: web.Request, stream: Stream) -> None:
    if stream.reader is request:
        stream.buffer.upstream.keepalives.stop(stream)
        stream.buffer.detach(stream)


def _frames(stream: Stream, ids: bool) -> list[Encoded]:
    parts: list[Encoded] = []
    size = 0
    while stream.queue and size < SLICE:
        stream.resumable = ids
        event = stream.take()
        head, data = sse.head(stream.buffer.event_id(stream, event) if ids else b""), event.data
        if event.size > SLICE:
            parts += head, data if isinstance(data, Large) else Large(data), b"\n\n"
        else:
            parts.append(head + sse.one_line(bytes(data)) + b"\n\n")
        size += event.size
    return parts


async def _large_json(request: web.Request, stream: Stream, body: Encoded) -> web.StreamResponse:
    response = web.StreamResponse(headers={**_JSON, "Content-Length": str(len(body))})
    with suppress(ConnectionError):
        await begin(request, response)
        await _write_slices(request, response, stream, len(body), body if isinstance(body, Large) else Large(body))
    return response


async def _write(
    request: web.Request, response: web.StreamResponse, stream: Stream, parts: list[Encoded], *, last: bool = False
) -> None:
    size = sum(map(len, parts))
    if size <= _NEVER_BLOCKS and request.transport and not request.transport.get_write_buffer_size():
        await (response.write_eof if last else response.write)(b"".join(map(bytes, parts)))
    else:
        await _write_slices(request, response, stream, size, _slices(parts))


def _slices(parts: list[Encoded]) -> Iterator[bytes]:
    small: list[bytes] = []
    for part in parts:
        if isinstance(part, Large):
            yield b"".join(small)
            yield from map(sse.one_line, part)
            small = []
        else:
            small.append(part)
    yield b"".join(small)


async def _write_slices(
    request: web.Request, response: web.StreamResponse, stream: Stream, size: int, slices: Iterable[bytes]
) -> None:
    """The client may be slow, so the bytes count as held meanwhile."""
    budget = stream.buffer.upstream.budget
    budget.charge(size)
    try:
        for piece in filter(None, slices):
            await in_time(request, response.write(piece))
    finally:
        budget.release(size)


def begin(request: web.Request, response: web.StreamResponse) -> Awaitable[object]:
    """Start a streamed response. Its headers are gone by the time that the handler returns it."""
    cors.add_headers(request, response)
    return response.prepare(request)


async def in_time(request: web.Request, writing: Awaitable[None]) -> None:
    timer = asyncio.get_running_loop().call_later(WRITE_TIMEOUT, abort, request)
    try:
        await writing
    finally:
        timer.cancel()


async def break_off(response: web.StreamResponse, messages: list[bytes]) -> None:
    """End an event stream that may have stopped inside an event. Under another name, clients skip that one."""
    with suppress(ConnectionError):
        if messages:
            await response.write(b"\nevent: cut\n\n" + b"".join(map(_framed, messages)))


def _framed(message: bytes) -> bytes:
    return sse.head(b"") + sse.one_line(message) + b"\n\n"


def abort(request: web.Request) -> None:
    if request.transport:
        request.transport.abort()


def _headers(failure: Failure, status: int) -> dict[str, str]:
    if status == 503:
        return {**_JSON, "Retry-After": "1"}
    if status == 405:
        return {**_JSON, "Allow": str(failure.data.get("allow", "POST"))}
    return {**_JSON, "WWW-Authenticate": failure.challenge} if failure.challenge else _JSON
