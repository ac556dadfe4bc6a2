"""Who shares a channel with whom."""

import asyncio
from functools import partial

import pytest
from aiohttp import web

from tests.support.client import Client, Modern, reason, request, tool, until


@pytest.fixture
def embed(embed):
    return partial(embed, sharing="caller")


A, B, REMOTE = {"Authorization": "Bearer a"}, {"Authorization": "Bearer b"}, {"X-Forwarded-For": "192.0.2.1"}


@pytest.mark.parametrize(
    ("settings", "one", "other", "counts"),
    [
        ({}, (A,), (B,), [1, 1, 2, 2]),
        ({}, ({"X-API-Key": "a"},), ({},), [1, 1, 2, 2]),
        ({}, ({}, "?key=a"), ({}, "?key=b"), [1, 1, 2, 2]),
        ({}, ({**A, **REMOTE},), (A,), [1, 2, 3, 4]),
        ({}, ({},), ({},), [1, 2, 3, 4]),
        ({}, (REMOTE,), (REMOTE,), [1, 1, 1, 1]),
        ({"allow_host": ("bridge.example",)}, ({},), ({},), [1, 1, 1, 1]),
        ({"caller_header": ("X-User",)}, ({"X-User": "a", **A},), ({"X-User": "b", **A},), [1, 1, 2, 2]),
        ({"sharing": "client", "stateless_upstream": True}, (A,), (B,), [1, 1, 2, 2]),
        ({"sharing": "client", "sessions": "never"}, (A,), (A,), [1, 2, 3, 4]),
        ({"sharing": "none"}, (A,), (A,), [1, 1, 1, 1]),
        ({"sharing": "all"}, (REMOTE,), ({},), [1, 2, 3, 4]),
        ({"sharing": "all"}, (A,), (B,), [1, 1, 2, 2]),
        ({"sharing": "single"}, (A,), (B, "?key=b"), [1, 2, 3, 4]),
    ],
)
async def test_sharing(old, embed, settings, one, other, counts):
    bridge = await embed(**settings)
    clients = [bridge.modern(*one), bridge.modern(*other)] * 2
    assert [(await client.result("count"))["count"] for client in clients] == counts
    await until(lambda: len(old.open_peers) == {1: 0, 2: 2, 4: 1}[counts[-1]])


async def test_calls_share_unless_they_could_be_asked_and_the_oldest_channel_comes_first(old, embed):
    bridge = await embed()
    for client, channels in [(bridge.modern(capabilities={}), 1), (bridge.modern(), 3)]:
        pending = [client.start(tool("slow")) for _ in range(3)]
        calls = [await old.next() for _ in pending]
        assert len({peer for peer, _ in calls}) == channels
        for peer, call in calls:
            await peer.reply(call)
        await asyncio.gather(*pending)
        assert [(await client.result("count"))["count"] for _ in range(2)] == [1, 2]


async def test_calls_queue_at_the_limit_and_are_counted(old, embed):
    bridge = await embed(max_channels_per_caller=1, max_calls=2)
    client = bridge.modern()
    client.start(tool("slow"))
    peer, call = await old.next()
    queued = bridge.modern(name="another").start(tool("count"))
    await until(lambda: bridge.mount.clients.pool._queues)
    assert "--max-calls" in (await client.ask(tool("count")))["error"]["message"]
    await peer.reply(call)
    assert (await (await queued).next())["result"]["count"] == 1
    await peer.closed.wait()


async def test_a_queued_call_times_out_by_name(embed):
    bridge = await embed(max_channels_per_caller=1, request_timeout=0.2)
    await bridge.modern().post(request("subscriptions/listen", {"notifications": {}}))
    assert "--max-channels-per-caller" in (await bridge.modern(name="another").ask(tool("count")))["error"]["message"]


@pytest.mark.parametrize("sharing", ["all", "single"])
async def test_a_common_channel_carries_no_log_and_no_question(old, embed, sharing):
    message = tool("slow")
    message["params"]["_meta"] = {"io.modelcontextprotocol/logLevel": "debug"}
    pending = (await embed(sharing=sharing)).modern().start(message)
    peer, call = await old.next()
    assert peer.received[0]["params"]["capabilities"] == {}
    await peer.log("whose?")
    await peer.send(id=1, method="roots/list")
    assert reason((await old.next())[1]) == "client_unavailable"
    await peer.reply(call)
    assert not (await pending).streamed


async def test_single_serves_20_clients_of_both_eras_over_one_connection(old, bridge, http):
    old.on_get = lambda request: asyncio.sleep(0, web.Response(status=409) if old.peers else None)
    url = bridge(old.url, "--sharing", "single").url
    clients = await asyncio.gather(*(Client(http, url, A).initialize() for _ in range(10)))
    clients += [Modern(http, url, B, nameless=number % 2) for number in range(10)]
    pending = [client.start(tool("slow", {"n": n}, token="t")) for n, client in enumerate(clients)]
    for peer, call in reversed([await old.next() for _ in clients]):
        await peer.progress(call, call["params"]["arguments"]["n"])
        await peer.reply(call, call["params"]["arguments"])
    for n, reply in enumerate(pending):
        progress, response = await (await reply).all()
        assert (progress["params"]["progress"], response["result"]["n"]) == (n, n)
    assert len(old.peers) == 1
    assert not any("Authorization" in post.headers for post in old.posts)


async def test_single_keeps_subscriptions_apart_and_outlasts_its_sessions(old, embed):
    bridge = await embed(sharing="single")
    one, other, leaving = [await bridge.session() for _ in range(3)]
    for client, uri in [(one, ""), (one, "a:1"), (other, "a:2"), (leaving, "a:1")]:
        assert (await client.ask(request("resources/subscribe", {"uri": uri})))["result"] == {}
    await leaving.ask(request("resources/unsubscribe", {"uri": "a:1"}))
    await leaving.send("DELETE")
    assert await other.result("count") == {"count": 1}
    listeners = [await one.listen(), await other.listen()]
    for uri in ("a:1", "a:2"):
        await old.peer.send(method="notifications/resources/updated", params={"uri": uri})
    assert [(await listener.next())["params"]["uri"] for listener in listeners] == ["a:1", "a:2"]
    old.peer.cut()
    assert {(await listener.next())["method"] for listener in listeners} == {"notifications/tools/list_changed"}
    assert (await one.ask(request("tasks/list")))["error"]["code"] == -32601
    assert len(old.peers) == 2


async def test_a_queued_call_gets_keepalives(old, embed):
    client = (await embed(max_channels_per_caller=1, keepalive=0.05)).modern()
    client.start(tool("slow"))
    await old.next()
    assert await (await client.post(tool("count"))).event() == {"": b"keep-alive"}
