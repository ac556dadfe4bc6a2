"""Real strict clients refuse each known fault when they meet it directly, and take it through the bridge."""

import asyncio
import json
import sys
from contextlib import asynccontextmanager

import pytest

from bridge.wire import revisions
from tests.peers.interop.peers import HERE, PATIENCE
from tests.pure.wire.faults import FAULTS, GREETING, PROGRESS, TOOLS, envelope, is_response
from tests.support.client import own_url
from tests.support.processes import program
from tests.support.scripted import Scripted


class Faulty(Scripted):
    """Sends its `fault` once, at the first chance, and is otherwise sound."""

    fault = None

    async def handle(self, peer, message):
        method, fault = message.get("method"), self.fault
        if method is None:
            await peer.send(
                id=self.call["id"],
                **({"result": {"content": []}} if "result" in message else {"error": message["error"]}),
            )
        elif fault and method == trigger(fault):
            self.fault, self.call, self.called = None, message, peer
            sent = envelope(fault, fault.sent, message["id"] if is_response(fault) else "question")
            if fault.method == PROGRESS:
                sent["params"] = {**sent["params"], "progressToken": message["params"]["_meta"]["progressToken"]}
            await peer.write(self.frame(json.dumps(sent).encode()))
        elif "id" in message:
            sound = {"initialize": GREETING, "tools/list": TOOLS["result"], "prompts/list": {"prompts": []}}
            await peer.reply(message, sound.get(method))

    async def end_call(self):
        await self.called.reply(self.call, {"content": []})


@pytest.fixture
async def old():
    server = await Faulty().start()
    yield server
    await server.stop()


def trigger(fault):
    return fault.method if is_response(fault) else "tools/call"


class Strict:
    def __init__(self, process, server):
        self.process, self.server = process, server

    def send(self, *line):
        self.process.stdin.write(json.dumps(line).encode() + b"\n")

    async def next(self):
        return json.loads(await asyncio.wait_for(self.process.stdout.readline(), PATIENCE))

    async def connect(self, url):
        self.send("initialize", url)
        assert await self.next() == ["result", None]

    async def complaint(self, fault, url):
        """What the client made of a fault, or None if it took it for what it means."""
        self.server.fault = fault
        self.send(trigger(fault), *[url] * (fault.method == "initialize"))
        if not is_response(fault):
            if (said := await self.next()) != ["took", fault.method]:
                return said
            if fault.method.startswith("notifications/"):
                await self.server.end_call()
        said, error = await self.next(), fault.meant.get("error")
        expected = ["error", {"code": error["code"], "message": error["message"]}] if error else ["result", None]
        return None if said == expected else said


@asynccontextmanager
async def start(name, mode, server):
    language, major = name.split("-")
    python = language == "python"
    command = (
        [sys.executable, HERE / "strict_client.py"] if python else [program("node"), HERE / "strict_client.mjs", major]
    )
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(*command, mode, stdin=pipe, stdout=pipe, limit=1 << 20)
    try:
        yield Strict(process, server)
    finally:
        if process.returncode is None:
            process.kill()
        await process.communicate()


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("python-2", "session"),
        ("python-2", revisions.STATELESS),
        pytest.param("typescript-1", "session", marks=pytest.mark.node),
        pytest.param("typescript-2", "session", marks=pytest.mark.node),
        pytest.param("typescript-2", revisions.STATELESS, marks=pytest.mark.node),
    ],
)
async def test_every_mended_message_is_accepted(old, embed, tmp_path, name, mode):
    faults = [fault for fault in FAULTS if mode == "session" or fault.method not in revisions.REMOVED - {"initialize"}]

    async def new_bridge():
        url = (await embed(state_dir=str(tmp_path))).url
        return url if mode == "session" else own_url(url)

    async with start(name, mode, old) as client:
        url = await new_bridge()
        await client.connect(url)
        for fault in sorted(faults, key=lambda fault: fault.method == "initialize"):
            if fault.method != "initialize":
                assert await client.complaint(fault, url) is None, fault
            else:
                # A new bridge, since one that knows the server need not greet it again.
                assert await client.complaint(fault, await new_bridge()) is None, fault
                if old.fault:  # a client that is pinned to a revision connects without a word
                    client.send("tools/list")
                    assert await client.next() == ["result", None], fault
            assert old.fault is None, fault


@pytest.mark.node
async def test_every_fault_is_refused_without_the_bridge(old):
    accepted = FAULTS
    for name in ("typescript-1", "python-2"):
        faults, accepted = accepted, []
        async with start(name, "sse", old) as client:
            for fault in faults:
                await client.connect(old.url)
                if await client.complaint(fault, old.url) is None:
                    accepted.append(fault)
    assert accepted == []
