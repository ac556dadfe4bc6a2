"""A client of `mcp-sse-bridge stdio`. The fixture `stdio` starts the command."""

import asyncio
import json
import os
from subprocess import PIPE

import pytest

from tests.support.client import ASKABLE, META
from tests.support.processes import COMMAND


def modern(message, revision="2026-07-28", name="modern"):
    meta = {META + "protocolVersion": revision, META + "clientCapabilities": ASKABLE}
    meta[META + "clientInfo"] = {"name": name, "version": "1"}
    return {**message, "params": {**message.get("params", {}), "_meta": meta}}


class Stdio:
    def __init__(self, process):
        self.process = process

    def send(self, *messages):
        lines = [each if isinstance(each, bytes) else json.dumps(each).encode() for each in messages]
        self.process.stdin.write(b"".join(line + b"\n" for line in lines))

    async def next(self):
        return json.loads(await asyncio.wait_for(self.process.stdout.readline(), 30))

    async def ask(self, message):
        self.send(message)
        return await self.response()

    async def response(self):
        while "id" not in (received := await self.next()):
            pass
        return received

    async def logs(self, words):
        await asyncio.wait_for(self.process.stderr.readuntil(words.encode()), 30)

    async def end(self):
        """Its exit status, what else it has written, and its log."""
        self.process.stdin.close()
        rest, log = await asyncio.wait_for(self.process.communicate(), 30)
        assert b"Traceback" not in log
        return self.process.returncode, [json.loads(line) for line in rest.splitlines()], log.decode()


@pytest.fixture
async def stdio(tmp_path):
    started = []

    async def stdio(*args, **env):
        options = {"stdin": PIPE, "stdout": PIPE, "stderr": PIPE, "env": {**os.environ, "HOME": str(tmp_path), **env}}
        started.append(
            await asyncio.create_subprocess_exec(COMMAND, "stdio", *map(str, args), limit=1 << 24, **options)
        )
        return Stdio(started[-1])

    yield stdio
    for process in started:
        if process.returncode is None:
            process.kill()
        await process.communicate()
