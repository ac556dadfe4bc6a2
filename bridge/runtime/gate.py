"""Decides whether this process serves a request, before any front does its work."""

from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import msgspec
from aiohttp import web

from bridge.cluster import relay
from bridge.cluster.owners import Search, check_owner, unknown_session
from bridge.core.base.caller import Caller
from bridge.core.clients.client import Client
from bridge.core.status.clients import OLD_TRANSPORT, STREAMABLE
from bridge.errors import Failure, shutting_down, upstream_retired
from bridge.http_exchange import HttpExchange
from bridge.runtime.bridge import Bridge
from bridge.wire.stateless import Profile

Serve = Callable[[HttpExchange], Awaitable[web.StreamResponse]]


class Claim(msgspec.Struct):
    """What a front has made of a request. One that names neither a client nor a parked call is new work."""

    serve: Serve
    # Says what the client gets for a failure that is no fault of its own, where an HTTP error will not do.
    passing_failure: Callable[[HttpExchange, Failure], web.Response] | None = None
    client_id: str = ""
    transport: str = STREAMABLE
    parked: str = ""  # a `requestState`
    use_key: str = ""  # these two are for a client that has chosen its ID
    opens: Profile | None = None  # it is to be opened if nobody has it


class Gate:
    """Whose is this request, may its caller have that, and does this process still take work?"""

    def __init__(self, bridge: Bridge) -> None:
        self._process = bridge.process
        self._store = bridge.store
        self._retired = bridge.retired

    def vouched(self, request: web.Request, caller: Caller) -> Caller:
        """A request from another replica counts as coming from that replica's client."""
        return relay.unseal(self._store, request, caller) if relay.HEADER in request.headers else caller

    async def admit(self, exchange: HttpExchange, claim: Claim) -> web.StreamResponse | None:
        """None if the request is to be served here; else the response of the replica that served it."""
        for mount in self._retired:
            if mount.prefix == exchange.mount.prefix and mount.holds(claim.client_id, claim.parked):
                exchange.move_to(mount)
        if exchange.mount.retired and not exchange.mount.holds(claim.client_id, claim.parked):
            raise unknown_session() if claim.client_id and not claim.opens else upstream_retired()
        client = exchange.mount.clients.by_id.get(claim.client_id)
        maybe_elsewhere = claim.parked or (claim.client_id and not (client and self._store.holds_lease))
        if maybe_elsewhere or self._process.draining:
            found = await self._search(exchange, claim)
            if isinstance(found, web.StreamResponse):
                return found
            client = found
        if client is None:
            exchange.client_id = claim.client_id
            return None
        if claim.use_key and not client.server_state.past_is_known and _calls_a_tool(exchange):
            keeps_state = not exchange.mount.settings.keeps_no_state
            may_have_called = keeps_state and await self._store.may_have_called(claim.use_key)
            client.server_state.learn_past(may_have_called=may_have_called)
            return await self.admit(exchange, claim)  # the client may have ended or moved meanwhile
        caller = exchange.caller
        check_owner(caller, claim.client_id, client.access.binding, client.transport == claim.transport)
        if client.transport == OLD_TRANSPORT:  # where the query that counts is that of the stream's URL
            caller = caller.with_query(client.caller.credentials.query)
            exchange.identify(caller)
        exchange.join(client)
        if not client.access.trusts(client.conversation, caller.credentials, exchange.messages):
            await exchange.driver.wait(partial(client.check_credentials, caller, exchange.messages))
        leaving = exchange.mount.retired or (self._process.draining and not (self._store.shared and client.movable))
        # An answer gets in, with whatever shares its batch, because a call may need it to end.
        if leaving and exchange.requests and len(exchange.requests) == len(exchange.messages) and not claim.parked:
            raise upstream_retired() if exchange.mount.retired else shutting_down()
        return None

    async def _search(self, exchange: HttpExchange, claim: Claim) -> Client[Any] | web.StreamResponse | None:
        relayed = relay.HEADER in exchange.request.headers
        search = Search(self._store, exchange, None if relayed else partial(relay.forward, self._store, exchange))
        has_end = any(message.method != "subscriptions/listen" for message in exchange.messages)
        with self._store.passing_on() if has_end else nullcontext():
            if claim.parked:
                response = await search.at_maker(claim.parked)
                return exchange.mount.clients.by_id.get(claim.client_id) if response is None else response
            if claim.client_id:
                return await search.find(claim.client_id, claim.use_key, claim.opens)
            if claim.transport == OLD_TRANSPORT:  # its session would end with this process, which relays the stream
                raise shutting_down()
            return await search.find_substitute()


def _calls_a_tool(exchange: HttpExchange) -> bool:
    return any(request.method == "tools/call" for request in exchange.requests)
