import socket

import pytest
from aiohttp.test_utils import TestServer

from tests.peers.clients.programs import HERE
from tests.support.processes import free_port, peer_python, unavailable
from tests.support.redis import store

__all__ = ["store"]


@pytest.fixture(autouse=True)
def loopback_only():
    """These programs call their vendors when they can, so none starts where there is a network."""
    others = [name for _, name in socket.if_nameindex() if name != "lo"]
    if others:
        unavailable(f"the real clients must reach only loopback, not {', '.join(others)}: run `make test-clients`")


@pytest.fixture
def server(spawn):
    """The old server. `.connections()` gives how many it has seen open, and how many close."""
    port = free_port()
    server = spawn(peer_python("1.30.0"), HERE / "server.py", port, port=port)
    server.url = server.base + "/sse"
    server.connections = lambda: tuple(server.output.count(f"A connection {verb}") for verb in ("opened", "closed"))
    return server


@pytest.fixture
async def launch(tmp_path):
    """launch(Program, url, **options) starts a client, and returns once it first asks its model, or has ended."""
    started = []

    async def launch(kind, url, **options):
        client = kind(tmp_path / f"client-{len(started)}", url, **options)
        model = TestServer(client.model.app)
        started.append((client, model))
        await model.start_server(shutdown_timeout=0.1)
        await client.start(f"http://127.0.0.1:{model.port}")
        await client.next_turn()
        return client

    yield launch
    for client, model in started:
        await client.kill()
        await model.close()
        if client.process:
            print(f"--- {type(client).__name__} at {client.url}\n{client.output[-4000:]}")
