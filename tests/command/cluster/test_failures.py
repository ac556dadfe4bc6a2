"""Owners that leave, die or pause, and a store that goes away."""

import asyncio
import signal
import socket
import subprocess
import time
from collections import Counter

import pytest

from tests.support.client import Client, Modern, after_the_refusals, is_state_lost, reason, request, tool, until
from tests.support.processes import COMMAND


def via(replica, client):
    return Client(client.http, replica.url, client.headers)


async def restart(process):
    assert await asyncio.to_thread(process.stop) == 0
    await asyncio.to_thread(process.start)


async def test_a_single_bridge_keeps_its_sessions_across_a_restart(old, replicas, http):
    (only,) = replicas(1, old.url)
    client = await Client(http, only.url, {"Authorization": "Bearer first"}).initialize()
    await client.ask(request("resources/subscribe", {"uri": "a:b"}))
    await client.result("count")
    await restart(only)
    assert (await client.post(tool("count"), {"Authorization": None})).status == 401
    client.headers["Authorization"] = "Bearer second"
    warning, response = await (await client.post(tool("count"))).all()
    assert (warning["params"]["level"], is_state_lost(response)) == ("warning", True)
    await after_the_refusals()
    assert await client.result("count") == {"count": 1}
    assert "resources/subscribe" in old.peer.methods
    assert old.peer.request.headers["Authorization"] == "Bearer second"


@pytest.mark.load
async def test_a_rolling_restart_under_load_loses_no_session_and_fails_no_call(old, replicas, balance, http):
    three = replicas(3, old.url, "--stateless-upstream")
    url, outcomes, done = balance(three).url, Counter(), asyncio.Event()

    async def serve():
        async with asyncio.TaskGroup() as replies:
            while True:
                replies.create_task(reply_slowly(*await old.inbox.get()))

    async def reply_slowly(peer, call):
        await asyncio.sleep(call["params"]["arguments"]["takes"])
        await peer.reply(call, call["params"]["arguments"])

    async def work(client, takes):
        while not done.is_set():
            response = await client.ask(tool("slow", {"takes": takes}))
            outcomes["ok" if response.get("result", {}).get("takes") == takes else str(response)] += 1

    sessions = [await Client(http, url).initialize() for _ in range(20)]
    moderns = [Modern(http, url, {"X-API-Key": str(number)}, nameless=number < 5) for number in range(10)]
    clients = [*sessions, *sessions[:5], *moderns]
    server = asyncio.create_task(serve())
    workers = [asyncio.create_task(work(client, [0.02, 0.1, 2][number % 3])) for number, client in enumerate(clients)]
    for replica in three:
        await restart(replica)
    done.set()
    await asyncio.gather(*workers)
    server.cancel()
    print(dict(outcomes))
    assert list(outcomes) == ["ok"]
    assert [await client.result("echo", {"a": 1}) for client in sessions] == [{"a": 1}] * 20
    assert sum(replica.output.count("session adopted") for replica in three) >= 20


async def test_after_a_kill_calls_end_with_errors_and_the_session_answers_again(old, replicas, http):
    owner, other, third = replicas(3, old.url)
    client = await Client(http, owner.url).initialize()
    quiet = via(other, client).start(tool("slow", id="quiet"))
    await old.next()
    streaming = via(other, client).start(tool("slow", id="streaming", token=1))
    peer, call = await old.next()
    await peer.progress(call)
    streaming = await streaming
    await streaming.next()
    owner.kill()
    killed = time.monotonic()
    for reply, request_id in ((await quiet, "quiet"), (streaming, "streaming")):
        (error,) = await reply.all()
        assert (reply.status, error["id"], reason(error)) == (200, request_id, "owner_lost")
    told = await asyncio.gather(*(via(replica, client).ask(tool("count")) for replica in (other, third) * 2))
    print(f"answered again after {time.monotonic() - killed:.1f} s")
    assert all(map(is_state_lost, told)), told
    await after_the_refusals()
    counts = await asyncio.gather(*(via(replica, client).result("count") for replica in (other, third) * 2))
    assert sorted(result["count"] for result in counts) == [1, 2, 3, 4]
    assert reason(await (await via(third, client).listen(streaming.last_id)).next()) == "result_gone"


async def test_a_relayed_batch_that_breaks_gets_errors_only_for_what_is_unanswered(old, replicas, http):
    owner, other = replicas(2, old.url)
    client = via(other, await Client(http, owner.url).initialize(revision="2025-03-26"))
    batch = [tool("echo", id=1), tool("echo", {"a": "x" * 500_000}, id="large"), tool("slow", id=3, token=1)]
    pending = client.start(batch)
    peer, call = await old.next()
    await peer.progress(call)
    reply = await pending
    assert {(await reply.next()).get("id") for _ in range(3)} == {1, "large", None}
    owner.kill()
    assert [(error["id"], reason(error)) for error in await reply.all()] == [(3, "owner_lost")]


async def test_a_relay_ends_if_the_owner_keeps_its_lease_and_never_answers(old, replicas, http):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        (owner,) = replicas(1, old.url, "--advertise", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        (other,) = replicas(1, old.url)
        client = await Client(http, owner.url).initialize()
        assert reason(await via(other, client).ask(tool("count"))) == "owner_lost"


async def test_a_replica_stops_while_the_store_hangs(old, replicas, store, http):
    owner, _ = replicas(2, old.url)
    await Client(http, owner.url).initialize()
    store.signal(signal.SIGSTOP)
    assert await asyncio.to_thread(owner.stop) == 0


async def test_work_held_at_a_draining_owner_goes_on_when_the_drain_times_out(old, replicas, http):
    owner, other = replicas(2, old.url, "--drain-timeout", 2)
    client = via(other, await Client(http, owner.url).initialize())
    stuck = client.start(tool("stuck"))
    await old.next()
    owner.signal(signal.SIGTERM)
    await until(lambda: "draining" in owner.output)
    await client.is_told_of_lost_state()
    assert await client.result("count") == {"count": 1}
    assert reason(await (await stuck).next()) == "shutting_down"


async def test_a_paused_owner_that_wakes_after_an_adoption_lets_go(old, replicas, store, http):
    owner, other = replicas(2, old.url)
    client = await Client(http, owner.url).initialize()
    first = old.peer
    owner.signal(signal.SIGSTOP)
    assert reason(await via(other, client).ask(request("ping"))) == "owner_lost"
    assert await via(other, client).result("count") == {"count": 1}
    waiting = client.start(tool("count"))  # the first thing that the owner sees as it wakes
    await asyncio.sleep(0.1)
    owner.signal(signal.SIGCONT)
    assert (await (await waiting).all())[-1]["result"] == {"count": 2}
    await first.closed.wait()
    assert first.methods == ["initialize", "notifications/initialized"]
    assert [store.client.hget(key, "epoch") for key in store.client.keys("mcpbridge:session:*")] == [b"2"]


async def test_an_owner_that_answers_is_not_robbed_when_its_lease_is_gone(old, replicas, store, http):
    (owner,) = replicas(1, old.url)
    client = await Client(http, owner.url).initialize()
    for_others = store.url.replace("redis://:", "redis://others:")
    store.client.acl_setuser("others", True, passwords="+hushStore", commands=["+@all"], keys=["*"])
    store.client.execute_command("ACL", "SETUSER", "default", "-evalsha")
    await until(lambda: store.client.zrange("mcpbridge:leases", 0, 0, withscores=True)[0][1] < time.time() * 1000)
    store.url = for_others
    (other,) = replicas(1, old.url)
    unregistered = await Client(http, owner.url).initialize()
    assert [await via(other, each).result("count") for each in (client, unregistered)] == [{"count": 1}] * 2
    assert len(old.peers) == 2


async def test_a_store_that_comes_back_empty_is_filled_again_and_nobody_gets_404(old, replicas, store, http):
    owner, other = replicas(2, old.url)
    client, unasked = [await Client(http, owner.url).initialize() for _ in range(2)]
    store.kill()
    assert await client.result("count") == {"count": 1}
    assert await via(other, client).result("echo") == {}
    unknown = Client(http, other.url, {"Mcp-Session-Id": "unknown"})
    reply = await unknown.post(tool("count"))
    assert (reply.status, reason(await reply.next())) == (200, "store_unavailable")
    assert await (await unknown.listen()).event() == {"retry": b"1000"}
    late = await Client(http, owner.url).initialize()

    owner.signal(signal.SIGSTOP)  # so that the other replica sees the store empty
    store.start()
    await until(lambda: "store is back" in other.output)
    pending = [asyncio.create_task(via(other, each).result("count")) for each in (client, unasked, late)]
    assert not (await asyncio.wait(pending, timeout=0.1))[0]
    owner.signal(signal.SIGCONT)
    assert await asyncio.gather(*pending) == [{"count": 2}, {"count": 1}, {"count": 1}]
    assert (len(store.client.keys("mcpbridge:session:*")), len(old.peers)) == (3, 3)


async def test_a_store_that_comes_back_from_a_snapshot_is_filled_again(old, replicas, store, http):
    (owner,) = replicas(1, old.url)
    store.client.save()
    await Client(http, owner.url).initialize()
    owner.signal(signal.SIGSTOP)  # so that it never sees the store away
    store.kill()
    store.start()
    owner.signal(signal.SIGCONT)
    await until(lambda: store.client.keys("mcpbridge:session:*"))


async def test_a_draining_owner_holds_new_work_but_not_what_an_answer_needs(old, replicas, http):
    owner, other = replicas(2, old.url)
    client = via(other, await Client(http, owner.url).initialize())
    pending = client.start(tool("ask"))
    peer, call = await old.next()
    await peer.send(id="q", method="roots/list")
    reply = await pending
    owner.signal(signal.SIGTERM)
    await until(lambda: "draining" in owner.output)
    assert await client.result("count") == {"count": 1}
    await client.answer(await reply.next(), {})
    held = client.start(tool("count"))
    assert not (await asyncio.wait([held], timeout=0.3))[0]
    await peer.reply(call)
    assert "result" in await reply.next()
    assert is_state_lost((await (await held).all())[-1])
    await after_the_refusals()
    assert await client.result("count") == {"count": 1}
    assert len(old.peers) == 2


def test_single_sharing_refuses_a_store():
    args = [COMMAND, "http://localhost:1/sse", "--sharing", "single", "--store", "redis://localhost:1"]
    assert "--sharing single keeps one connection" in subprocess.run(args, capture_output=True, text=True).stderr


async def test_a_replica_is_unready_while_the_store_refuses_its_password(old, store, bridge, http):
    process = bridge(old.url, "--store", f"redis://:later@127.0.0.1:{store.port}")
    for path in ("/ready", "/ready/self"):
        response = await http.get(process.base + path)
        assert (response.status, await response.json()) == (503, {"status": "the store refuses the password"})
    store.client.config_set("requirepass", "later")
    await until(lambda: "store is back" in process.output)
    assert (await http.get(process.base + "/ready")).status == 200
