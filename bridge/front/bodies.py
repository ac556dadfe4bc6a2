"""Reads a client's messages."""

from aiohttp import web
from aiohttp.http import HttpProcessingError

from bridge.errors import Failure
from bridge.limits import Budget


async def read_body(request: web.Request, limit: int, budget: Budget) -> bytes | bytearray:
    """The body, charged to the budget: the caller releases it."""
    if (request.content_length or 0) > limit:
        raise _too_large(limit)
    content = request.content
    body: bytes | bytearray = b""
    try:
        while not content.at_eof():
            chunk = await content.readany()
            if not body:
                body = chunk if content.at_eof() else bytearray(chunk)
            else:
                body += chunk
            if not budget.charge(len(chunk), polite=True):
                raise Failure("buffer_full", f"the bridge holds {budget.limit} bytes already (--max-buffered).")
            if len(body) > limit:
                raise _too_large(limit)
    except BaseException as error:
        budget.release(len(body))
        if isinstance(error, web.RequestPayloadError | HttpProcessingError | ConnectionError):
            raise Failure("parse_error", "the body is cut short, or its Content-Encoding is corrupt") from None
        raise
    return body


def _too_large(limit: int) -> Failure:
    return Failure("request_too_large", f"the request is larger than --max-message ({limit} bytes)")
