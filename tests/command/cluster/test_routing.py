"""The shipped nginx snippet sends a request to its owner, and the relay is the fallback."""

import asyncio
import re

from tests.support.client import Client, hello, open_old, tool


async def test_named_replicas_need_no_hop_until_one_stops(replicas, balance, old, http):
    async def hops(running):
        pages = [await http.get(each.base + "/metrics", headers={"Authorization": "Bearer a"}) for each in running]
        return sum(
            [float(re.search(r"(?m)^mcpbridge_relayed_requests_total (.*)", await page.text())[1]) for page in pages]
        )

    flags = "--stateless-upstream", "--admin-token", "a"
    three = [replicas(1, old.url, *flags, "--replica-name", f"bridge-{n}")[0] for n in (1, 2, 3)]
    proxy = balance(three)
    clients = [await Client(http, proxy.url).initialize() for _ in three]
    assert {client.id.split(".")[1] for client in clients} == {"bridge-1", "bridge-2", "bridge-3"}
    stream, unmoved = await open_old(http, proxy.base)
    await unmoved.post(hello())
    await stream.next()
    for count in (1, 2, 3):
        assert [(await client.result("count"))["count"] for client in clients] == [count] * 3
        await unmoved.post(tool("count"))
        assert (await stream.next())["result"] == {"count": count}
    assert await hops(three) == 0

    await asyncio.to_thread(three[0].stop)
    for _ in range(4):
        assert [await client.result("echo", {"a": 1}) for client in clients] == [{"a": 1}] * 3
    assert await hops(three[1:]) > 0
