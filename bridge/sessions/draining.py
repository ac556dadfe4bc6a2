"""Shutdown. aiohttp would wait minutes for open streams, so the bridge ends them itself."""

import asyncio
from collections.abc import Callable

from bridge.sessions.site import Site

_POLL = 0.05
_LINGER = 1.5  # for the other replicas to hear of it


async def drain(sites: list[Site]) -> None:
    """Take no new work, let calls finish, and fail the rest by name."""
    store, timeout = sites[0].store, sites[0].settings.drain_timeout
    for site in sites:
        site.draining = True
    linger_until = asyncio.get_running_loop().time() + (_LINGER if store.any_peer() else 0)

    def busy() -> bool:
        for site in sites if store.shared else ():
            site.registry.release_idle()
        return any(site.busy for site in sites) or asyncio.get_running_loop().time() < linger_until

    try:
        await store.begin_drain()
        await _wait_while(busy, timeout)
    finally:
        for site in sites:
            site.close()


async def finish_relays(sites: list[Site]) -> None:
    """Once the port is closed, so that no more can come."""
    relays = sites[0].store.relays
    try:
        await _wait_while(lambda: any(site.passing_on for site in sites), sites[0].settings.drain_timeout)
    finally:
        for relay in relays:
            if not relay.expired():
                relay.reschedule(0)


async def _wait_while(condition: Callable[[], bool], timeout: float) -> None:
    loop = asyncio.get_running_loop()
    deadline = loop.time() + timeout
    while condition() and loop.time() < deadline:
        await asyncio.sleep(_POLL)
