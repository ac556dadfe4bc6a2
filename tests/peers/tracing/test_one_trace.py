"""A real client, the installed command and a real server all export to otel-tui.

That program is the OpenTelemetry Collector's OTLP receiver with a terminal viewer, so the test reads its screen.
"""

import asyncio
import os
import pty
import re
import subprocess
import sys
import termios
from contextlib import suppress

import pyte
import pytest

from tests.support.client import own_url, until
from tests.support.processes import ROOT, free_port, unavailable

PEER = ROOT / "tests/peers/tracing/peer.py"
PROGRAM = ROOT / ".peers/otel-tui/bin/otel-tui"
ROWS, COLUMNS = 50, 240


class Viewer:
    def __init__(self, terminal):
        self.terminal = terminal
        self.ports = {"http/protobuf": free_port(), "grpc": free_port()}
        self._screen = pyte.Screen(COLUMNS, ROWS)
        self._stream = pyte.ByteStream(self._screen)

    def variables(self, protocol="http/protobuf"):
        endpoint = f"http://127.0.0.1:{self.ports[protocol]}"
        return {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "OTEL_EXPORTER_OTLP_PROTOCOL": protocol}

    def read(self):
        self._stream.feed(os.read(self.terminal, 65536))

    def press(self, keys):
        os.write(self.terminal, keys.encode())

    @property
    def text(self):
        return "\n".join(self._screen.display)

    async def shows(self, pattern):
        with suppress(TimeoutError):
            await until(lambda: re.search(pattern, self.text, re.DOTALL))
        found = re.search(pattern, self.text, re.DOTALL)
        assert found, f"{pattern} is not in\n{self.text}"
        return found


@pytest.fixture
async def viewer():
    if not PROGRAM.exists():
        unavailable("otel-tui is not installed: see .ci/run")
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (ROWS, COLUMNS))
    viewer = Viewer(ours)
    http, grpc = map(str, viewer.ports.values())
    flags = ["--host", "127.0.0.1", "--http", http, "--grpc", grpc, "--disable-internal-metrics"]
    env = {"PATH": os.environ["PATH"], "TERM": "xterm", "LANG": "C.UTF-8"}
    process = subprocess.Popen(
        ["setsid", "--ctty", PROGRAM, *flags], stdin=theirs, stdout=theirs, stderr=theirs, env=env
    )
    asyncio.get_running_loop().add_reader(ours, viewer.read)
    yield viewer
    asyncio.get_running_loop().remove_reader(ours)
    process.kill()
    process.wait()
    os.close(ours)
    os.close(theirs)


@pytest.mark.parametrize(
    ("mode", "revision", "protocol"), [("legacy", "2025-11-25", "http/protobuf"), ("2026-07-28", "2026-07-28", "grpc")]
)
async def test_one_trace_spans_client_bridge_and_server(viewer, spawn, bridge, mode, revision, protocol):
    await viewer.shows("Service Name")
    port = free_port()
    env = viewer.variables()
    server = spawn(sys.executable, PEER, "server", port, port=port, env={**env, "OTEL_SERVICE_NAME": "old-server"})
    between = bridge(server.base + "/sse", env=viewer.variables(protocol))
    url = between.url if mode == "legacy" else own_url(between.url)
    client = spawn(sys.executable, PEER, "client", url, mode, env={**env, "OTEL_SERVICE_NAME": "new-client"})
    await until(lambda: client.popen.poll() is not None, 60)
    assert f"revision {revision}" in client.output
    assert await asyncio.to_thread(between.stop) == 0  # which exports what it holds

    for service in "new-client", "mcp-sse-bridge", "old-server":
        await viewer.shows(rf"{service} [^\n]* tools/call add")
    viewer.press("/MCP send tools/call\r\r")  # find the client's span, and open its trace
    await viewer.shows("Trace Timeline")
    trace, parent = r"\w{32}", ""
    chain = [
        ("new-client", "Client"),
        ("mcp-sse-bridge", "Server"),
        ("mcp-sse-bridge", "Client"),
        ("old-server", "Server"),
    ]
    for service, kind in chain:
        details = rf"{service} \(({trace})\).*─span id: (\w{{16}}).*─parent span id: {parent} .*─kind: {kind} "
        trace, parent = (await viewer.shows(details)).groups()
        viewer.press("j")  # the next span
