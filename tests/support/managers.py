"""Service managers as fixtures: a live systemd, and a scripted launchd that runs the real bridge."""

import json
import os
import plistlib
import re
import shlex
import signal
import socketserver
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from bridge.commands import service
from tests.support.systemd import Systemd, wait_until

SHIM = """
import json, socket, sys
with socket.create_connection(("127.0.0.1", {port})) as line:
    line.sendall(json.dumps(sys.argv[1:]).encode() + b"\\n")
    code, text = json.load(line.makefile())
print(text, file=sys.stderr if code else sys.stdout)
sys.exit(code)
"""


class Launchd:
    """Stands behind `launchctl` on PATH, and runs what the definition says."""

    def __init__(self, home):
        self.home, self.source, self.process, self.enabled = home, "", None, False
        self.unannounced = {}  # variables that reach the bridge without `install` having seen them

    @property
    def running(self):
        return bool(self.process) and self.process.poll() is None

    @property
    def pid(self):
        return self.process.pid if self.running else 0

    def launch(self, words, variables):
        environment = {"HOME": str(self.home), **variables, **self.unannounced}
        with open(self.agent["StandardErrorPath"], "ab") as log:
            self.process = subprocess.Popen(words, env=environment, cwd=self.home, stdout=log, stderr=log)

    def log(self):
        return Path(self.agent["StandardErrorPath"]).read_text()

    def wait_for(self, text, count=1):
        wait_until(lambda: self.log().count(text) >= count)

    def stop(self):
        if self.running:
            self.process.terminate()
            self.process.wait(30)

    @contextmanager
    def behind_launchctl_in(self, folder):
        answer = self.answer

        class Handler(socketserver.StreamRequestHandler):
            def handle(self):
                self.wfile.write(json.dumps(answer(json.loads(self.rfile.readline()))).encode())

        with socketserver.TCPServer(("127.0.0.1", 0), Handler) as server:
            folder.mkdir()
            script = shlex.join([sys.executable, "-IS", "-c", SHIM.format(port=server.server_address[1])])
            (folder / "launchctl").write_text(f'#!/bin/sh\nexec {script} "$@"\n')
            (folder / "launchctl").chmod(0o755)
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            try:
                yield self
            finally:
                server.shutdown()
                self.stop()

    def answer(self, words):
        domain = f"gui/{os.getuid()}"
        match [word.replace(f"{domain}/local.mcp-sse-bridge", "AGENT").replace(domain, "DOMAIN") for word in words]:
            case ["print", "DOMAIN"]:
                pass
            case ["print", "AGENT"] if self.source:
                state = f"pid = {self.process.pid}" if self.running else "last exit code = 0"
                return 0, f"{words[1]} = {{\n\tpath = {self.source}\n\t{state}\n\tx = {{\n\t\tpath = /other\n\t}}\n}}"
            case ["enable", "AGENT"]:
                self.enabled = True
            case ["bootstrap", "DOMAIN", path] if not self.source:
                self.source, self.agent = path, plistlib.loads(Path(path).read_bytes())
                self.launch(self.agent["ProgramArguments"], self.agent["EnvironmentVariables"])
            case ["kill", "SIGHUP", "AGENT"]:
                self.process.send_signal(signal.SIGHUP)
            case ["bootout", "AGENT"]:
                self.stop()
                self.source, self.enabled = "", False
            case _:
                return 113, "Could not find service"
        return 0, ""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """No variable is left that could lead to the real home folder or to the real user's manager."""
    for name in list(os.environ):
        if re.match(r"XDG_|DBUS_|SYSTEMD_|MCPBRIDGE_|OTEL_|SSL_CERT_|(?i:.*_proxy$)", name):
            monkeypatch.delenv(name)
    for name, folder in (("HOME", tmp_path / "home"), ("XDG_RUNTIME_DIR", tmp_path / "run")):
        folder.mkdir(0o700)
        monkeypatch.setenv(name, str(folder))
    return tmp_path / "home"


@pytest.fixture
def systemd(home):
    with Systemd.logged_in() as manager:
        yield manager


@pytest.fixture
def launchd(home, tmp_path, monkeypatch):
    with Launchd(home).behind_launchctl_in(tmp_path / "bin") as scripted:
        monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
        monkeypatch.setattr(service, "_manager", service.Launchd)
        yield scripted


@pytest.fixture(params=[pytest.param("systemd", marks=pytest.mark.systemd), "launchd"])
def manager(request):
    return request.getfixturevalue(request.param)
