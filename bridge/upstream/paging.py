"""All pages of a list, for the operator."""

from collections.abc import Awaitable, Callable

from bridge.upstream.server import Upstream
from bridge.wire import rawjson
from bridge.wire.message import Message

MAX_PAGES = 1000


async def list_all(upstream: Upstream, request: Callable[[str, object], Awaitable[Message]], kind: str) -> bytes:
    """A JSON array of every tool, prompt or resource."""
    pages, size, params = list[bytes](), 0, rawjson.Members()
    while len(pages) < MAX_PAGES and size <= upstream.settings.max_message:
        page = rawjson.members_or_none((await request(f"{kind}/list", params)).fields.get("result"))
        listed = bytes(page.get(kind, b""))
        if not listed.startswith(b"["):
            raise upstream.failure("upstream_refused", f"answered {kind}/list with no list.")
        pages.append(listed[1:-1].strip())
        size += len(listed)
        if not rawjson.value(page.get("nextCursor")):
            return b"[%b]" % b",".join(filter(None, pages))
        params = {"cursor": page["nextCursor"]}
    raise upstream.failure("reply_too_large", f"lists more than {MAX_PAGES} pages of {kind}, or --max-message.")
