"""The real Python 2.x client, which gets a connection of its own by a session or by its URL."""

import asyncio

import anyio
import httpx2
import mcp
import pytest
from aiohttp import web
from mcp import types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from tests.peers.interop.peers import MODERN, PATIENCE, SESSION, connect, start_server
from tests.support.client import own_url, until

each_revision = pytest.mark.parametrize("revision", [SESSION, MODERN])


def url_for(revision, bridge):
    """Where a new client that speaks both revisions comes to this one."""
    return own_url(bridge.url) if revision == MODERN else bridge.url


@each_revision
async def test_a_quiet_client_keeps_its_state_while_others_come_and_go(spawn, bridge, revision):
    process = bridge(start_server(spawn, "1.30.0").url)
    async with connect("python-2", url_for(revision, process), "default") as quiet:
        assert quiet.revision == revision
        # Its last reply is JSON, then streamed, then cancelled. After the last two it closes its socket.
        for count, last in enumerate(["add", "work", "wait"], 1):
            assert await quiet.call("count") == str(count)
            call = quiet.send("call", last, {"a": 1, "b": 2} if last == "add" else {})
            if last == "wait":
                await quiet.take("progress", 4)
                await quiet.do("cancel", call)
            await quiet.next(call)
            for _ in range(2):
                async with connect("python-2", url_for(revision, process), "default") as passing:
                    assert [await passing.call("count") for _ in range(2)] == ["1", "2"]
        assert await quiet.call("count") == "4"


async def list_tools(old, client):
    listing = asyncio.create_task(client.list_tools())
    peer, call = await old.next()
    await peer.reply(call, {"tools": []})
    await listing


async def test_a_client_that_closes_makes_way_for_the_next_in_its_script(old, embed):
    bridge = await embed()
    async with mcp.Client(bridge.url) as client:
        await list_tools(old, client)
    await until(lambda: not old.open_peers)
    async with mcp.Client(bridge.url):
        assert old.open_peers == [old.peers[1]]


@each_revision
async def test_a_client_that_keeps_no_socket_keeps_its_state_beside_another_in_its_process(spawn, bridge, revision):
    process = bridge(start_server(spawn, "1.30.0").url)
    async with (
        httpx2.AsyncClient(limits=httpx2.Limits(max_keepalive_connections=0), timeout=PATIENCE) as http,
        mcp.Client(streamable_http_client(url_for(revision, process), http_client=http)) as first,
    ):
        assert (await first.call_tool("count")).content[0].text == "1"
        async with mcp.Client(url_for(revision, process)) as second:
            assert first.protocol_version == second.protocol_version == revision
            assert (await second.call_tool("count")).content[0].text == "1"
        assert (await first.call_tool("count")).content[0].text == "2"


@each_revision
async def test_40_parallel_calls_that_each_elicit(spawn, bridge, http, revision):
    process = bridge(start_server(spawn, "1.30.0").url)
    results = {}

    async def answer(context, params):
        return types.ElicitResult(action="accept", content={"name": f"answer to {params.message}"})

    async def call(number):
        results[number] = (await client.call_tool("elicit", {"message": str(number)})).content[0].text

    async with mcp.Client(url_for(revision, process), elicitation_callback=answer) as client:
        assert client.protocol_version == revision
        async with anyio.create_task_group() as calls:
            for number in range(40):
                calls.start_soon(call, number)
        assert results == {number: f"accept answer to {number}" for number in range(40)}
        # With a message of its own, `elicit` counts its runs on the connection's counter.
        assert (await client.call_tool("count")).content[0].text == "41"
        (upstream,) = (await (await http.get(process.base + "/sessions")).json())["upstreams"]
        assert upstream["connections"] == 1


async def test_the_old_sse_client_does_not_wait_for_ever_at_a_refusal(old, embed):
    old.on_get = lambda _: asyncio.sleep(0, web.Response(status=401))
    async with sse_client((await embed()).base + "/sse") as streams, mcp.ClientSession(*streams) as session:
        with pytest.raises(Exception, match="401"), anyio.fail_after(30):
            await session.initialize()
