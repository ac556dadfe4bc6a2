"""Real clients that know 2026-07-28 come to /mcp, which is of the same era as the real server behind it."""

import pytest

from tests.peers.interop.peers import MODERN, SESSION, CallError, connect, start_server
from tests.peers.servers.talkative import TALKATIVE
from tests.support.client import until

each_sdk = pytest.mark.parametrize("sdk", ["python-2", pytest.param("typescript-2", marks=pytest.mark.node)])
NEGOTIATING = {"python-2": "default", "typescript-2": "auto"}


@each_sdk
async def test_a_pinned_client_is_served_before_a_server_without_sessions(spawn, bridge, home, sdk):
    """It is the bridge's first client, so nothing has shown yet that the server keeps no state."""
    server = TALKATIVE["python"].start(spawn, home, "http-stateless")
    async with connect(sdk, bridge(server.url).url, MODERN) as client:
        assert client.revision == MODERN
        assert await client.call("add", a=2, b=40) == "42"
        assert await client.call("work") == "done"
        assert await client.take("progress", 3) == [[1, 3], [2, 3], [3, 3]]


@each_sdk
@pytest.mark.parametrize("transport", ["http", "sse"])
async def test_a_pinned_client_is_refused_before_a_server_with_sessions(spawn, bridge, home, sdk, transport):
    process = bridge(TALKATIVE["python"].start(spawn, home, transport).url)
    advice = process.url + "/client/ID"
    if sdk == "python-2":  # it connects without a word
        async with connect(sdk, process.url, MODERN) as client:
            with pytest.raises(CallError) as refusal:
                await client.call("count")
        assert (refusal.value.data["reason"], advice in refusal.value.message) == ("session_required", True)
    else:  # it hides the refusal's words, so the log must have them
        with pytest.raises(CallError, match=MODERN):
            async with connect(sdk, process.url, MODERN):
                pass
        await until(lambda: advice in process.output)


@each_sdk
async def test_a_refused_discovery_opens_no_connection(spawn, bridge, sdk):
    server = start_server(spawn, "1.30.0")
    async with connect(sdk, bridge(server.url).url, NEGOTIATING[sdk]) as client:
        assert client.revision == SESSION
        assert [await client.call("count") for _ in range(2)] == ["1", "2"]
        assert server.output.count("stream opened") == 1


@each_sdk
async def test_a_refused_discovery_leaves_no_connection_where_the_url_hides_the_transport(spawn, bridge, sdk):
    server = start_server(spawn, "1.30.0")
    async with connect(sdk, bridge(server.base + "/events").url, NEGOTIATING[sdk]) as client:
        assert client.revision == SESSION
        assert await client.call("count") == "1"
        await until(lambda: server.output.count("stream opened") - server.output.count("stream closed") == 1)
        assert await client.call("count") == "2"
