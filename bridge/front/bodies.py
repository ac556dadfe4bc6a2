"""Reads a client's messages."""

from aiohttp import web
from aiohttp.http import HttpProcessingError

from bridge.driver import Driver
from bridge.errors import Failure


async def read_body(request: web.Request, limit: int, driver: Driver) -> bytes | bytearray:
    """The body, charged to the budget: the caller releases it."""
    content, budget = request.content, driver.core.budget
    if not content.is_eof() and (request.content_length or 0) > limit:
        raise _too_large(limit)
    body: bytes | bytearray = b""
    whole = False
    try:
        while not whole:
            chunk = content.read_nowait() if content.is_eof() else await content.readany()
            whole = content.at_eof()
            if not body:
                body = chunk if whole else bytearray(chunk)
            else:
                body += chunk
            with driver:
                fits = budget.charge(len(chunk), polite=True)
            if not fits:
                raise Failure("buffer_full", f"the bridge holds {budget.limit} bytes already (--max-buffered).")
            if len(body) > limit:
                raise _too_large(limit)
    except BaseException as error:
        with driver:
            budget.release(len(body))
        if isinstance(error, web.RequestPayloadError | HttpProcessingError | ConnectionError):
            raise Failure("parse_error", "the body is cut short, or its Content-Encoding is corrupt") from None
        raise
    return body


def _too_large(limit: int) -> Failure:
    return Failure("request_too_large", f"the request is larger than --max-message ({limit} bytes)")
