"""Real SDK servers and clients, each in a process of its own."""

import asyncio
import itertools
import json
import sys
from collections import defaultdict
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from tests.support.client import after_the_refusals
from tests.support.processes import NODE_MODULES, free_port, peer_python, program

HERE = Path(__file__).parent
PATIENCE = 40  # Only turns a hang into a failure that says what was awaited.
NOTE = "note://today"
SESSION, MODERN = "2025-11-25", "2026-07-28"
NOT_RUN = "failed: Not run: the connection to the server was replaced"
LOG, UPDATED = "notifications/message", "notifications/resources/updated"

PYTHON_SERVERS = ["1.2.0", "1.10.1", "1.30.0"]
CLIENTS = [
    "python-1",
    "python-2",
    pytest.param("typescript-1", marks=pytest.mark.node),
    pytest.param("typescript-2", marks=pytest.mark.node),
]


def start_server(spawn, name):
    """Start an SSE-only server: "everything", or a version of the Python SDK. `.url` is its /sse."""
    port = free_port()
    if name == "everything":
        script = NODE_MODULES / "@modelcontextprotocol/server-everything/dist/index.js"
        preload = (HERE / "loopback.mjs").as_uri()
        server = spawn(program("node"), "--import", preload, script, "sse", port=port, env={"PORT": str(port)})
    else:
        server = spawn(peer_python(name), HERE / "sse_server.py", port, port=port)
    server.url = server.base + "/sse"
    return server


class CallError(Exception):
    """What the SDK raised: `code`, `message` and `data`, where it had them."""

    def __init__(self, error):
        super().__init__(error)
        self.code, self.message, self.data = error.get("code"), error["message"], error.get("data")


class Client:
    """Drives client.py or client.mjs, which answer sampling with "Paris" and elicitation with "Ada"."""

    patience = PATIENCE

    def __init__(self, process):
        self.process, self.ids, self.seen = process, itertools.count(1), defaultdict(list)

    def send(self, operation, *arguments):
        """Start an operation, and return its id for `result` or "cancel"."""
        id = next(self.ids)
        self.process.stdin.write(json.dumps([id, operation, *arguments]).encode() + b"\n")
        return id

    async def next(self, kind):
        """The next "progress", "sampling", "elicitation", "roots", "listened" or notification method."""
        try:
            async with asyncio.timeout(self.patience):
                while not self.seen[kind]:
                    line = await self.process.stdout.readline()
                    assert line, f"the client ended before {kind!r}, with {dict(self.seen)}"
                    arrived, value = json.loads(line)
                    self.seen[arrived].append(value)
        except TimeoutError:
            pytest.fail(f"the client never saw {kind!r}, only {dict(self.seen)}")
        return self.seen[kind].pop(0)

    async def take(self, kind, count):
        return [await self.next(kind) for _ in range(count)]

    async def result(self, id):
        reply = await self.next(id)
        if "error" in reply:
            raise CallError(reply["error"])
        return reply["result"]

    async def do(self, operation, *arguments):
        return await self.result(self.send(operation, *arguments))

    async def call(self, name, **arguments):
        """The text of a tool's result, after "failed: " if it has `isError`."""
        return await self.do("call", name, arguments)

    async def is_told_of_lost_state(self):
        """Afterwards its tool calls run again."""
        assert (await self.call("count")).startswith(NOT_RUN)
        await after_the_refusals()

    async def start_waiting(self):
        """Call the tool `wait` of sse_server.py, and return the call's id once it runs."""
        call = self.send("call", "wait", {})
        assert await self.next("progress") == [1, 2]
        return call

    async def cancel_a_call(self):
        call = await self.start_waiting()
        await self.do("cancel", call)
        with pytest.raises(CallError, match=r"(?i)cancel"):
            await self.result(call)


@asynccontextmanager
async def connect(name, url, mode="session", roots=True):
    """Connect one of CLIENTS. `.revision` is the revision that it settled on.

    The mode is "session" or "sse" (the old transport). The 2.x clients also take a revision to pin,
    and "default" (Python) or "auto" (TypeScript) to negotiate one. If TypeScript's cannot connect, it is a CallError.
    """
    language, major = name.split("-")
    if language == "python":
        command = [peer_python("1.30.0") if major == "1" else sys.executable, HERE / "client.py"]
    else:
        command = [program("node"), HERE / "client.mjs", major]
    pipe, flags = asyncio.subprocess.PIPE, ["roots"] if roots else []
    process = await asyncio.create_subprocess_exec(*command, mode, url, *flags, stdin=pipe, stdout=pipe)
    try:
        client = Client(process)
        client.revision = await client.result("connected")
        yield client
        process.stdin.close()
        await asyncio.wait_for(process.communicate(), PATIENCE)
        assert process.returncode == 0
    finally:
        if process.returncode is None:
            process.kill()
            await process.communicate()
