"""With no flag, sessions outlive a restart of the command."""

import asyncio
import signal
import sqlite3
import stat
from contextlib import closing

import pytest

from tests.support.client import Client, request, tool, until
from tests.support.processes import free_port


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def file(tmp_path, port):
    path = tmp_path / f"state/mcp-sse-bridge/sessions-{port}.sqlite"
    path.parent.parent.mkdir()
    return path


def query(file, text):
    with closing(sqlite3.connect(file)) as database, database:
        return database.execute(text).fetchall()


async def end(process, number=signal.SIGTERM):
    process.signal(number)
    await asyncio.to_thread(process.popen.wait, 40)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("flags", [(), ("--token", "s3cret"), ("--sharing", "single")], ids=" ".join)
async def test_a_session_goes_on_with_what_it_had_set(old, bridge, http, port, file, number, flags):
    process, headers = bridge(old.url, *flags, port=port), {"Authorization": "Bearer s3cret"}
    clients = [await Client(http, process.url, headers).initialize(name=name) for name in "ab"]
    for client, uri in zip(clients, ("note://a", "note://b"), strict=True):
        await client.ask(request("resources/subscribe", {"uri": uri}))
    deleted = await Client(http, process.url, headers).initialize()
    await deleted.send("DELETE")
    await asyncio.sleep(1 if number == signal.SIGKILL else 0)  # the time by which a record is promised to be safe
    for each in (file.parent, *file.parent.iterdir()):
        assert stat.S_IMODE(each.stat().st_mode) & 0o077 == 0
        assert each.is_dir() or not any(secret.encode() in each.read_bytes() for secret in ("s3cret", clients[0].id))
    await end(process, number)

    process = bridge(old.url, *flags, port=port)
    for client, uri in zip(clients, ("note://a", "note://b"), strict=True):
        assert await client.result("echo", {"a": 1}) == {"a": 1}
        listener = await client.listen()
        await until(lambda uri=uri: any(each.get("params") == {"uri": uri} for each in old.peer.received))
        await old.peer.send(method="notifications/resources/updated", params={"uri": uri})
        while (message := await listener.next())["method"] != "notifications/resources/updated":
            pass
        assert message["params"]["uri"] == uri
    assert (await deleted.post(tool("count"))).status == 404
    assert (await http.get(process.base + "/sessions")).status == (401 if "--token" in flags else 200)


async def test_records_too_large_for_one_write_are_all_kept(old, bridge, http, port):
    process = bridge(old.url, port=port)
    clients = await asyncio.gather(*(Client(http, process.url).initialize(name="x" * 200_000) for _ in range(20)))
    await end(process)
    process.start()
    assert [await client.result("count") for client in clients] == [{"count": 1}] * 20


async def test_a_deleted_session_does_not_come_back_from_the_file(old, bridge, http, port, file):
    client = await Client(http, bridge(old.url, port=port).url).initialize()
    await until(lambda: query(file, "SELECT key FROM sessions WHERE server != ''"))
    await client.send("DELETE")
    assert (await client.post(tool("count"))).status == 404
    await until(lambda: not query(file, "SELECT key FROM sessions WHERE server != ''"))


@pytest.mark.parametrize("change", ["url", "port", "memory", "expired", "token"])
async def test_a_session_goes_on_nowhere_else(old, bridge, http, port, file, change):
    process = bridge(old.url, "--token", "one", port=port)
    client = await Client(http, process.url, {"Authorization": "Bearer one"}).initialize()
    await end(process)
    if change == "expired":
        query(file, "UPDATE sessions SET expires = expires - 1.5 * 86400")
    token = "two" if change == "token" else "one"
    flags = ["--token", token, *(["--store", "memory"] if change == "memory" else [])]
    process = bridge(old.url + "?other" * (change == "url"), *flags, port=None if change == "port" else port)
    client.url = process.url
    assert (await client.post(tool("count"), {"Authorization": f"Bearer {token}"})).status == 404


async def test_two_bridges_do_not_disturb_each_other(old, bridge, spawn, http, file):
    processes = [bridge(old.url), bridge(old.url)]
    clients = [await Client(http, each.url).initialize() for each in processes]
    latecomer = spawn(*processes[0].args)
    assert await asyncio.to_thread(latecomer.popen.wait, 30) == 2  # its port is taken
    for process in processes:
        await end(process)
        process.start()
    assert [await client.result("count") for client in clients] == [{"count": 1}] * 2


@pytest.mark.parametrize("damage", ["not a database", "cut short", "pages overwritten", "no table"])
async def test_a_damaged_file_is_set_aside(old, bridge, http, port, file, damage):
    process = bridge(old.url, port=port)
    lost = await Client(http, process.url).initialize()
    await end(process)
    whole = file.read_bytes()
    if damage == "no table":
        query(file, "DROP TABLE sessions")
    else:
        spoilt = {"cut short": whole[:5000], "pages overwritten": whole[:4096].ljust(len(whole), b"\xff")}
        file.write_bytes(spoilt.get(damage, b"junk" * 2000))
    process.start()
    assert (await lost.post(tool("count"))).status == 404
    assert (process.output.count("was set aside"), file.with_suffix(".damaged").exists()) == (1, True)
    client = await Client(http, process.url).initialize()
    await end(process)
    process.start()
    assert await client.result("count") == {"count": 1}


@pytest.mark.parametrize("obstacle", ["no folder", "newer schema"])
async def test_without_a_usable_file_it_says_so_once_and_serves(old, bridge, http, port, file, obstacle):
    if obstacle == "no folder":
        file.parent.write_text("a file in its place")
    else:
        file.parent.mkdir()
        query(file, "PRAGMA user_version = 2")
    before = {path: path.read_bytes() for path in file.parent.parent.rglob("*") if path.is_file()}
    process = bridge(old.url, port=port)
    for _ in range(2):
        assert await (await Client(http, process.url).initialize()).result("count") == {"count": 1}
    await end(process)
    assert (process.popen.returncode, process.output.count("will not outlive a restart")) == (0, 1)
    assert {path: path.read_bytes() for path in before} == before


async def test_create_app_keeps_no_file(embed, tmp_path):
    await (await embed()).session()
    assert not (tmp_path / "state").exists()


async def test_without_an_upstream_the_command_reads_the_users_file(old, bridge, http, tmp_path):
    own = tmp_path / "config/mcp-sse-bridge/bridge.toml"
    own.parent.mkdir(parents=True)
    own.write_text(f'[upstreams.mine]\nurl = "{old.url}"')
    await Client(http, bridge().base + "/mine/mcp").initialize()
    for args in ([old.url], ["demo"]):
        assert (await http.post(bridge(*args).base + "/mine/mcp")).status == 404
