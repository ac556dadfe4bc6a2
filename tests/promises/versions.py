"""Runs a release and the working tree in the same way, and compares what they say.

To add a release, put its commit on a new last line of releases.txt.
"""

import asyncio
import json
import subprocess
from pathlib import Path

from tests.support.processes import ROOT, free_port, unavailable

HERE = Path(__file__).parent
RELEASES = (HERE / "releases.txt").read_text().split()


def installed(commit):
    """The folder of a release's environment. Its files are in `source/` there."""
    folder = ROOT / f".peers/release-{commit}"
    if not (folder / "ready").exists():
        unavailable(f"release {commit} is not installed: run `make test` in a git clone that has this commit")
    return folder


class Version:
    """One installation of the bridge, reached only through processes of its own."""

    def __init__(self, python, spawn):
        self.python, self.command, self.spawn = python, python.with_name("mcp-sse-bridge"), spawn

    def serve(self, *args):
        port = free_port()
        process = self.spawn(self.command, *args, "--port", port, port=port)
        process.url = process.base + "/mcp"
        return process

    async def run(self, *args, status=0):
        """The output of a command that must end with `status`."""
        return await _output([self.command, *args], status)

    async def ask(self, question, *args):
        """Calls a function of probe.py. With -I, neither the current folder nor PYTHONPATH can supply `bridge`."""
        return json.loads(await _output([self.python, "-I", HERE / "probe.py", question], 0, json.dumps(args)))


async def _output(args, status, given=""):
    done = await asyncio.to_thread(subprocess.run, args, input=given, capture_output=True, encoding="utf-8", timeout=60)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


def assert_kept(promised, offered):
    """A dictionary may have gained keys, at any depth. All else must be equal."""
    assert promised
    broken = list(_differences(promised, offered, ""))
    assert not broken, "\n".join(broken[:30])


def _differences(promised, offered, path):
    if isinstance(promised, dict) and isinstance(offered, dict):
        for key, content in promised.items():
            if key in offered:
                yield from _differences(content, offered[key], f"{path}[{key}]")
            else:
                yield f"{path}[{key}] is gone"
    elif promised != offered:
        yield f"{path} was {promised!r:.200}, and is {offered!r:.200}"
