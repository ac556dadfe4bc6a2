"""Both eras on the one /mcp, and on /mcp/client/ID, where a client of 2026-07-28 says who it is."""

import re

from bridge.errors import Failure
from bridge.front import sessions, stateless
from bridge.http_exchange import HttpExchange
from bridge.runtime.gate import Claim
from bridge.upstream.visitor import MARK_HEADER
from bridge.wire.stateless import selects, version_in

# Its route takes any ID, so that a wrong one gets an error that says why.
CLIENT_PATH = "/client/{id:.*}"
_ID = re.compile(r"[A-Za-z0-9._~-]{1,128}")


async def claim(exchange: HttpExchange, chosen_id: str = "") -> Claim:
    headers = exchange.request.headers
    if headers.get(MARK_HEADER) == exchange.mount.upstream.mark:
        raise Failure("upstream_is_bridge", "the upstream's URL leads back to this bridge.")
    version = version_in(headers)
    if selects(version, exchange.messages):
        return stateless.claim(exchange, version, chosen_id)
    if exchange.mount.settings.sessions == "never":
        return stateless.claim_without_session(exchange)
    return sessions.claim(exchange)


async def claim_with_id(exchange: HttpExchange) -> Claim:
    request = exchange.request
    chosen_id = request.match_info["id"].removesuffix("/")
    if not _ID.fullmatch(chosen_id) or chosen_id == "ID":  # all who copied the manual's placeholder would be one client
        text = "the URL must end in an ID of the client's own, such as a new UUID: up to 128 of A-Z, a-z, 0-9 and ._~-"
        raise Failure("invalid_request", text)
    if request.method == "DELETE" and not sessions.named_by(request):
        return stateless.claim_by_id(exchange, chosen_id, sessions.delete)
    return await claim(exchange, chosen_id)
