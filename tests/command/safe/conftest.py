import signal

import pytest

from tests.support.client import until
from tests.support.nginx import start_nginx
from tests.support.redis import store
from tests.support.scripted import Scripted

__all__ = ["store"]


@pytest.fixture
async def vendor():
    """A second old server."""
    server = await Scripted().start()
    yield server
    await server.stop()


@pytest.fixture
def serve(bridge, tmp_path):
    """serve(text) runs the bridge on that file. `await process.reload(text)` returns what it logged."""
    file = tmp_path / "bridge.toml"

    def serve(text):
        async def reload(text):
            file.write_text(text)
            before = len(process.output)
            process.signal(signal.SIGHUP)
            await until(lambda: "] reload" in process.output[before:])
            return process.output[before:]

        file.write_text(text)
        process = bridge("--config", file)
        process.reload = reload
        return process

    return serve


@pytest.fixture
def nginx(spawn, tmp_path):
    """nginx(process) puts a real one before it, with nothing but `proxy_pass` and the directives given."""

    def nginx(process, directives=""):
        snippet = tmp_path / "bare.conf"
        snippet.write_text(f"server {{ listen 80; location / {{ proxy_pass {process.base}; {directives} }} }}")
        return start_nginx(spawn, tmp_path, snippet, {})

    return nginx
