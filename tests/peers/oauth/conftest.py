import json
import shlex
import signal
import sys
from pathlib import Path

import pytest

from tests.support.client import until
from tests.support.home import home
from tests.support.issuer import Key
from tests.support.processes import NODE_MODULES, free_port, peer_python, program, unavailable
from tests.support.redis import store

__all__ = ["home", "store"]

HERE = Path(__file__).parent


class Issuer:
    """The real one. The test has its keys too, so that it can sign what the issuer never would."""

    def __init__(self, spawn, file, lifetime):
        self.keys, self.file, port = [Key()], file, free_port()
        self._write_keys()
        self.process = spawn(program("node"), HERE / "issuer.mjs", port, lifetime, file, port=port)
        self.url = self.process.base

    def _write_keys(self):
        self.file.write_text(json.dumps({"keys": [key.jwk(private=True) for key in self.keys]}))

    async def rotate(self):
        """It signs with a key that it has not published before."""
        self.keys.insert(0, Key())
        self._write_keys()
        self.process.signal(signal.SIGHUP)
        await until(lambda: self.process.output.count("keys read") == len(self.keys))

    def grants(self, kind=None):
        lines = [json.loads(line[8:]) for line in self.process.output.splitlines() if line.startswith("granted ")]
        return [each for each in lines if kind in (None, each["grant_type"])]

    @property
    def secrets(self):
        names = ("access_token", "refresh_token", "code", "code_verifier")
        return {
            "hush",
            *(part[name] for each in self.grants() for part in (each, each["spent"]) for name in names if name in part),
        }


@pytest.fixture
def real_issuer(spawn, tmp_path):
    """real_issuer(seconds) gives tokens that last so long."""
    if not (NODE_MODULES / "oidc-provider").exists():
        unavailable("the issuer is not installed: run `make test-node`")
    return lambda lifetime=600: Issuer(spawn, tmp_path / f"keys-{free_port()}.json", lifetime)


@pytest.fixture
def users_server(spawn):
    def users_server(issuer=None):
        port = free_port()
        server = spawn(
            peer_python("1.30.0"), HERE / "users_server.py", port, *([issuer.url] if issuer else []), port=port
        )
        server.url = server.base + "/sse"
        return server

    return users_server


@pytest.fixture
def as_browser():
    """as_browser(name) is a value for BROWSER, which logs in as that user."""
    return lambda name: shlex.join([sys.executable, str(HERE / "person.py"), name]) + " %s"
