"""The `store` fixture, for the conftest of any folder that needs it."""

import pytest
import redis

from tests.support.processes import free_port, program

PASSWORD = "hushStore"


@pytest.fixture
def store(spawn, tmp_path):
    """A real Redis that keeps nothing when it stops. `.client` talks to it."""
    port = free_port()
    options = ["--port", port, "--bind", "127.0.0.1", "--save", "", "--requirepass", PASSWORD]
    process = spawn(program("redis-server"), *options, port=port, cwd=tmp_path)
    process.url = f"redis://:{PASSWORD}@127.0.0.1:{port}"
    with redis.Redis.from_url(process.url) as process.client:
        yield process
