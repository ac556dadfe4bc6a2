"""Reads a client's messages."""

from aiohttp import web
from aiohttp.http import HttpProcessingError

from bridge.errors import Failure
from bridge.exchange import Exchange

# A body that has come whole and is smaller than its socket's own buffers is not worth counting.
_UNCOUNTED_BYTES = 2048


def take_small_body(exchange: Exchange) -> bool:
    """Most bodies have come with their headers."""
    content = exchange.request.content
    small = content.total_bytes <= min(_UNCOUNTED_BYTES, exchange.mount.settings.max_message)
    if not (small and content.is_eof()) or content.exception():
        return False
    exchange.body = content.read_nowait()
    return True


async def read_body(exchange: Exchange) -> None:
    """It counts against --max-buffered, and whoever ends the exchange releases `exchange.held`."""
    request, limit, driver = exchange.request, exchange.mount.settings.max_message, exchange.driver
    content, budget = request.content, driver.core.budget
    if not content.is_eof() and (request.content_length or 0) > limit:
        raise _too_large(limit)
    exchange.body = body = bytearray()
    try:
        while chunk := await content.readany():
            body += chunk
            exchange.held += len(chunk)
            with driver:
                fits = budget.charge(len(chunk), polite=True)
            if not fits:
                raise Failure("buffer_full", f"the bridge holds {budget.limit} bytes already (--max-buffered).")
            if len(body) > limit:
                raise _too_large(limit)
    except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
        raise Failure("parse_error", "the body is cut short, or its Content-Encoding is corrupt") from None


def _too_large(limit: int) -> Failure:
    return Failure("request_too_large", f"the request is larger than --max-message ({limit} bytes)")
