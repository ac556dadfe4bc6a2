"""What a balancer needs of the bridge: its probes, its shutdown and its name."""

import asyncio
import signal
import time

import pytest

from tests.support.client import Client, Modern, until
from tests.support.redis import store

__all__ = ["store"]


async def status_of(process, head):
    reader, writer = await asyncio.open_connection("127.0.0.1", process.port)
    writer.write(head.encode() + b"\r\n\r\n")
    status = int((await reader.readline()).split()[1])
    writer.close()
    return status


async def test_probes_answer_each_balancers_check_and_nothing_else_does(old, bridge):
    process = bridge(old.url)
    expected = {
        "GET /ready/self HTTP/1.0": 200,
        "GET /health HTTP/1.0": 200,
        "HEAD /ready HTTP/1.0": 200,
        "OPTIONS /ready/self HTTP/1.0": 200,
        "OPTIONS / HTTP/1.0": 200,
        "GET /ready/self HTTP/1.1\r\nHost: replicas": 200,
        "GET /health HTTP/1.0\r\nOrigin: https://elsewhere.example": 403,
        "GET /sessions HTTP/1.0": 403,
        "GET /metrics HTTP/1.1\r\nHost: replicas": 403,
        "POST /mcp HTTP/1.0": 403,
    }
    assert {head: await status_of(process, head) for head in expected} == expected


async def test_a_lone_bridge_serves_new_clients_while_its_probes_already_fail(old, bridge, http):
    process = bridge(old.url, "--shutdown-delay", "60")
    process.signal(signal.SIGTERM)
    await until(lambda: "draining" in process.output)
    assert [await status_of(process, f"{check} HTTP/1.0") for check in ("GET /ready/self", "OPTIONS /")] == [503, 503]
    assert await (await Client(http, process.url).initialize()).result("count") == {"count": 1}
    assert await asyncio.to_thread(process.stop) == 0  # a second signal


@pytest.mark.parametrize(("flags", "seconds"), [([], 8), (["--drain-timeout", "3"], 3)])
async def test_an_idle_replica_hands_on_new_work_for_the_whole_delay(old, store, bridge, http, flags, seconds):
    leaving, _ = (bridge(old.url, "--stateless-upstream", "--store", store.url, *flags) for _ in range(2))
    began = time.monotonic()
    leaving.signal(signal.SIGTERM)
    await until(lambda: "draining" in leaving.output)
    for nameless in (True, False):
        assert "count" in await Modern(http, leaving.url, nameless=nameless).result("count")
    assert await asyncio.to_thread(leaving.popen.wait, 30) == 0
    assert time.monotonic() - began >= seconds


async def test_a_name_goes_into_ids_without_a_shared_store(old, bridge, http):
    process = bridge(old.url, "--replica-name", "bridge-1")
    session = await Client(http, process.url).initialize()
    assert ".bridge-1." in session.id
    assert [(await session.result("count"))["count"] for _ in range(2)] == [1, 2]


async def test_a_client_that_must_resume_later_is_given_its_place_again(old, store, bridge, http):
    owner, other = (bridge(old.url, "--store", store.url) for _ in range(2))
    client = await Client(http, owner.url).initialize()
    await (stream := await client.listen()).event()
    store.kill()
    owner.kill()
    await until(lambda: "store unavailable" in other.output)
    client.url = other.url
    again = await client.listen(stream.last_id)
    assert (await again.all(), again.last_id) == ([], stream.last_id)
