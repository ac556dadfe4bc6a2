"""The upstream dies under thousands of sessions that listen, and comes back."""

import asyncio
import time
from contextlib import suppress
from functools import partial

import psutil

from tests.bench.bystander import Bystander
from tests.bench.load import Client, Socket, WrongReplyError

MB = 10**6
AT_ONCE = 16


async def get(port, path, until):
    socket = await Socket.to(port)
    try:
        response = await socket.send(b"GET", path, b"", until=until)
    finally:
        socket.transport.close()
    return bytes(response)


async def ask_health(port):
    """Any answer from the bridge itself counts, whatever it says of the upstream."""
    await get(port, b"/health", b"\r\n\r\n")


async def seconds_until(condition, limit):
    """None if it does not hold within `limit`."""
    began = time.monotonic()
    while time.monotonic() - began < limit:
        if await condition():
            return time.monotonic() - began
        await asyncio.sleep(0.1)
    return None


async def listening_session(port):
    client = await Client(port).open()
    await client.call()
    client.close()
    listener = await Socket.to(port)
    await listener.send(b"GET", b"/mcp", client.headers)
    return client, listener


async def count_answering(clients):
    waiting, answered = list(clients), []

    async def work():
        while waiting:
            client = waiting.pop()
            with suppress(WrongReplyError, OSError):
                await client.call()
                answered.append(client)
            client.close()

    with suppress(TimeoutError):
        await asyncio.wait_for(asyncio.gather(*(work() for _ in range(AT_ONCE))), 30)
    return len(answered)


async def outage(lab, sessions=8000, seconds=30):
    server = lab.server()
    subject = lab.bridge("ours", server.url, "--stateless-upstream")  # else each next call is refused
    opened = [await listening_session(subject.port) for _ in range(sessions)]
    found = {"sessions": sessions, "MB before": subject.memory() / MB}

    async def streams_are_closed():
        return psutil.Process(subject.pid).num_fds() < sessions * 1.01 + 50  # the clients' own streams stay

    async def all_are_connected():
        return int((await get(server.port, b"/count", b"\r\n\r\n"))[-10:]) >= sessions

    async with Bystander(partial(ask_health, subject.port), pause=0.1).watching() as health:
        server.kill()
        returns_at = time.monotonic() + seconds
        found["seconds until the streams are closed"] = await seconds_until(streams_are_closed, seconds / 2)
        cpu, began = subject.cpu(), time.monotonic()
        await asyncio.sleep(returns_at - began)
        found["CPU % from then on"] = (subject.cpu() - cpu) / (time.monotonic() - began) * 100
        server.start()
        found["seconds until all are connected"] = await seconds_until(all_are_connected, 60)
        found["sessions that answer"] = await count_answering(client for client, _ in opened)
    for _, listener in opened:
        listener.transport.close()
    found |= {"longest wait of /health": health.longest_wait, "errors of /health": health.errors}
    return {**found, "peak MB": subject.peak_memory() / MB}
