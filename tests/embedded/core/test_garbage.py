"""Ended sessions and failed requests are freed at once, with the collector off."""

import asyncio

import pytest
from aiohttp import web

from tests.support.client import hello, is_state_lost, open_old, tool, until
from tests.support.garbage import cycles


async def session(old, bridge):
    client = await bridge.session()
    listener = await client.listen()
    await client.result("count")
    pending = client.start(tool("work", token=1))
    peer, call = await old.next()
    await peer.progress(call)
    await peer.reply(call, {"text": "x" * 500_000})
    await (await pending).all()
    await client.send("DELETE")
    await listener.all()


async def old_client(old, bridge):
    stream, client = await open_old(bridge.http, bridge.base)
    await client.post(hello())
    await client.post(tool("count"))
    assert [await stream.next() for _ in range(2)][1]["result"] == {"count": 1}
    stream.cut()


async def with_id(old, bridge):
    await bridge.modern(nameless=False).result("count")


async def pooled(old, bridge):
    await bridge.modern().result("count")


async def told_of_lost_state(old, bridge):
    client = await bridge.session()
    await client.result("count")
    old.peer.cut()
    await until(lambda: not bridge.dialer.connected)
    assert is_state_lost(await client.ask(tool("count")))


async def lost(old, bridge):
    pending = (await bridge.session()).start(tool("work"))
    (await old.next())[0].cut()
    await (await pending).all()


async def hung_up(old, bridge):
    pending = bridge.modern().start(tool("work"))
    await old.next()
    pending.cancel()
    await old.next()


async def refused(old, bridge):
    old.on_get = lambda _: asyncio.sleep(0, web.Response(status=401))
    assert (await bridge.client().post(hello())).status == 401


async def unreachable(old, bridge):
    await old.stop()
    assert (await bridge.client().post(hello())).status == 502


@pytest.mark.parametrize(
    "life", [session, old_client, with_id, pooled, told_of_lost_state, lost, hung_up, refused, unreachable]
)
@pytest.mark.long
async def test_nothing_waits_for_the_collector(old, embed, life, tmp_path):
    bridge = await embed(idle_timeout=0.2, session_ttl=0.3, sharing="caller", state_dir=str(tmp_path))
    with cycles() as left:
        await life(old, bridge)
        await until(lambda: not (old.open_peers or bridge.mount.clients.every))
    assert left == {}
