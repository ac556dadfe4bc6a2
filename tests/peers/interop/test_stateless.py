"""The real Python 2.x client on revision 2026-07-28 at its own URL, against servers that have never heard of it."""

import pytest

from tests.peers.interop import scenarios
from tests.peers.interop.peers import MODERN, NOTE, connect, start_server
from tests.support.client import own_url

pytestmark = pytest.mark.parametrize("mode", ["default", MODERN])


async def test_oldest_python_server(spawn, bridge, mode):
    async with connect("python-2", own_url(bridge(start_server(spawn, "1.2.0").url).url), mode) as client:
        assert client.revision == MODERN
        await scenarios.python_basics(client, "1.2.0")


async def test_python_server(spawn, bridge, mode):
    async with connect("python-2", own_url(bridge(start_server(spawn, "1.30.0").url).url), mode) as client:
        assert client.revision == MODERN
        await scenarios.python_basics(client, "1.30.0")
        await scenarios.python_conversation(client, "1.30.0")

        assert await client.do("listen", NOTE) == [NOTE]
        assert await client.call("touch") == "1"
        assert await client.next("listened") == NOTE
        assert client.seen["error"] == []


@pytest.mark.node
async def test_server_everything(spawn, bridge, mode):
    url = own_url(bridge(start_server(spawn, "everything").url).url)
    # Given roots, this server asks for them on a timer, so which call meets the request is chance.
    async with connect("python-2", url, mode, roots=False) as client:
        assert client.revision == MODERN
        await scenarios.everything_basics(client)
        await scenarios.everything_conversation(client)

        assert await client.do("listen", scenarios.DOCUMENT) == [scenarios.DOCUMENT]
        await client.call("toggle-subscriber-updates")
        assert await client.next("listened") == scenarios.DOCUMENT
        assert client.seen["error"] == []
