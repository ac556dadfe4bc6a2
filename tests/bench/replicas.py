"""What the relay between replicas costs, and how often it is needed."""

import asyncio
import re
import urllib.request

import redis

from tests.bench.load import drive
from tests.bench.turns import clients, compare, latencies, measure, open_idle
from tests.support.nginx import start_nginx
from tests.support.processes import ROOT


async def relay(lab):
    url, store, contenders = lab.server().url, lab.redis(), {}
    for database, name in enumerate(("ours", "release")):
        owner, other = (
            lab.bridge(name, url, "--store", f"redis://127.0.0.1:{store.port}/{database}") for _ in range(2)
        )
        direct, relayed = await clients(owner.port), await clients(owner.port)
        for client in relayed:
            client.port = other.port
            client.close()
        contenders |= {f"{name}, at the owner": ([owner], direct), f"{name}, relayed": ([owner, other], relayed)}
    costs, found = await measure(contenders, lab.rounds(61)), {}
    for name in ("ours", "release"):
        pair = {place: contenders[f"{name}, {place}"][1][:1] for place in ("at the owner", "relayed")}
        found[name] = compare(costs[f"{name}, relayed"], costs[f"{name}, at the owner"])
        found[name]["added latency"] = None if lab.short else (await latencies(pair))["relayed"]
    with redis.Redis(port=store.port) as client:
        before = client.info()["used_memory"]
        await open_idle(contenders["ours, at the owner"][0][0].port, 2000)
        return {**found, "bytes for a record": (client.info()["used_memory"] - before) / 2000}


async def hops(lab):
    """The share of calls that are relayed, with three replicas behind the nginx example. It routes only sessions."""

    def relayed():
        requests = (
            urllib.request.Request(each.base + "/metrics", headers={"Authorization": "Bearer a"}) for each in three
        )
        pages = (urllib.request.urlopen(request).read() for request in requests)
        return sum(float(re.search(rb"(?m)^mcpbridge_relayed_requests_total (.*)", page)[1]) for page in pages)

    async def share(group):
        before, calls = relayed(), len(await drive(group, calls=3000))
        return (relayed() - before) / calls

    async def shares():
        return {kind: await share(group) for kind, group in groups.items()}

    url, store, found = lab.server().url, lab.redis(), {}
    for named in (False, True):
        flags = "--store", f"redis://127.0.0.1:{store.port}/{named:d}", "--admin-token", "a", "--stateless-upstream"
        three = [lab.bridge("ours", url, *flags, *["--replica-name", f"bridge-{n}"] * named) for n in (1, 2, 3)]
        addresses = {f"bridge-{number}:3000": f"127.0.0.1:{each.port}" for number, each in enumerate(three, 1)}
        proxy = start_nginx(
            lambda *args, port: lab.spawn(port, *args), lab.folder, ROOT / "config/nginx-replicas.conf", addresses
        )
        groups = {kind: await clients(proxy.port, 30, kind) for kind in ("session", "own URL")}
        everyone = [client for group in groups.values() for client in group]
        await drive(everyone, calls=200)
        found["by name" if named else "round robin"] = await shares()
    done = False

    async def keep_calling(client):
        while not done:
            await client.call()
            await asyncio.sleep(0.1)

    callers = asyncio.gather(*map(keep_calling, everyone))
    for replica in three:
        await asyncio.to_thread(replica.stop)
        await asyncio.to_thread(replica.start)
        await asyncio.sleep(2)
    done = True
    await callers
    return {**found, "by name, after a rolling restart under load": await shares()}
