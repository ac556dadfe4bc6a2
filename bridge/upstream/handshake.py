"""Opens a connection and initializes it."""

import asyncio
from collections.abc import Callable

from msgspec import Raw

from bridge.errors import Failure
from bridge.logs import log
from bridge.upstream.connection import Connection
from bridge.wire import message as jsonrpc
from bridge.wire import rawjson, revisions
from bridge.wire.message import Message

# For a conversation that belongs to no one client.
OWN_HELLO = rawjson.encode(
    {
        "protocolVersion": revisions.NEWEST_HANDSHAKE,
        "capabilities": {},
        "clientInfo": {"name": "mcp-sse-bridge", "version": "1"},
    }
)
_INITIALIZED = jsonrpc.notification("notifications/initialized")


class Greeting:
    """An upstream's result for `initialize`."""

    __slots__ = ("raw", "revision", "server_info")

    def __init__(self, result: Raw) -> None:
        self.raw = result.copy()
        members = self.members
        self.revision = rawjson.text(members.get("protocolVersion")) or revisions.OLDEST
        self.server_info = members.get("serverInfo")

    @property
    def members(self) -> rawjson.Members:
        return rawjson.members_or_none(self.raw)

    def declares(self, capability: str, feature: str | None = None) -> bool:
        declared = rawjson.members_or_none(self.members.get("capabilities")).get(capability)
        if feature is None:
            return rawjson.is_object(declared)
        return rawjson.value(rawjson.members_or_none(declared).get(feature)) is True


async def shake_hands(connect: Callable[[], Connection], hello: bytes) -> tuple[Connection, Greeting]:
    """Each attempt takes a new connection, since a refusal may have ended the last one."""
    attempts, second_chance = [hello, _plainest(hello)], True
    while True:
        params, connection = attempts.pop(0), connect()
        await connection.open()
        try:
            return connection, await _initialize(connection, params)
        except Failure as failure:
            connection.close(failure)
            if (
                not attempts
                or failure.about_credentials
                or failure.reason in ("upstream_timeout", "upstream_unreachable")
            ):
                raise
            if failure.reason == "upstream_lost" and second_chance:
                # It may have been the network, and the plainer handshake would cost the client features.
                attempts, second_chance = [hello, *attempts], False
            else:
                log.warning(
                    "handshake refused, trying a plainer one",
                    upstream=connection.upstream.label,
                    revision=revisions.OLDEST,
                    cause=str(failure),
                )


async def _initialize(connection: Connection, params: bytes) -> Greeting:
    upstream, timeout = connection.upstream, connection.upstream.settings.connect_timeout
    try:
        async with asyncio.timeout(timeout):
            reply = await connection.exchange("initialize", Raw(params), connection.credentials)
    except TimeoutError:
        what = f"did not answer `initialize` within {timeout:g} s (--connect-timeout). {upstream.advice}"
        raise upstream.failure("upstream_timeout", what) from None
    if reply.error or not rawjson.is_object(reply.fields.get("result")):
        raise _refusal(connection, reply)
    failure = await connection.try_post(_INITIALIZED, connection.credentials)
    # A server that refuses the notification may well work without it.
    if failure and (failure.reason != "upstream_refused" or failure.unsent):
        raise failure
    return Greeting(reply.fields["result"])


def _refusal(connection: Connection, reply: Message) -> Failure:
    said = connection.excerpt(bytes(reply.error or b"no result"))
    return connection.upstream.failure("upstream_refused", f"refused `initialize`: {said}")


def _plainest(hello: bytes) -> bytes:
    """Some servers refuse a newer revision, or capability members that they do not know."""
    params = rawjson.members_or_none(Raw(hello))
    capabilities: dict[str, object] = {name: {} for name in rawjson.members_or_none(params.get("capabilities"))}
    return rawjson.encode({**params, "protocolVersion": revisions.OLDEST, "capabilities": capabilities})
