"""The benchmark: `make bench`, or `make bench ARGS="small large"` for some parts. Linux only."""

import asyncio
import json
import resource
import sys
import time
from statistics import median, quantiles

import pytest
import redis
import uvloop

from tests.bench.bad_neighbour import bad_neighbour
from tests.bench.chart import chart
from tests.bench.load import Client, DirectClient, Socket, WrongReplyError, drive
from tests.bench.outage import outage
from tests.bench.subjects import OTHERS, Lab
from tests.conformance.suite import passed_scenarios
from tests.support.processes import ROOT

CLIENTS, ROUNDS, TURN = 16, 101, 0.25
MB, MIB = 10**6, 1 << 20
OUTPUT = ROOT / "build/bench"


async def clients(port, count=CLIENTS, *args, **options):
    return [await Client(port, *args, **options).open() for _ in range(count)]


async def cost(subjects, group):
    """Milliseconds of CPU for one call."""
    await drive(group, seconds=TURN / 10)  # reopens the sockets that were closed as idle since the last turn
    before = sum(subject.cpu() for subject in subjects)
    calls = len(await drive(group, seconds=TURN))
    return (sum(subject.cpu() for subject in subjects) - before) / calls * 1000


async def measure(contenders, rounds):
    """Each one's cost in each round, or None if it fails. A further round comes first, to warm up."""
    costs = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, (subjects, group) in contenders.items():
            try:
                if costs[name] is not None:
                    costs[name].append(await cost(subjects, group))
            except (WrongReplyError, TimeoutError) as error:
                if name not in OTHERS:
                    raise
                print(f"{name} fails: {error!r:.400}", file=sys.stderr)
                costs[name] = None
    return {name: each and each[1:] for name, each in costs.items()}


def compare(costs, base):
    """The median cost, and the median and quartiles of its ratio to `base` within a round."""
    ratios = [a / b for a, b in zip(costs, base, strict=True)]
    return {"ms": median(costs), "ratio": median(ratios), "quartiles": quantiles(ratios)[::2]}


async def take_turns(contenders, base, rounds=ROUNDS):
    costs = await measure(contenders, rounds)
    return {name: compare(each, costs[base]) if each else "fails" for name, each in costs.items()}


async def contest(lab, names, kinds, count, **options):
    url, contenders = lab.server().url, {}
    for name in names:
        subject = lab.bridge(name, url)
        contenders[name] = [subject], await clients(subject.port, count, **options)
        for kind in kinds if name in ("ours", "release") else ():
            contenders[f"{name}, {kind}"] = [subject], await clients(subject.port, count, kind, **options)
    return contenders


async def small(lab):
    return await take_turns(await contest(lab, ["floor", "ours", *OTHERS], ["modern", "streamed"], CLIENTS), "floor")


async def against_release(lab):
    """Small calls. Each kind of ours is a ratio to the same kind of the latest release, and that to the floor."""
    contenders = await contest(lab, ["floor", "release", "ours"], ["modern", "streamed"], CLIENTS)
    bases = {"floor": "floor"}
    for kind in ("", ", modern", ", streamed"):  # so that each pair takes its turns back to back
        bases |= {"release" + kind: "floor", "ours" + kind: "release" + kind}
    costs = await measure({name: contenders[name] for name in bases}, rounds=71)
    return {name: {**compare(costs[name], costs[base]), "to": base} for name, base in bases.items()}


async def observed(lab):
    """The cost of the access log and of tracing, as a ratio to a small call without them."""
    url, collector = lab.server().url, lab.server().base
    tracing = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector, "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf"}
    subjects = {
        "plain": lab.bridge("ours", url),
        "access log to a file": lab.bridge("ours", url, "--access-log"),
        "access log to a pipe": lab.bridge("ours", url, "--access-log", piped=True),
        "every call traced": lab.bridge("ours", url, env=tracing),
        "1% traced": lab.bridge(
            "ours", url, env={**tracing, "OTEL_TRACES_SAMPLER": "traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0.01"}
        ),
    }
    contenders = {name: ([subject], await clients(subject.port, key=b"k")) for name, subject in subjects.items()}
    return await take_turns(contenders, "plain", rounds=41)


async def stored(lab):
    """The cost of the embedded store, as a ratio to `--store memory`."""
    url = lab.server().url
    subjects = {"memory": lab.bridge("ours", url, "--store", "memory"), "embedded": lab.bridge("ours", url)}
    contenders = {name: ([subject], await clients(subject.port)) for name, subject in subjects.items()}
    calls, opening = await take_turns(contenders, "memory", rounds=41), {name: [] for name in subjects}
    for _ in range(21):
        for name, subject in subjects.items():
            before = subject.cpu()
            for client in await clients(subject.port, 100):
                client.close()
            await asyncio.sleep(0.3)  # so that the write is counted
            opening[name].append((subject.cpu() - before) * 10)
    return {"a call": calls["embedded"], "opening a session": compare(opening["embedded"], opening["memory"])}


async def large(lab):
    contenders = await contest(lab, ["floor", "ours", *OTHERS], ["modern"], 2, size=8 * MIB)
    return await take_turns(contenders, "floor", rounds=9)


async def growth(lab):
    url, found = lab.server().url, {}
    for direction, option in (("result", "size"), ("request", "pad")):
        contenders, before = {}, {}
        for name, size in [("ours", 6), ("ours", 20), ("ours", 60), ("floor", 6), ("floor", 60)]:
            subject = lab.bridge(name, url)
            contenders[name, size] = [subject], await clients(subject.port, 1, **{option: size * MB})
            before[name, size] = subject.memory()
        for (name, size), figures in (await take_turns(contenders, ("ours", 6), rounds=7)).items():
            (subject,), _ = contenders[name, size]
            peak = (subject.peak_memory() - before[name, size]) / (size * MB)
            found[f"{name}, {size} MB {direction}"] = {"ms per MB": figures["ms"] / size, "peak / message": peak}
            subject.kill()
    return found


async def open_idle(port, count):
    opened = []
    for _ in range(count):
        (client,) = await clients(port, 1)
        await client.call()
        client.close()
        opened.append(client)
    return opened


async def idle(lab):
    url, found = lab.server().url, {}
    counts = {"floor": 2000, "ours": 2000, **dict.fromkeys(OTHERS, 300), "supergateway": 20}  # a process for each
    for name, count in counts.items():
        subject = lab.bridge(name, url)
        await open_idle(subject.port, 20)
        before = subject.memory()
        await open_idle(subject.port, count)
        found[name] = {"kB": (subject.memory() - before) / count / 1000}
        subject.kill()
    return found


async def crowd(lab):
    async def idle_percent(subject):
        before = subject.cpu()
        await asyncio.sleep(30)
        return (subject.cpu() - before) / 30 * 100

    url, contenders = lab.server().url, {}
    for count in (80, 8000):
        subject = lab.bridge("ours", url)
        opened = await open_idle(subject.port, count - CLIENTS)
        contenders[f"{count} sessions"] = [subject], await clients(subject.port)
    found = {"idle CPU %": await idle_percent(subject), **await take_turns(contenders, "80 sessions")}
    before, listeners = subject.memory(), [await Socket.to(subject.port) for _ in opened]
    for listener, client in zip(listeners, opened, strict=True):
        await listener.send(b"GET", b"/mcp", client.headers)
    found["kB more with a GET stream"] = (subject.memory() - before) / len(opened) / 1000
    found["idle CPU % with a GET stream each"] = await idle_percent(subject)
    for listener in listeners:
        listener.transport.close()
    return found


async def start(lab):
    url, found = lab.server().url, {}
    for name in ("floor", "ours", *OTHERS):
        samples = []
        for _ in range(7):
            began = time.perf_counter()
            subject = lab.bridge(name, url)
            await open_idle(subject.port, 1)
            samples.append((time.perf_counter() - began, subject.memory() / MB))
            subject.kill()
        found[name] = dict(zip(("seconds", "MB"), map(median, zip(*samples, strict=True)), strict=True))
    return found


async def soak(lab):
    subject, megabytes = lab.bridge("ours", lab.server().url), []
    group = [
        client
        for kind, count in [("session", 8), ("modern", 4), ("streamed", 4)]
        for client in await clients(subject.port, count, kind)
    ]
    for _ in range(10):
        await drive(group, calls=100_000)
        megabytes.append(subject.memory() / MB)
    return {"MB after each 100,000 calls": megabytes}


async def latencies(groups):
    """Of one client at a time, in milliseconds, less those of the first group."""
    durations = {name: [] for name in groups}
    for turn in range(6):
        for name, group in groups.items():
            taken = await drive(group, seconds=1)
            durations[name] += taken if turn else []
    points = {name: quantiles(each, n=100) for name, each in durations.items()}
    base = points.pop(next(iter(groups)))
    return {name: {f"p{n}": (each[n - 1] - base[n - 1]) * 1000 for n in (50, 99)} for name, each in points.items()}


async def latency(lab):
    direct = await DirectClient(lab.server().port).open()
    contenders = await contest(lab, ["floor", "ours", *OTHERS], ["modern"], 1)
    return await latencies({"direct": [direct], **{name: group for name, (_, group) in contenders.items()}})


async def relay(lab):
    url, store = lab.server().url, lab.redis()
    owner, other = (lab.bridge("ours", url, "--store", f"redis://127.0.0.1:{store.port}") for _ in range(2))
    direct, relayed = await clients(owner.port), await clients(owner.port)
    for client in relayed:
        client.port = other.port
        client.close()
    found = await take_turns({"at the owner": ([owner], direct), "relayed": ([owner, other], relayed)}, "at the owner")
    found["added latency"] = await latencies({"at the owner": direct[:1], "relayed": relayed[:1]})
    with redis.Redis(port=store.port) as client:
        before = client.info()["used_memory"]
        await open_idle(owner.port, 2000)
        return {**found, "bytes for a record": (client.info()["used_memory"] - before) / 2000}


async def dormant(lab):
    """Sessions past --idle-timeout. Opened in waves, so that each reuses the memory of the last one's connections."""
    subject, marks = lab.bridge("ours", lab.server().url, "--idle-timeout", 0.5), []
    for _ in range(12):
        await open_idle(subject.port, 1000)
        await asyncio.sleep(1)
        marks.append(subject.memory())
    return {"kB": (marks[-1] - marks[1]) / 10_000 / 1000}


async def conformance(lab):
    url, found = lab.server(ROOT / "tests/conformance/server.py").url, {}
    for name in ("ours", *OTHERS):
        found[name] = {}
        for revision in ("2025-11-25", "2026-07-28"):
            subject = lab.bridge(name, url)
            found[name][revision] = passed_scenarios(subject.base + "/mcp", revision, lab.folder)
            subject.kill()
    return found


PARTS = [latency, relay, dormant, large, conformance, small, against_release, observed, stored, growth, idle, crowd]
PARTS += [start, soak, bad_neighbour, outage]


async def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    results = {}
    for part in [part for part in PARTS if part.__name__ in sys.argv or len(sys.argv) == 1]:
        try:
            with Lab() as lab:
                found = json.loads(json.dumps(await part(lab)), parse_float=lambda text: float(f"{float(text):.3g}"))
        except pytest.skip.Exception as missing:  # such as the release, in a source archive
            print(f"{part.__name__} is skipped: {missing}", flush=True)
            continue
        results[part.__name__] = found
        print(part.__name__, *(f"    {name}: {figures}" for name, figures in found.items()), sep="\n", flush=True)
    OUTPUT.mkdir(parents=True, exist_ok=True)
    (OUTPUT / "results.json").write_text(json.dumps(results, indent=2))
    if {"small", "large", "idle"} <= results.keys():
        (OUTPUT / "performance.svg").write_text(chart(results), encoding="utf-8")


uvloop.run(main())
