"""Reads a server's HTTP response within a limit, and names what can break meanwhile."""

import asyncio
import traceback
from contextlib import suppress

import aiohttp

TRANSPORT_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)
_MAX_WORDS = 16384
_WORDS_SECONDS = 0.5


def drop_frames(error: BaseException | None) -> None:
    """aiohttp's errors are cycles with their frames, which would keep a closed link until the collector next runs."""
    while error and error.__traceback__:
        traceback.clear_frames(error.__traceback__)
        error = error.with_traceback(None).__cause__


async def read_up_to(response: aiohttp.ClientResponse, limit: int) -> bytes:
    """At most one chunk more than `limit`. `read()` would inflate a gzip bomb whole."""
    chunks = []
    size = 0
    while size <= limit and not response.content.at_eof():
        chunks.append(await response.content.readany())
        size += len(chunks[-1])
    return b"".join(chunks)


async def first_words(response: aiohttp.ClientResponse) -> bytes:
    """The start of a refusal's body, which may have no end."""
    body = b""
    with suppress(TimeoutError, *TRANSPORT_ERRORS):
        async with asyncio.timeout(_WORDS_SECONDS):
            while len(body) < _MAX_WORDS and (chunk := await response.content.read(_MAX_WORDS)):
                body += chunk
    return body
