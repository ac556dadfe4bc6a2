"""Where sessions are registered, so that other processes can find them or take them over."""

import asyncio
import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Protocol

import aiohttp
import msgspec

RECORD_VERSION = 1


class Record(msgspec.Struct, kw_only=True):
    """What is stored of a session: no credential, and not its id."""

    version: int = RECORD_VERSION
    owner: str = ""  # a replica's id; empty once released
    epoch: int
    upstream: str
    transport: str
    revision: str
    client: str
    binding: str
    demands: int
    created: float
    level: str
    hello: bytes  # the params of `initialize`
    subscriptions: bytes  # JSON strings, one to a line


class Stored(Protocol):
    key: str

    @property
    def epoch(self) -> int: ...

    @property
    def ttl(self) -> float: ...

    def record(self) -> Record: ...

    def let_go(self, why: str) -> None: ...


@dataclass(eq=False)
class Peer:
    """Another replica."""

    id: str
    address: str
    secret: str = field(repr=False)
    draining: bool = False


class Store:
    """The memory store, in which this process's own sessions are all there are."""

    shared = False
    id = ""
    secret = ""
    http: aiohttp.ClientSession  # to other replicas

    def __init__(self) -> None:
        self.relays: dict[asyncio.Timeout, Peer] = {}

    @property
    def sure(self) -> bool:
        """That no session of this process has been adopted behind its back."""
        return True

    def new_handle(self) -> str:
        """A session id or a `requestState`. It names the replica that made it, for when the store cannot."""
        return f"{self.id}.{secrets.token_urlsafe(24)}".lstrip(".")

    async def maker(self, handle: str) -> Peer | None:
        """The other replica that made a handle, if it lives."""
        replica_id, dot, _ = handle[:64].partition(".")
        return await self.peer(replica_id) if dot and replica_id != self.id and replica_id.isalnum() else None

    async def start(self, owned: Callable[[], Iterable[Stored]]) -> None:
        pass

    async def make_sure(self) -> None:
        pass

    async def register(self, session: Stored) -> None:
        pass

    def changed(self, session: Stored) -> None:
        pass

    def release(self, session: Stored) -> None:
        pass

    def forget(self, session: Stored) -> None:
        pass

    def known_owner(self, key: str) -> Peer | None:
        return None

    async def look_up(self, key: str) -> Record | None:
        """None only if the session surely does not exist."""
        return None

    async def adopt(self, key: str, record: Record) -> Record | None:
        return None

    async def peer(self, replica_id: str) -> Peer | None:
        """None if it is gone: its lease has expired, and it does not answer."""
        return None

    def any_peer(self) -> Peer | None:
        return None

    async def begin_drain(self) -> None:
        pass

    async def close(self) -> None:
        pass
