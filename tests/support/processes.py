"""Real processes for tests: started on loopback, and ended by id."""

import asyncio
import itertools
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).resolve().parents[2]
WINDOWS = sys.platform == "win32"
COMMAND = str(Path(sys.executable).with_name("mcp-sse-bridge.exe" if WINDOWS else "mcp-sse-bridge"))
NODE_MODULES = ROOT / "tests/peers/node/node_modules"

# Below the ephemeral range, so that no outgoing socket takes a port while its server restarts. Each process of a
# parallel run has a share of its own, and begins elsewhere in it than another run would.
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_WORKERS = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
_PORTS = range(20000 + _WORKER % _WORKERS, 32000, _WORKERS)
_ports = itertools.islice(itertools.cycle(_PORTS), os.getpid() * 97 % len(_PORTS), None)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def terminate_until_gone(pid):
    """Sends SIGTERM so often that one comes at each step of the exit."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        async with asyncio.timeout(30):
            while not has_ended(process):
                process.terminate()
                await asyncio.sleep(0.0001)


def free_port():
    for port in itertools.islice(_ports, len(_PORTS)):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise RuntimeError("no free port")


def unavailable(reason):
    """Skip the test, except in CI, where nothing may be skipped."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def program(name):
    path = shutil.which(name, path=os.environ["PATH"] + os.pathsep + "/usr/sbin")
    return path or unavailable(f"{name} is not installed")


def peer_python(version):
    """The interpreter that has `mcp==version`."""
    path = ROOT / f".peers/mcp-{version}/bin/python"
    return str(path) if path.exists() else unavailable(f"no environment for mcp {version}: run `make test`")


class Process:
    """A child whose output goes to a file. With `port`, `start` returns once it listens there."""

    def __init__(self, args, log, port=None, env=None, cwd=None):
        self.args = [str(arg) for arg in args]
        self.log, self.port, self.cwd = Path(log), port, cwd
        self.env = {**os.environ, "PYTHONUNBUFFERED": "1", **(env or {})}
        self.base = f"http://127.0.0.1:{port}"

    def start(self):
        with self.log.open("ab") as log:
            self.popen = subprocess.Popen(
                self.args,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self.env,
                cwd=self.cwd,
                start_new_session=True,
                creationflags=subprocess.CREATE_NO_WINDOW if WINDOWS else 0,  # a console of its own
            )
        self.pid = self.popen.pid
        deadline = time.monotonic() + 60
        while self.port and not self._listens():
            if self.popen.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"{self.args} did not start:\n{self.output}")
            time.sleep(0.02)
        return self

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def signal(self, number):
        self.popen.send_signal(number)

    def stop(self, timeout=40):
        """SIGTERM, then the exit status."""
        self.popen.terminate()
        return self.popen.wait(timeout)

    def kill(self):
        if WINDOWS:
            self.popen.kill()
        elif self.popen.poll() is None:
            os.killpg(self.pid, signal.SIGKILL)
        self.popen.wait()
