"""What the process costs between calls: its start, and its sessions."""

import asyncio
import time
from collections import Counter
from functools import partial
from statistics import median

from tests.bench.load import FLAGS, Client, Lines, Socket, SseClient, StdioClient, drive
from tests.bench.subjects import INSTALLED
from tests.bench.turns import CLIENTS, MB, clients, open_idle, take_turns


async def start(lab):
    url, samples = lab.server().url, {name: [] for name in ("floor", "ours", "release", *lab.others)}
    for turn in range(lab.rounds(21)):
        for name in [name for name in samples if name not in INSTALLED or turn < 5]:
            began = time.perf_counter()
            subject = lab.bridge(name, url)
            await open_idle(subject.port, 1)
            samples[name].append((time.perf_counter() - began, subject.memory() / MB))
            subject.kill()
    return medians(samples)


async def stdio(lab):
    """As a client's command: the time until `initialize` is answered, and the resident memory after one call."""
    url, samples = lab.server().url, {"ours": [], "mcp-remote": []}
    for _ in range(lab.rounds(21)):
        for name, each in samples.items():
            began = time.perf_counter()
            subject = lab.on_stdio(name, url)
            lines = await (await Lines.to(subject)).initialize()
            seconds = time.perf_counter() - began
            await drive([StdioClient(lines)], calls=1)
            each.append((seconds, subject.memory() / MB))
            subject.kill()
    return medians(samples)


def medians(samples):
    return {
        name: dict(zip(("seconds", "MB"), map(median, zip(*each, strict=True)), strict=True))
        for name, each in samples.items()
    }


async def idle(lab):
    url, found = lab.server().url, {}
    counts = dict.fromkeys(INSTALLED, 300) | {"supergateway": 20}  # it starts a process for each
    for name in ("floor", "ours", "release", *lab.others):
        subject, count = lab.bridge(name, url), counts.get(name, 2000)
        await open_idle(subject.port, 20)
        before = subject.memory()
        await open_idle(subject.port, count)
        found[name] = {"kB": (subject.memory() - before) / count / 1000}
        subject.kill()
    return found


async def dormant(lab):
    """Sessions past --idle-timeout. Opened in waves, so that each reuses the memory of the last one's connections."""
    url, found = lab.server().url, {}
    for name in ("ours", "release"):
        subject, marks = lab.bridge(name, url, "--idle-timeout", 0.5), []
        for _ in range(12):
            await open_idle(subject.port, 1000)
            await asyncio.sleep(1)
            marks.append(subject.memory())
        found[name] = {"kB": (marks[-1] - marks[1]) / 10_000 / 1000}
        subject.kill()
    return found


async def crowd(lab):
    url = lab.server().url
    return {
        f"{name}, {what}": figure
        for name in ("ours", "release")
        for what, figure in (await crowd_of(lab, name, url)).items()
    }


async def crowd_of(lab, name, url):
    async def idle_percent(subject):
        before = subject.cpu()
        await asyncio.sleep(30)
        return (subject.cpu() - before) / 30 * 100

    contenders = {}
    for count in (80, 8000):
        subject = lab.bridge(name, url)
        opened = await open_idle(subject.port, count - CLIENTS)
        contenders[f"{count} sessions"] = [subject], await clients(subject.port)
    costs = await take_turns(contenders, "80 sessions", rounds=41)
    found = {"idle CPU %": await idle_percent(subject), "a call with 8,000 sessions, to 80": costs["8000 sessions"]}
    before, listeners = subject.memory(), [await Socket.to(subject.port) for _ in opened]
    for listener, client in zip(listeners, opened, strict=True):
        await listener.send(b"GET", b"/mcp", client.headers)
    found["kB more with a GET stream"] = (subject.memory() - before) / len(opened) / 1000
    found["idle CPU % with a GET stream each"] = await idle_percent(subject)
    for listener in listeners:
        listener.transport.close()
    for (subject,), _ in contenders.values():
        subject.kill()
    return found


async def soak(lab):
    subject, megabytes = lab.bridge("ours", lab.server().url, *FLAGS["pool"]), []
    group = [
        client
        for kind, count in [("session", 8), ("pool", 2), ("own URL", 2), ("streamed", 4)]
        for client in await clients(subject.port, count, kind)
    ]
    for _ in range(10):
        await drive(group, calls=100_000)
        megabytes.append(subject.memory() / MB)
    return {"MB after each 100,000 calls": megabytes}


async def churn(lab, minutes=10):
    """Clients of every kind come, make a few calls, and leave, with and without a word."""
    flags = *FLAGS["pool"], "--idle-timeout", 5, "--session-ttl", 10, "--log-level", "error"
    subject = lab.bridge("ours", lab.server().url, *flags)
    megabytes, lives = [], Counter()

    async def live(kind):
        client = await Client(subject.port, kind, key=b"%d" % lives.total()).open()
        await drive([client], calls=5)
        if kind == "session":
            await client.socket.send(b"DELETE", b"/mcp", client.headers, until=b"\r\n\r\n")
        client.close()

    async def live_on_sse():
        client = await SseClient(subject.port).open()
        await client.call()
        client.close()
        client.stream.transport.close()

    async def repeat(name, life):
        while len(megabytes) < minutes:
            await asyncio.gather(life(), asyncio.sleep(0.05))
            lives[name] += 1

    kinds = {kind: partial(live, kind) for kind in ("session", "streamed", "own URL", "pool")}
    async with asyncio.TaskGroup() as group:
        for name, life in {**kinds, "sse": live_on_sse}.items():
            group.create_task(repeat(name, life))
        for _ in range(minutes):
            await asyncio.sleep(60)
            megabytes.append(subject.memory() / MB)
    return {"MB after each minute": megabytes, "clients": lives}
