import pytest
import redis

from tests.deploy.nginx import start_nginx
from tests.support.processes import ROOT, free_port, program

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


@pytest.fixture
def replicas(store, bridge):
    started = []

    def replicas(count, url, *flags):
        started.extend(bridge(url, "--store", store.url, *flags) for _ in range(count))
        return started[-count:]

    yield replicas
    assert not any(PASSWORD in process.output for process in started)


@pytest.fixture
def balance(spawn, tmp_path):
    """balance(three replicas) starts a real nginx with the shipped snippet."""

    def balance(three):
        addresses = {f"bridge-{number}:3000": f"127.0.0.1:{each.port}" for number, each in enumerate(three, 1)}
        return start_nginx(spawn, tmp_path, ROOT / "config/nginx-replicas.conf", addresses)

    return balance
