"""The one object for the process."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager

from bridge.cluster.store import Store
from bridge.core.lane import Lane
from bridge.core.mount import Mount
from bridge.core.pool import Loan
from bridge.core.process import Core
from bridge.core.registry import Write
from bridge.core.session import Session
from bridge.core.tally import MARK_SECONDS
from bridge.core.upstream import Upstream
from bridge.driver import Driver
from bridge.errors import UsageError
from bridge.settings import Settings
from bridge.upstream.executor import Executor

_POLL_SECONDS = 0.05
# A replica that drains stays up this long at least, so that the others hear of it.
_LINGER_SECONDS = 1.5


class Bridge:
    """Joins the core to the event loop, the upstreams and the store. The application starts and closes it."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        by_name = settings.by_upstream()
        self.store = _store(settings)
        self.core = Core(settings, self.store.id)
        self.driver = Driver(self.core)
        self.mounts = {name: Mount(Upstream(self.core, name, own)) for name, own in by_name.items()}
        self.executor = Executor(self.driver, [mount.upstream for mount in self.mounts.values()])
        self.driver.handlers[Write] = self.store.write

    def sessions(self) -> Iterator[Session]:
        return (session for mount in self.mounts.values() for session in mount.registry.sessions.values())

    async def start(self) -> None:
        self.executor.start()
        with self.driver:
            self._mark_time()
        await self.store.start(self.sessions, self._let_go)

    async def close(self) -> None:
        await self.store.close()
        await self.executor.close()
        self.driver.stop()

    async def drain(self) -> None:
        """Take no new work, let calls finish, and fail the rest by name. aiohttp would wait minutes for streams."""
        self.core.draining = True
        loop = asyncio.get_running_loop()
        began = loop.time()

        def busy() -> bool:
            with self.driver:
                for mount in self.mounts.values() if self.store.shared else ():
                    mount.registry.release_idle()
            lingering = loop.time() < began + _LINGER_SECONDS and self.store.any_peer() is not None
            return lingering or any(mount.busy for mount in self.mounts.values())

        try:
            await self.store.begin_drain()
            await _wait_while(busy, began + self.settings.drain_timeout - loop.time())
        finally:
            with self.driver:
                for mount in self.mounts.values():
                    mount.close()

    async def finish_relays(self, sockets_in_use: Callable[[], bool] = lambda: False) -> None:
        """Once the port is closed. Requests still come on open sockets, and an exit at that moment loses them."""

        def busy() -> bool:
            if self.store.passing_on:
                return True
            self.store.end_relays()  # only streams without end are left
            return self.store.any_peer() is not None and sockets_in_use()

        try:
            await _wait_while(busy, self.settings.drain_timeout)
        finally:
            self.store.end_relays()

    def _let_go(self, session: Session) -> None:
        with self.driver:
            self.mounts[session.upstream.name].registry.drop(session, "another replica has adopted it")

    def _mark_time(self) -> None:
        for mount in self.mounts.values():
            mount.upstream.tally.mark()
        self.core.clock.after(MARK_SECONDS, self._mark_time)


@asynccontextmanager
async def borrowed(driver: Driver, mount: Mount, loan: Loan) -> AsyncIterator[Lane]:
    """A lane of the pool, for work of the bridge's own."""
    try:
        yield await driver.wait(lambda granted: mount.pool.borrow(loan, granted))
    finally:
        with driver:
            mount.pool.give_back(loan)


def _store(settings: Settings) -> Store:
    if not settings.store:
        return Store()
    try:
        from bridge.cluster.redis_store import RedisStore
    except ImportError:
        raise UsageError("--store needs the redis extra: pip install '.[redis]'") from None
    return RedisStore(settings)


async def _wait_while(condition: Callable[[], bool], timeout: float) -> None:
    loop = asyncio.get_running_loop()
    deadline = loop.time() + timeout
    while condition() and loop.time() < deadline:
        await asyncio.sleep(_POLL_SECONDS)
