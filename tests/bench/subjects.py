"""The processes under measurement."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from tests.support.processes import COMMAND, ROOT, Process, free_port, program, unavailable

HERE, PEERS = Path(__file__).parent, ROOT / ".peers"
INSTALLED = ["npm mcp-proxy", "PyPI mcp-proxy", "FastMCP", "supergateway"]
COMPILED = ["agentgateway", "tbxark mcp-proxy"]  # measured only if the run is given their programs
OTHERS = INSTALLED + COMPILED
FASTMCP = """
import sys
from fastmcp.server.providers.proxy import FastMCPProxy, StatefulProxyClient
proxy = FastMCPProxy(client_factory=StatefulProxyClient(sys.argv[1], mode="legacy").new_stateful)
proxy.run("http", host="127.0.0.1", port=int(sys.argv[2]))
"""


def last_release():
    commit = (HERE / "release.txt").read_text().strip()
    folder = PEERS / f"release-{commit}"
    if not (folder / "ready").exists():
        unavailable(f"release {commit} is not installed: run `make bench` in a git clone that has this commit")
    return folder / "bin/mcp-sse-bridge"


class Subject(Process):
    """Figures cover its children too, except for the CPU of children that are its upstream."""

    runs_its_upstream = False

    def _family(self):
        process = psutil.Process(self.pid)
        return [process, *process.children(recursive=True)]

    def kill(self):
        family = self._family() if self.popen.poll() is None else []  # a child may have left the process group
        super().kill()
        for process in family[1:]:
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def cpu(self):
        seconds = 0
        for process in [self] if self.runs_its_upstream else self._family():
            with suppress(OSError):
                seconds += time.clock_gettime(~process.pid << 3 | 2)  # Linux's CPU clock for a process
        return seconds

    def memory(self):
        return sum(process.memory_info().rss for process in self._family())

    def peak_memory(self):
        return int(Path(f"/proc/{self.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


class StdioSubject(Subject):
    """It serves on its standard input and output, so `start` waits for nothing."""

    def start(self):
        with self.log.open("ab") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log, "bufsize": 0}
            self.popen = subprocess.Popen(self.args, env=self.env, cwd=self.cwd, start_new_session=True, **pipes)
        self.pid = self.popen.pid
        return self


class Lab(ExitStack):
    """Starts processes on loopback, and ends them all on the way out."""

    def __init__(self, short=False, programs=None):
        super().__init__()
        self.short, self.programs = short, programs or {}
        self.others = [*([] if short else INSTALLED), *self.programs]
        self._on_own_core = self._on_other_core = []
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))

    def separate_cores(self):
        """Bridges started from now on get one core, and all else another. Else they preempt each other at random."""
        cores = os.sched_getaffinity(0)
        self.callback(os.sched_setaffinity, 0, cores)
        os.sched_setaffinity(0, {min(cores)})
        self._on_own_core = ["taskset", "--cpu-list", max(cores)]
        self._on_other_core = ["taskset", "--cpu-list", min(cores)]

    def rounds(self, in_full):
        return in_full * 2 // 3 if self.short else in_full

    def spawn(self, port, *args, env=None):
        quiet = {"FASTMCP_CHECK_FOR_UPDATES": "off", "MCP_REMOTE_CONFIG_DIR": str(self.folder)}
        quiet["XDG_STATE_HOME"] = str(self.folder)
        kind, log = Subject if port else StdioSubject, self.folder / f"{port or 'stdio'}.log"
        subject = kind(args, log, port=port, env=quiet | (env or {}), cwd=self.folder).start()
        self.callback(subject.kill)
        return subject

    def server(self, script=HERE / "upstream.py"):
        port = free_port()
        server = self.spawn(port, sys.executable, script, port)
        server.url = server.base + "/sse"
        return server

    def redis(self):
        port = free_port()
        return self.spawn(port, program("redis-server"), "--port", port, "--bind", "127.0.0.1", "--save", "")

    def on_command(self):
        """Our bridge, with the server as a command."""
        subject = self.bridge("ours", None, "--", *self._on_other_core, sys.executable, HERE / "upstream.py", "stdio")
        subject.runs_its_upstream = True
        return subject

    def on_stdio(self, name, url):
        remote = [HERE / "others/node_modules/.bin/mcp-remote", url, "--transport", "sse-only"]
        return self.spawn(None, *self._on_own_core, *{"ours": [COMMAND, "stdio", url], "mcp-remote": remote}[name])

    def agentgateway(self, url):
        port, listeners = free_port(), ("adminAddr", "statsAddr", "readinessAddr")
        config = {name: f"127.0.0.1:{free_port()}" for name in listeners}
        config |= {"enableIpv6": False, "logging": {"level": "warn"}}  # it logs each request at "info"
        text = json.dumps({"config": config, "mcp": {"port": port, "targets": [{"name": "old", "sse": {"host": url}}]}})
        return self.spawn(port, *self._on_own_core, self.programs["agentgateway"], "--config", text)

    def tbxark(self, url):
        """A server's name is the prefix of its path, so the one named "/" is at /mcp."""
        port, file = free_port(), self.folder / "tbxark.json"
        front = {"baseURL": f"http://127.0.0.1:{port}", "addr": f"127.0.0.1:{port}", "type": "streamable-http"}
        front |= {"name": "bench", "version": "1", "options": {"logEnabled": False, "panicIfInvalid": True}}
        file.write_text(json.dumps({"mcpProxy": front, "mcpServers": {"/": {"url": url}}}))
        subject = self.spawn(port, *self._on_own_core, self.programs["tbxark mcp-proxy"], "-config", file)
        deadline = time.monotonic() + 60
        while "All clients initialized" not in subject.output:  # until then it listens, but answers 404
            if subject.popen.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{subject.args} did not connect:\n{subject.output}")
            time.sleep(0.002)
        return subject

    def bridge(self, name, url, *flags, env=None, piped=False):
        if name in COMPILED:
            return self.agentgateway(url) if name == "agentgateway" else self.tbxark(url)
        command = last_release() if name == "release" else COMMAND
        port, proxy, node = free_port(), PEERS / "bench-mcp-proxy/bin/mcp-proxy", HERE / "others/node_modules/.bin"
        remote = [node / "mcp-remote", url, "--transport", "sse-only"]
        gateway = ["node", "--import", ROOT / "tests/peers/interop/loopback.mjs", node / "supergateway"]
        gateway += ["--outputTransport", "streamableHttp", "--stateful", "--logLevel", "none"]
        commands = {
            **dict.fromkeys(("ours", "release"), (command, *([url] if url else []), "--port", port, *flags)),
            "floor": [sys.executable, HERE / "floor.py", url, port],
            "streamed floor": [sys.executable, HERE / "floor.py", url, port, "streamed"],
            "npm mcp-proxy": [node / "mcp-proxy", "--host", "127.0.0.1", "--port", port, "--", *remote],
            "PyPI mcp-proxy": [proxy, "--host", "127.0.0.1", "--port", port, "--", proxy, url],
            "FastMCP": [PEERS / "bench-fastmcp/bin/python", "-c", FASTMCP, url, port],
            "supergateway": [*gateway, "--port", port, "--stdio", shlex.join(map(str, remote))],
        }
        pipeline = ["sh", "-c", '"$@" 2>&1 | cat', "sh"] if piped else []
        return self.spawn(port, *self._on_own_core, *pipeline, *commands[name], env=env)
