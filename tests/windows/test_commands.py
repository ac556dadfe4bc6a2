"""Serving, `check`, `stdio`, Ctrl-C, the file of sessions and a command as the upstream."""

import asyncio
import json
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

import mcp
import psutil
import pytest

from tests.support.client import Client, hello, tool, until
from tests.support.processes import COMMAND, free_port

# Without the virtual environment's launcher, which would end the server by itself.
CHILD = str(Path(sys.base_prefix, "python.exe")), "-IS", str(Path(__file__).with_name("child.py"))
PRESS = """
import ctypes, sys
kernel = ctypes.windll.kernel32
kernel.FreeConsole()
assert kernel.AttachConsole(int(sys.argv[1]))
kernel.SetConsoleCtrlHandler(None, True)
assert kernel.GenerateConsoleCtrlEvent(0, 0)
"""


async def press_ctrl_c(process):
    """On the console that it has to itself."""
    await asyncio.to_thread(subprocess.run, [CHILD[0], "-IS", "-c", PRESS, str(process.pid)], capture_output=True)


def alive(pids):
    return set(pids) & set(psutil.pids())


@pytest.mark.parametrize("front", ["http", "stdio"])
async def test_the_python_sdk_calls_a_tool(front, old, bridge):
    async def list_tools(request, peer, message):
        if message.get("method") == "tools/list":
            await peer.reply(message, {"tools": [{"name": "echo", "inputSchema": {"type": "object"}}]})

    old.on_post = list_tools
    text = "é中\r\n\x1a" * 50_000  # a stream in text mode would change or stop at these
    stdio = mcp.StdioServerParameters(command=COMMAND, args=["stdio", old.url])
    async with mcp.Client(bridge(old.url).url if front == "http" else stdio) as client:
        result = await client.call_tool("echo", {"content": [{"type": "text", "text": text}]})
    assert result.content[0].text == text
    await until(lambda: front == "http" or not old.open_peers)


async def test_stdio_ends_with_its_input(old):
    options = {"input": json.dumps(hello()).encode() + b"\n", "capture_output": True, "timeout": 120}
    done = await asyncio.to_thread(subprocess.run, [COMMAND, "stdio", old.url], **options)
    assert (done.returncode, b"scripted" in done.stdout, b"\r" in done.stdout) == (0, True, False)


async def test_check_names_what_it_finds(old, run):
    old.capabilities = {"中": {}}  # which a pipe's code page lacks
    assert "scripted 1" in await run("check", old.url)
    assert "refused" in await run("check", f"http://127.0.0.1:{free_port()}/sse", status=1)


async def test_a_busy_port_is_named(old, run):
    said = await run(old.url, "--port", old.port, status=2)
    assert ("Choose another with --port" in said, "Unknown error" in said) == (True, False)


async def test_ctrl_c_lets_a_call_finish_and_its_session_outlives_the_restart(old, bridge, http):
    process = bridge(old.url)
    client = await Client(http, process.url).initialize()
    call = asyncio.create_task(client.ask(tool("slow")))
    peer, message = await old.next()
    await press_ctrl_c(process)
    await until(lambda: "draining" in process.output)
    await peer.reply(message, {"done": True})
    assert (await call)["result"] == {"done": True}
    assert await asyncio.to_thread(process.popen.wait, 60) == 0

    bridge(old.url, port=process.port)
    await client.is_told_of_lost_state()
    assert await client.result("echo", {"a": 1}) == {"a": 1}


async def test_the_port_stays_open_when_clients_reset(old, bridge, http):
    process = bridge(old.url)
    for _ in range(200):
        with socket.create_connection(("127.0.0.1", process.port)) as rude:
            rude.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("HH", 1, 0))
    await Client(http, process.url).initialize()


@pytest.mark.parametrize("named", ["server", "./in here/server"])
async def test_a_batch_file_gets_its_words_as_they_are(named, bridge, http):
    folder = Path("in here").absolute()
    folder.mkdir()
    (folder / "server").write_text("#!/bin/sh\n")  # as npm puts one beside each .cmd
    (folder / "server.cmd").write_text(f"@echo off\n{subprocess.list2cmdline(CHILD)} %*\n")
    Path("server.cmd").write_text("@exit 1\n")  # the current folder may be a stranger's
    # No % is among them, because Wine's cmd.exe, unlike that of Windows, expands the result of an expansion.
    words = ["-y", "@scope/name", "http://x.example/?a=1&b=2|^", "two  words", "", "C:\\a b\\", '{"a": "b&c"}']
    process = bridge("--", named, *words, env={"PATH": f"{folder};{os.environ['PATH']}"})
    assert (await (await Client(http, process.url).initialize()).result("about"))["arguments"] == words


@pytest.mark.parametrize("end", ["session", "ctrl-c", "kill"])
async def test_a_command_ends_with_all_that_it_has_started(end, bridge, http):
    Path("server.cmd").write_text(f"@{subprocess.list2cmdline(CHILD)}\n")
    process = bridge("--", "./server.cmd")
    client = await Client(http, process.url).initialize()
    pids = (await client.result("about"))["pids"]
    assert len(alive(pids)) == 2
    if end == "session":
        await client.send("DELETE")
    elif end == "ctrl-c":
        await press_ctrl_c(process)
        assert await asyncio.to_thread(process.popen.wait, 60) == 0
    else:
        process.kill()
    await until(lambda: not alive(pids))
