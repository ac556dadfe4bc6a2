"""Which of a request's headers are its client's own word to the server, such as the project that it works in."""

import re

from multidict import CIMultiDictProxy

from bridge.core.base.caller import Headers
from bridge.errors import Failure

MAX_BYTES = 1 << 18
_MAX_KEPT = 64  # lists of names, each of so many characters at most
_LONGEST_KEPT = 2048
_THROUGH_PROXY = re.compile(r"forwarded|x-forwarded-.*|x-real-ip|via")
_NOT_ITS_OWN = re.compile(
    rf"{_THROUGH_PROXY.pattern}|x-envoy-.*|connection|keep-alive|proxy-.*|te|trailer|transfer-encoding|upgrade|expect"
    r"|host|accept|accept-encoding|content-.*|cache-control|pragma|last-event-id|mcp-.*|x-session-id|http2-settings"
    # A browser's, which some servers refuse, and those that are passed on by rules of their own.
    r"|origin|user-agent|referer|cookie|sec-.*|priority|dnt|authorization|x-api-key|traceparent|tracestate|baggage"
)


class OwnHeaders:
    """`taken` are the names that the settings give another meaning."""

    def __init__(self, taken: set[str]) -> None:
        self._taken = taken
        # A client sends the same names each time.
        self._sorted: dict[tuple[str, ...], tuple[tuple[str, ...], bool]] = {}

    def through_proxy(self, headers: CIMultiDictProxy[str]) -> bool:
        return self._names_in(headers)[1]

    def of(self, headers: CIMultiDictProxy[str]) -> tuple[Headers, bool]:
        """Also says whether the request came through a proxy."""
        names, proxied = self._names_in(headers)
        if not names:
            return (), proxied
        of_this_hop = {name.strip().lower() for name in ",".join(headers.getall("Connection", ())).split(",")}
        pairs = (
            (name, content) for name in names if name.lower() not in of_this_hop for content in headers.getall(name)
        )
        # Node adds a wildcard for the language by itself.
        return tuple(pair for pair in pairs if (pair[0].lower(), pair[1]) != ("accept-language", "*")), proxied

    def _names_in(self, headers: CIMultiDictProxy[str]) -> tuple[tuple[str, ...], bool]:
        """Those that may be the client's own, and whether any is a proxy's."""
        names = tuple(headers)
        if known := self._sorted.get(names):
            return known
        spelled = {name.lower(): name for name in names}
        own = (spelled[name] for name in spelled if not (name in self._taken or _NOT_ITS_OWN.fullmatch(name)))
        found = tuple(own), any(map(_THROUGH_PROXY.fullmatch, spelled))
        if len(self._sorted) >= _MAX_KEPT:
            self._sorted.clear()
        if sum(map(len, names)) <= _LONGEST_KEPT:
            self._sorted[names] = found
        return found


def check(headers: Headers) -> None:
    """Raises Failure unless they can be passed on."""
    for name, content in headers:
        if not content.isprintable():
            raise Failure("invalid_request", f"the {name[:100]} header holds characters that cannot be passed on")
    if sum(len(name) + len(content) for name, content in headers) > MAX_BYTES:
        raise Failure("request_too_large", f"the headers that would be passed on exceed {MAX_BYTES} bytes")
