"""Every front with every kind of upstream. A real client gets what it gets from the real server directly."""

import mcp
import pytest
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client

from tests.peers.servers.talkative import CASES, TALKATIVE
from tests.peers.servers.user import connected
from tests.support.client import own_url
from tests.support.processes import COMMAND

pytestmark = [pytest.mark.servers, pytest.mark.filterwarnings("ignore:The logging capability is deprecated")]

# Each with the client's mode, and the revision that it must come to before a server that keeps state.
FRONTS = {
    "session": ("legacy", "2025-11-25"),
    "negotiated": ("auto", "2025-11-25"),
    "own URL": ("auto", "2026-07-28"),
    "sse": ("legacy", "2025-11-25"),
    "stdio": ("legacy", "2025-11-25"),
    "stateless on stdio": ("auto", "2026-07-28"),
}


async def answers(user):
    """What every server can do on every transport."""
    client = user.client
    tools = (await client.list_tools()).tools
    return [
        sorted((each.name, each.description, each.input_schema) for each in tools),
        await user.call("add", a=2, b=3),
        await user.call("fail"),
        await user.call("missing"),
        (await client.read_resource("note://today")).contents,
        (await client.get_prompt("weather", {"city": "Oslo"})).messages,
    ]


@pytest.mark.parametrize(("sdk", "mode"), CASES)
async def test_the_answers_agree(sdk, mode, spawn, bridge, tmp_path):
    server, features = TALKATIVE[sdk], TALKATIVE[sdk].modes[mode]

    def on_stdio(command, *args):
        home = {"HOME": str(tmp_path)}
        return stdio_client(mcp.StdioServerParameters(command=command, args=args, cwd=tmp_path, env=home))

    if mode == "stdio":
        upstream, direct = ["--", *server.command(mode)], on_stdio(*server.command(mode))
    else:
        upstream = [server.start(spawn, tmp_path / "home", mode).url]
        direct = sse_client(*upstream) if mode == "sse" else upstream[0]
    async with connected(direct) as user:
        expected = await answers(user)

    base = bridge(*upstream, cwd=tmp_path, env={"HOME": str(tmp_path)}).base
    for front, (client_mode, revision) in FRONTS.items():
        if front == "negotiated" and "stateless" in mode:
            revision = "2026-07-28"
        url = own_url(base + "/mcp") if front == "own URL" else base + "/mcp"
        transport = sse_client(base + "/sse") if front == "sse" else url
        async with connected(
            on_stdio(COMMAND, "stdio", *upstream) if "stdio" in front else transport, client_mode
        ) as user:
            assert (user.client.protocol_version, await answers(user)) == (revision, expected), front
            # Go's come on the GET stream, perhaps after the result, when a request of 2026-07-28 has ended.
            late = {"progress", "log"} if (sdk, mode) == ("go", "http-json") else set()
            wanted = features - (late if revision == "2026-07-28" else late - {"log"})
            assert {feature for feature in sorted(wanted) if await user.has(feature, 20)} == wanted, front
