"""Local clients of 2026-07-28 are told apart by their processes, as the operating system knows them."""

import asyncio
import json
import resource
import socket
import sys
import threading
from contextlib import ExitStack
from pathlib import Path
from subprocess import PIPE

import psutil
import pytest

from bridge.runtime import sockets
from tests.support.client import Modern, reason, request, tool, until
from tests.support.processes import free_port, program

pytestmark = pytest.mark.command
DISCOVER = request("server/discover")


async def run_clients(port, number, calls):
    command = sys.executable, "-IS", Path(__file__).with_name("local_client.py"), str(port), str(calls)
    clients = [await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE) for _ in range(number)]
    return [
        output.decode().strip() for output, _ in await asyncio.gather(*(each.communicate(b"go") for each in clients))
    ]


async def left_nothing(old, bridge):
    processes, mount = bridge.bridge.processes, bridge.mount
    await until(lambda: not (old.open_peers or processes.watched or processes.holders))
    return not (mount.registry.sessions or mount.pool.groups or mount.local_clients.by_process)


@pytest.mark.load
async def test_200_at_once_among_5000_sockets(old, embed):
    bridge = await embed()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        for _ in range(2500):
            stack.enter_context(socket.create_connection(listener.getsockname()))
            stack.enter_context(listener.accept()[0])
        assert await run_clients(bridge.settings.port, 200, 3) == ["1 2 3"] * 200
    assert (len(old.peers), await left_nothing(old, bridge)) == (200, True)


async def test_where_only_single_processes_can_be_asked(old, embed, monkeypatch):
    def as_on_macos(kind):
        raise psutil.AccessDenied

    monkeypatch.setattr(psutil, "net_connections", as_on_macos)
    bridge = await embed()
    assert await run_clients(bridge.settings.port, 6, 2) == ["1 2"] * 6
    assert await left_nothing(old, bridge)


async def test_a_process_that_cannot_be_found_uses_the_pool(embed, monkeypatch):
    """The system names no process for another user's socket."""
    listed = psutil.net_connections
    monkeypatch.setattr(psutil, "net_connections", lambda kind: [each._replace(pid=None) for each in listed(kind)])
    port = (await embed()).settings.port
    assert [await run_clients(port, 1, 2) for _ in range(2)] == [["1 2"], ["3 4"]]


async def test_a_forking_forwarders_clients_use_the_pool(embed, spawn):
    port, target = free_port(), (await embed()).settings.port
    spawn(program("socat"), f"TCP-LISTEN:{port},bind=127.0.0.1,fork,reuseaddr", f"TCP:127.0.0.1:{target}", port=port)
    assert [await run_clients(port, 1, 2) for _ in range(2)] == [["1 2"], ["3 4"]]


async def test_a_forking_forwarders_client_keeps_its_state_from_one_socket_to_the_next(embed, spawn, http):
    port, target = free_port(), (await embed()).settings.port
    spawn(program("socat"), f"TCP-LISTEN:{port},bind=127.0.0.1,fork,reuseaddr", f"TCP:127.0.0.1:{target}", port=port)
    client = Modern(http, f"http://127.0.0.1:{port}/mcp")
    await client.ask(DISCOVER)
    counts = [(await client.ask(tool("count"), {"Connection": "close"}))["result"]["count"] for _ in range(3)]
    assert counts == [1, 2, 3]


@pytest.mark.parametrize(("jar", "counts"), [(False, [1, 2, 3, 4]), (True, [1, 2, 1, 2])])
async def test_a_script_of_curl_calls(embed, tmp_path, jar, counts):
    bridge, got = await embed(), []

    async def curl(message, cookies):
        body = json.dumps({**message, "params": {**message.get("params", {}), "_meta": bridge.modern().meta}})
        headers = "MCP-Protocol-Version: 2026-07-28", f"Mcp-Method: {message['method']}", "Mcp-Name: count"
        options = [*(f"-H{header}" for header in headers), *(["-b", cookies, "-c", cookies] if jar else [])]
        process = await asyncio.create_subprocess_exec(
            program("curl"), "-s", *options, "-d", body, bridge.url, stdout=PIPE
        )
        return json.loads((await process.communicate())[0])["result"]

    for run in ("first", "second"):
        await curl(DISCOVER, tmp_path / run)
        await until(lambda: not bridge.bridge.processes.watched)
        got += [(await curl(tool("count"), tmp_path / run))["count"] for _ in range(2)]
    assert got == counts


@pytest.mark.parametrize(
    ("settings", "headers"),
    [
        ({}, {"X-Forwarded-For": "192.0.2.1"}),
        ({"sessions": "prefer"}, {}),
        ({"sharing": "all"}, {}),
        ({"sharing": "none"}, {}),
    ],
)
async def test_nothing_is_looked_up_where_it_cannot_matter(embed, settings, headers):
    bridge = await embed(**settings)
    await bridge.modern(headers).ask(DISCOVER)
    await bridge.modern(headers).result("count")
    await (await bridge.session()).result("count")
    assert bridge.bridge.processes.holders == {}


async def test_only_the_request_that_needs_a_look_up_waits_for_it(embed, monkeypatch):
    bridge, go_on, holders = await embed(), threading.Event(), sockets.holders
    session = await bridge.session()
    client = bridge.modern({"Connection": "close"})
    await client.ask(DISCOVER)
    await client.result("count")
    monkeypatch.setattr(sockets, "holders", lambda *arguments: go_on.wait(60) and holders(*arguments))
    waiting = asyncio.create_task(client.result("count"))
    try:
        for count in range(1, 20):
            assert await session.result("count") == {"count": count}
            assert (await bridge.modern(name="never discovered").result("count"))["count"] == count
        assert not waiting.done()
    finally:
        go_on.set()
    assert (await waiting)["count"] == 2


async def test_a_look_up_that_fails_for_a_moment_does_not_send_a_known_client_to_the_pool(embed, monkeypatch):
    def out_of_files(*_):
        raise OSError(24, "Too many open files")

    client = (await embed()).modern({"Connection": "close"})
    await client.ask(DISCOVER)
    await client.result("count")
    with monkeypatch.context() as patch:
        patch.setattr(psutil.Process, "net_connections", out_of_files)
        assert reason(await client.ask(tool("count"))) == "at_capacity"
    assert (await client.result("count"))["count"] == 2


async def test_where_no_process_can_be_looked_up_clients_use_the_pool(embed, monkeypatch):
    monkeypatch.setattr(psutil, "net_connections", lambda kind: 1 / 0)
    port = (await embed()).settings.port
    assert [await run_clients(port, 1, 2) for _ in range(2)] == [["1 2"], ["3 4"]]


def test_a_fork_that_has_inherited_a_socket_is_not_its_holder(spawn):
    forks = "import os, socket, sys, time; s = socket.create_connection(('127.0.0.1', sys.argv[1])); "
    forks += "os.fork() or s.send(b'forked'); time.sleep(60)"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = spawn(sys.executable, "-c", forks, listener.getsockname()[1])
        with listener.accept()[0] as accepted:
            accepted.recv(1)
            (found,) = sockets.holders({(accepted.getpeername(), accepted.getsockname())}, []).values()
    assert found.pid == client.pid
