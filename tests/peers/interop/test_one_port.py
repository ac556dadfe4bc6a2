import asyncio

from tests.peers.interop.peers import MODERN, connect, start_server
from tests.support.client import own_url


async def test_old_and_new_clients_work_through_one_port_at_once(spawn, bridge):
    base = bridge(start_server(spawn, "1.30.0").url).base
    async with (
        connect("python-1", base + "/sse", "sse") as old,
        connect("python-2", base + "/sse", "sse") as newer_but_old,
        connect("python-1", base + "/mcp") as session,
        connect("python-2", own_url(base + "/mcp"), MODERN) as stateless,
    ):
        clients = [old, newer_but_old, session, stateless]
        answers = await asyncio.gather(*(client.call("sample", prompt=str(n)) for n, client in enumerate(clients)))
        assert answers == ["Paris"] * 4
        assert [client.seen["sampling"] for client in clients] == [["0"], ["1"], ["2"], ["3"]]
        assert [await client.call("count") for client in clients] == ["1"] * 4
