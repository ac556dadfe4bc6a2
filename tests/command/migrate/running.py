"""Runs the installed `migrate`, and reads and writes the files that it works on."""

import asyncio
import json
import subprocess

from tests.support.processes import COMMAND

BRIDGE_FILE = ".config/mcp-sse-bridge/bridge.toml"


async def migrate(*flags):
    return await asyncio.to_thread(subprocess.run, [COMMAND, "migrate", *flags], capture_output=True, text=True)


def files(home):
    return {path: path.read_bytes() for path in home.rglob("*") if path.is_file()}


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def put_docs(path, entry, key="mcpServers"):
    """A client's file with one entry, named docs."""
    return put(path, {key: {"docs": entry}})


def docs(path, key="mcpServers"):
    return json.loads(path.read_text())[key]["docs"]
