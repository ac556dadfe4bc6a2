"""A live systemd user manager, for tests that own-systemd.sh runs."""

import os
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

from tests.support.processes import program, unavailable

UNIT = "mcp-sse-bridge.service"
# The journal learns a line's user unit from this form of path.
_CGROUP = Path("/sys/fs/cgroup/user.slice/user-0.slice/user@0.service")


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"it has not happened within {seconds} s"
        time.sleep(0.05)


class Systemd:
    """For the test's HOME and XDG_RUNTIME_DIR. It has none of the test's other variables, as at a real login."""

    def __init__(self):
        if not os.environ.get("OWN_SYSTEMD"):
            unavailable("needs a systemd of its own: run `make test-systemd`")
        self._systemctl = program("systemctl")
        self._variables = {name: os.environ[name] for name in ("HOME", "XDG_RUNTIME_DIR")}
        self._began = time.time()

    @classmethod
    @contextmanager
    def logged_in(cls):
        manager = cls()
        try:
            manager.log_in()
            yield manager
        finally:
            print(manager.log())
            manager.log_out()

    def log_in(self):
        enter = f'echo $$ >"{_CGROUP}/cgroup.procs" && exec /lib/systemd/systemd --user'
        self._process = subprocess.Popen(["/bin/sh", "-c", enter], env=self._variables, stdin=subprocess.DEVNULL)
        wait_until(lambda: self.ask("is-active", "default.target", check=False) == "active")

    def log_out(self):
        self._process.terminate()
        self._process.wait(90)
        wait_until(lambda: "populated 0" in (_CGROUP / "cgroup.events").read_text())
        for folder, _, _ in os.walk(_CGROUP, topdown=False):
            os.rmdir(folder)
        _CGROUP.mkdir()

    def ask(self, *words, check=True):
        done = subprocess.run([self._systemctl, "--user", *words], env=self._variables, capture_output=True, text=True)
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    def fact(self, name):
        return self.ask("show", "--value", f"--property={name}", UNIT)

    @property
    def pid(self):
        return int(self.fact("MainPID"))

    @property
    def running(self):
        return bool(self.pid)

    @property
    def enabled(self):
        return self.ask("is-enabled", UNIT, check=False) == "enabled"

    @property
    def source(self):
        return self.fact("FragmentPath")

    def log(self):
        words = [program("journalctl"), "--user-unit", "mcp-sse-bridge", "--output=cat", f"--since=@{self._began:.6f}"]
        return subprocess.run(words, capture_output=True, text=True, errors="replace").stdout

    def wait_for(self, text, count=1):
        wait_until(lambda: self.log().count(text) >= count)

    def stop(self):
        self.ask("stop", UNIT)
        assert self.fact("Result") == "success"
