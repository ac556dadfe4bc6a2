"""The store on Redis or Valkey, which decides who owns a session. Each replica holds a lease there."""

import asyncio
import random
import secrets
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import msgspec

from bridge.cluster import reach, redis_url
from bridge.cluster.redis_client import finder_for
from bridge.cluster.redis_link import Link, Unusable
from bridge.cluster.redis_problems import REFUSED, REFUSED_BY_SENTINELS
from bridge.cluster.redis_records import Backlog, decode, saving
from bridge.cluster.store import DOUBT_SECONDS, Done, Owned, Peer, Store, may_be_recreated, unavailable
from bridge.core.clients.client import Action
from bridge.core.clients.record import Record
from bridge.errors import Failure, UsageError
from bridge.logs import log
from bridge.settings import Settings
from bridge.tasks import Tasks
from bridge.upstream import network

LEASE = 4.0
BEAT = 1.0
_LAST_WRITES_SECONDS = 5.0  # at exit. A session that is not released by then is adopted all the same
_MAX_KNOWN_OWNERS = 100_000
_REFUSALS = (REFUSED, REFUSED_BY_SENTINELS)


class RedisStore(Store):
    """One replica's view of the others. While Redis is away it keeps the last one, and its writes wait."""

    shared = keeps_records = True

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.id = secrets.token_hex(8)
        self.secret = secrets.token_hex(32)
        self._me = Peer(self.id, reach.own_address(settings), self.secret)
        self._trust = network.trust(settings)
        self._link = Link(finder_for(redis_url.parse(settings.store or "")))
        self._may_be_recreated = may_be_recreated(settings)
        self._tasks = Tasks()
        self._live: dict[str, Peer] = {}
        self._live_before: dict[str, Peer] = {}  # as of the store's last failure, in which it may have lost them
        self._owners: dict[str, str] = {}  # by session key; a wrong one costs a second try
        self._backlog = Backlog(self.id)
        self._writer: asyncio.Task[None] | None = None
        self._beating = asyncio.Lock()
        self._generation = b""  # empty from a failure until the next beat that succeeds
        self._behind = False  # the store lacks sessions of this replica
        self._closed = False
        self._watched: set[str] = set()  # replicas that are being asked whether they can be reached
        self._leased_until = self._settled_at = 0.0

    @property
    def holds_lease(self) -> bool:
        return time.monotonic() < self._leased_until

    async def start(self, owned: Callable[[], Iterable[Owned]], let_go: Callable[[Owned], None]) -> None:
        self._owned = owned
        self._let_go = let_go
        self.http = network.http_client(self._trust, None)
        await self.renew_lease()
        self._tasks.spawn(self._keep_lease())
        self._tasks.spawn(self._look_around())

    async def can_change_to(self, url: str | None) -> bool:
        if url in (None, "memory") or (parsed := redis_url.parse(url or "")) != self._link.finder.url:
            return False
        trial = Link(finder_for(parsed, self._link.finder))
        try:
            await trial.reconnect_and_run(["peer", self.id, self.id])
        except Unusable as error:
            if str(error) in _REFUSALS and not self.problem:  # else a typing error would make every replica unready
                raise UsageError(f"--store has new credentials, but {error}") from None
        finally:
            await trial.close()
        return True

    def change_to(self, url: str) -> None:
        self._link.use(finder_for(redis_url.parse(url), self._link.finder))

    async def renew_lease(self) -> None:
        async with self._beating:
            while not self.holds_lease:
                await self._beat()

    async def begin_drain(self) -> None:
        self._me.draining = True
        async with self._beating:
            await self._beat()

    async def close(self) -> None:
        self._closed = True
        if self._writer:
            await asyncio.wait([self._writer], timeout=_LAST_WRITES_SECONDS)
        await self._tasks.close()
        with suppress(Failure):
            await self._run("leave")
        await self._link.close()
        await self.http.close()

    async def _look_around(self) -> None:
        """Apart from the beats, which a Sentinel that hangs must not hold up."""
        while not self._closed:
            await asyncio.sleep(BEAT)
            await self._link.look_around()

    # Leases.

    async def _keep_lease(self) -> None:
        while not self._closed:  # on Python 3.11 the Redis client can swallow a cancellation
            await asyncio.sleep(BEAT)
            async with self._beating:
                await self._beat()
            for peer in {peer.id: peer for peer in self.relays.values()}.values():
                if self.problem or peer.id not in self._live:
                    self._tasks.spawn(self._end_relays_if_gone(peer))
                elif peer.id not in self._watched:
                    self._watched.add(peer.id)
                    self._tasks.spawn(self._end_relays_if_silent(peer))

    async def _beat(self) -> None:
        started = time.monotonic()  # not its end: the process may be paused in between
        if self.problem and self.holds_lease:  # requests need not wait for a store that is known to hang
            self._leased_until = started + LEASE
        with suppress(Failure, msgspec.DecodeError):  # while the store is down, owned sessions carry on
            info = msgspec.json.encode(self._me)
            generation, live, lost = await self._run("beat", info, int(LEASE * 1000), int(self._behind))
            peers = [msgspec.json.decode(each, type=Peer) for each in live if each]
            if self._generation and generation != self._generation:  # it was replaced between two beats
                self._unsettle()
            self._live = {peer.id: peer for peer in peers if peer.id != self.id}
            if lost:
                epochs = {key.decode(): int(epoch) for key, epoch in map(bytes.split, lost)}
                for session in list(self._owned()):
                    if session.epoch < epochs.get(session.key, 0):
                        self._let_go(session)
                await self._run("heard", *lost)
            if generation != self._generation:
                self._generation = generation
                self._behind = True
                self._backlog.add_all(self._owned())
            self._write_later()
        self._leased_until = started + LEASE

    def _unsettle(self) -> None:
        """Gives the other replicas the time of a lease to find the store again, and to say what they own."""
        self._settled_at = time.monotonic() + LEASE
        self._live_before = self._live or self._live_before

    async def peer(self, replica_id: str) -> Peer | None:
        if replica_id in self._live:
            return self._live[replica_id]
        info, leased = await self._run("peer", replica_id)
        peer = msgspec.json.decode(info, type=Peer) if info else self._live_before.get(replica_id)
        return peer if peer and ((info and leased) or await reach.answers(self.http, peer)) else None

    def any_peer(self) -> Peer | None:
        return random.choice([peer for peer in self._live.values() if not peer.draining] or [None])

    async def substitute(self) -> Peer | None:
        if self.any_peer() is None:
            async with self._beating:  # the drain's first beat may tell of a replica that has only just started
                pass
        return self.any_peer()

    async def _end_relays_if_gone(self, peer: Peer) -> None:
        if not await reach.answers(self.http, peer):
            self.end_relays(peer)

    async def _end_relays_if_silent(self, peer: Peer) -> None:
        try:
            if await reach.is_silent(self.http, peer):
                self.end_relays(peer)
        finally:
            self._watched.remove(peer.id)

    # Records.

    def write(self, client: Owned, action: Action, done: Done, *, durable: bool) -> None:
        if done:
            self._tasks.spawn(self._save_now(client)).add_done_callback(lambda _: done())
        else:
            self._backlog.add(client, action)
            self._write_later()

    async def _save_now(self, client: Owned) -> None:
        with suppress(Failure):
            command = saving(client.key, client.record(), self.id, client.upstream.settings, client.use_key)
            saved = not self.problem and await self._run(*command)
            if saved and client.key not in self._backlog.unwritten and not client.closed:
                return
        # The store is away, or the writer has another state of the client and may have stored that first.
        self._behind = True
        if client.last_action:
            self._backlog.add(client, client.last_action)
        self._write_later()

    async def server_name(self, key: str) -> str:
        with suppress(Failure):
            return "" if self.problem else str((await self._run("server_name", key)).decode())
        return ""

    async def remember_server_name(self, key: str, name: str) -> None:
        with suppress(Failure):
            await self._run("server_name", key, name.encode(errors="replace"))

    def known_owner(self, key: str) -> Peer | None:
        peer = self._live.get(self._owners.get(key, ""))
        return peer if peer and not peer.draining else None

    async def look_up(self, key: str, settings: Settings) -> Record | None:
        self._owners.pop(key, None)
        deleted = self._backlog.forgets(key)
        fields, complete = await self._run("look_up", key)
        if deleted or not fields:
            if not deleted:
                self._check_settled(complete)
            return None
        record = decode(fields)
        self._owners[key] = record.owner
        if len(self._owners) > _MAX_KNOWN_OWNERS:
            self._owners = {}
        return record

    async def adopt(self, key: str, record: Record) -> Record | None:
        self._check_settled()  # the record may be older than an adoption that the store has lost
        fields, settled = await self._run("adopt", key, record.owner, record.epoch)
        self._check_settled(settled)
        adopted = decode(fields) if fields else None
        if adopted and record.owner in self._live_before:  # the store may have missed the last write of a dead owner
            adopted.called = 1
        return adopted

    def _check_settled(self, says_the_store: bool = True) -> None:
        if self.problem:
            raise unavailable(self.problem)
        if not says_the_store or time.monotonic() < self._settled_at:
            raise Failure("store_settling", "the store is being filled again. Try again shortly.")

    async def may_have_called(self, use_key: str) -> bool:
        # Living replicas store again what a failure has cost, but one that has died since cannot.
        doubtful = self._live_before.keys() - self._live.keys() and time.monotonic() < self._settled_at + DOUBT_SECONDS
        with suppress(Failure):
            return bool(doubtful or self.problem or await self._run("used", use_key, int(self._may_be_recreated)))
        return True

    async def claim(self, key: str, record: Record, settings: Settings) -> bool:
        return bool(await self._run(*saving(key, record, self.id, settings)))

    def _write_later(self) -> None:
        if self._writer is None:
            self._writer = self._tasks.spawn(self._write())

    async def _write(self) -> None:
        """One writer, so that a session's changes stay in order. What fails stays for the next beat."""
        try:
            while self._backlog.unwritten:
                await self._backlog.write_some(self._link, self._let_go)
                self._worked()
            self._behind = False
            self._worked()
        except Unusable as error:
            self._failed(error)
        finally:
            self._writer = None

    async def _run(self, action: str, *arguments: Any) -> Any:
        """Only a beat reconnects, so that many requests do not make many clients."""
        beat = action == "beat"
        run = self._link.reconnect_and_run if beat else self._link.run
        try:
            return await run([action, self.id, *arguments])
        except Unusable as error:
            self._failed(error, diagnosed=beat)
            raise unavailable(self.problem or str(error)) from None

    def _worked(self) -> None:
        """The store is back once it has taken a beat, and then records too."""
        if self.problem and self._generation:
            self.problem = ""
            self.refuses_password = False
            self._settled_at = time.monotonic() + LEASE
            log.info("store is back")

    def _failed(self, error: Unusable, *, diagnosed: bool = False) -> None:
        if error.outdated:
            return
        self._generation = b""
        problem = str(error)
        if not self.problem:
            self._unsettle()
        elif problem == self.problem or not diagnosed:
            return
        self.problem = problem
        self.refuses_password = problem in _REFUSALS
        log.warning(
            "store unavailable: only sessions whose owner is known carry on", problem=problem, cause=error.cause
        )
        if self.refuses_password:
            log.error("the store refuses the password, so /ready fails. Correct --store, and reload")
