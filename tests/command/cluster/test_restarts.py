"""Rolling restarts under load. RESTARTS=20 gives the long form."""

import asyncio
import itertools
import os
import signal
from collections import Counter

import aiohttp
import pytest

from tests.support.client import Client, Modern, tool, until
from tests.support.nginx import start_nginx
from tests.support.processes import ROOT

RESTARTS = int(os.environ.get("RESTARTS", "3"))
CLIENTS = 80
KINDS = ("session", "own URL", "neither")


@pytest.mark.timeout(60 + 30 * RESTARTS)
@pytest.mark.parametrize("through", ["a replica that stays up", "nginx with keepalive"])
@pytest.mark.load
async def test_a_rolling_restart_fails_no_call_and_runs_none_twice(old, replicas, spawn, tmp_path, http, through):
    steady, *restarted = three = replicas(3, old.url, "--stateless-upstream")
    base = steady.base
    if "nginx" in through:
        changes = {f"bridge-{number}:3000": f"127.0.0.1:{each.port}" for number, each in enumerate(three, 1)}
        changes["upstream mcp_any {"] = "upstream mcp_any { keepalive 32;"
        changes["proxy_buffering off;"] = 'proxy_buffering off; proxy_set_header Connection "";'
        base = start_nginx(spawn, tmp_path, ROOT / "config/nginx-replicas.conf", changes).base
    outcomes, runs, serials, done = Counter(), Counter(), itertools.count(), asyncio.Event()

    async def serve():
        async with asyncio.TaskGroup() as replies:
            while True:
                replies.create_task(run_tool(*await old.inbox.get()))

    async def run_tool(peer, call):
        arguments = call["params"]["arguments"]
        runs[arguments["serial"]] += 1
        if arguments["streams"]:  # so that the response's headers may be gone before a drain begins
            await peer.progress(call)
        await asyncio.sleep(arguments["takes"])
        await peer.reply(call, arguments)

    async def join(number, owner):
        if KINDS[number % 3] == "session":
            client = await Client(http, owner.url).initialize()
        elif KINDS[number % 3] == "own URL":
            client = await Modern(http, owner.url).discover()
        else:
            client = Modern(http, owner.url, {"X-API-Key": str(number)}, nameless=True)
        await client.result("echo")
        client.url = client.url.replace(owner.base, base)
        return client

    async def work(number):
        while not done.is_set():
            serial, streams = next(serials), number % 2 == 0
            arguments = {"serial": serial, "streams": streams, "takes": (0.02, 0.05, 0.1, 0.3, 2)[number % 5]}
            try:
                response = await clients[number].ask(tool("slow", arguments, token=1 if streams else None))
            except (aiohttp.ClientError, ValueError, IndexError) as error:
                response = {"error": repr(error)}
            served = response.get("result", {}).get("serial") == serial
            outcomes[KINDS[number % 3] if served else str(response)] += 1

    clients = await asyncio.gather(*(join(number, steady) for number in range(CLIENTS)))
    server = asyncio.create_task(serve())
    workers = [asyncio.create_task(work(number)) for number in range(CLIENTS)]
    try:
        for replica in itertools.islice(itertools.cycle(restarted), RESTARTS):
            # Sessions move to the replica that stays, so each restart needs new ones.
            clients[:] = await asyncio.gather(*(join(number, replica) for number in range(CLIENTS)))
            enough = outcomes.total() + 2 * CLIENTS
            await until(lambda enough=enough: outcomes.total() > enough)
            assert await asyncio.to_thread(replica.stop) == 0
            await asyncio.to_thread(replica.start)
    finally:
        done.set()
        await asyncio.gather(*workers)
        server.cancel()
    print(f"{RESTARTS} restarts through {through}: {dict(outcomes)}")
    assert outcomes.keys() == set(KINDS)
    assert (len(runs), set(runs.values())) == (outcomes.total(), {1})


async def test_an_event_stream_that_begins_during_a_drain_says_that_its_socket_will_close(old, bridge, http):
    process = bridge(old.url)
    pending = Modern(http, process.url).start(tool("slow", token=1))
    peer, call = await old.next()
    process.signal(signal.SIGTERM)
    await until(lambda: "draining" in process.output)
    await peer.progress(call)
    reply = await pending
    await peer.reply(call)
    assert "result" in (await reply.all())[-1]
    assert (reply.streamed, reply.headers["Connection"]) == (True, "close")
