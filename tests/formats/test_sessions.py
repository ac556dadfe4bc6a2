"""Session records, in Redis and in the SQLite file. `sessions.json` has their ids, and what their server was told."""

import hashlib
import json
import shutil
import sqlite3
import time
from contextlib import closing

import pytest
from aiohttp import web

from tests.formats.samples import CALLER, FROZEN, GUARDED, SERVER_URL, STATE, USER_FILE, each_frozen, put
from tests.support.client import Client, is_state_lost, request, tool, until
from tests.support.processes import free_port

LIST = request("tools/list")
TOOLS = [{"name": "echo", "inputSchema": {"type": "object"}}]
each_route = pytest.mark.parametrize("path", ["/mcp", "/named/mcp"])


@pytest.fixture
def old(old, home):
    """It also lists a tool, and the user's file has the settings under which the sessions were opened."""

    async def on_post(_, peer, message):
        if message.get("method") == "tools/list":
            await peer.reply(message, {"tools": TOOLS})
            return web.Response(status=202)
        return None

    old.on_post = on_post
    put(home / USER_FILE, GUARDED.replace(SERVER_URL, old.url))
    return old


def session_in(folder, path):
    return json.loads((folder / "sessions.json").read_bytes())[path]


def resumed(http, process, folder, path):
    return Client(http, process.base + path, {**CALLER, "Mcp-Session-Id": session_in(folder, path)["id"]})


async def assert_refuses_strangers(client, folder, path):
    for stranger in ({"Authorization": "Bearer other"}, {"X-User": "bob"}):
        assert (await client.post(LIST, stranger)).status == 404
    # A session demands its credentials only while the settings forward the same ones. The named upstream forwards
    # one more, which records before 0.3.0 do not say.
    if path == "/mcp" or folder.parent.name not in ("0.1.0", "0.2.0"):
        assert (await client.post(LIST, {"X-API-Key": None})).status == 401


async def assert_goes_on(http, process, old, folder, path):
    client = resumed(http, process, folder, path)
    elsewhere = Client(http, process.base + ("/named/mcp" if path == "/mcp" else "/mcp"), client.headers)
    assert (await elsewhere.post(LIST)).status == 404
    await assert_refuses_strangers(client, folder, path)

    assert (await client.ask(LIST))["result"]["tools"] == TOOLS
    told = [[each["method"], each.get("params")] for each in old.peer.received if each["method"] != "ping"]
    assert told == session_in(folder, path)["told"]
    listing = await (await http.get(process.base + "/sessions", headers={"Authorization": "Bearer admin"})).json()
    assert [(each["client"], each["revision"]) for each in listing["activeSessions"]] == [("José", "2025-06-18")]
    assert is_state_lost(await client.ask(tool("count")))  # the record does not say whether it has called a tool
    await assert_refuses_strangers(client, folder, path)


def fill(store, folder, **changed):
    records = json.loads((folder / "records.json").read_bytes())
    for key, fields in records.items():
        store.client.hset(key, mapping=fields | changed)
    return records


@each_route
@pytest.mark.parametrize("folder", each_frozen("redis"))
async def test_a_record_in_redis_opens_whole(old, bridge, store, http, folder, path):
    records = fill(store, folder)
    await assert_goes_on(http, bridge("--store", store.url), old, folder, path)

    await until(lambda: any(store.client.ttl(key) > 0 for key in records))
    (key,) = (key for key in records if store.client.ttl(key) > 0)
    kept = {name: content for name, content in records[key].items() if name not in ("owner", "epoch", "demands")}
    assert {name: store.client.hget(key, name).decode() for name in kept} == kept


async def test_a_record_of_a_newer_version_is_refused_by_name_and_left_alone(old, bridge, store, http):
    folder = FROZEN / "0.1.0/redis"
    before = {key: store.client.hgetall(key) for key in fill(store, folder, version="2")}
    client = resumed(http, bridge("--store", store.url), folder, "/mcp")
    assert "record has version 2, and this bridge reads 1" in (await client.ask(LIST))["error"]["message"]
    assert (await client.send("DELETE")).status == 503
    assert {key: store.client.hgetall(key) for key in before} == before


def server_column(url):
    """How schema 1 names the server that a session was opened with."""
    return hashlib.sha256(ascii((url, False)).encode()).hexdigest()[:32]


@each_route
@pytest.mark.parametrize("folder", each_frozen("sqlite"))
async def test_the_sqlite_file_opens_whole(old, bridge, http, home, folder, path):
    port = free_port()
    (home / STATE).mkdir(parents=True)
    (frozen,) = folder.glob("*.sqlite")
    file = shutil.copyfile(frozen, home / STATE / f"sessions-{port}.sqlite")
    with closing(sqlite3.connect(file)) as database, database:
        values = time.time() + 3600, server_column(old.url), server_column(SERVER_URL)
        assert database.execute("UPDATE sessions SET expires = ?, server = ? WHERE server = ?", values).rowcount == 2
    await assert_goes_on(http, bridge(port=port), old, folder, path)
