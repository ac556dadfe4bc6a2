"""One set of scenarios for every real client, on every route, with the same expectations.

`direct` leads to the server itself, for a client that speaks SSE. `local` is the bridge with no flag. On `remote` the
bridge takes no request for local, and all clients share one token. On `replicas`, requests also alternate between two
bridges. A client that speaks only 2026-07-28 names itself in the bridge's URL.
"""

import asyncio
import re
from collections import Counter
from functools import partial

import pytest

from tests.peers.clients.programs import (
    HERE,
    NOT_RUN,
    ClaudeCode,
    Codex,
    Codex2026,
    CopilotCli,
    FastMcp,
    GeminiCli,
    GoSdk,
    IdleTypeScript,
    LangChainJs,
    McpGo,
    OpenAIAgents,
    OpenAIAgentsJs,
    PinnedPython,
    PinnedTypeScript,
    PythonSdk,
    Rmcp,
    TypeScript,
    Vercel,
    value,
)
from tests.support.client import until
from tests.support.nginx import start_nginx
from tests.support.processes import free_port

pytestmark = pytest.mark.clients

# The name and the revision under which /sessions lists each client.
CLIENTS = {
    ClaudeCode: ("claude-code", "2025-11-25"),
    Codex: ("codex-mcp-client", "2025-06-18"),
    Codex2026: ("codex-mcp-client", "2025-06-18"),
    GeminiCli: ("gemini-cli-mcp-client", "2025-11-25"),
    CopilotCli: ("copilot-cli", "2025-11-25"),
    OpenAIAgents: ("mcp", "2025-11-25"),
    OpenAIAgentsJs: ("old", "2025-11-25"),
    Vercel: ("ai-sdk-mcp-client", "2025-11-25"),
    LangChainJs: ("@langchain/mcp-adapters", "2025-11-25"),
    FastMcp: ("fastmcp", "2025-11-25"),
    PythonSdk: ("mcp", "2025-11-25"),
    TypeScript: ("quarterly-report", "2025-11-25"),
    GoSdk: ("go-sdk", "2025-11-25"),
    McpGo: ("mcp-go", "2025-11-25"),
    Rmcp: ("rmcp", "2025-11-25"),
    PinnedPython: ("mcp", "2026-07-28"),
    PinnedTypeScript: ("night-shift", "2026-07-28"),
}
LIBRARIES = [Vercel, LangChainJs, FastMcp, PythonSdk, TypeScript, GoSdk, McpGo, Rmcp, PinnedPython, PinnedTypeScript]
# With 2026-07-28 enabled, Codex says only "discover and legacy initialize both failed", whatever it was told.
KNOWN_PROGRAMS = [ClaudeCode, Codex, Vercel]
TOOLS = ["add", "ask", "ask_together", "count", "count_and_ask", "delete_all", "hang", "meet", "select"]
TOKEN = "one-token-for-all-clients"
CAUSE = "is unreachable"
ADA, BOB = {"name": "Ada"}, {"name": "Bob"}
# What the model is told of a timeout. `openai-agents` has one sentence for every failure.
TIMED_OUT = r"(?i)timed out|timeout|deadline exceeded|aborted|An error occurred while running the tool"
TIMEOUT_LOGGED = r"\bhang\b|openai.agents:MCP tool returned an error|MCP server 'old': .*Request timed out"
# The server answers a cancelled call, and so does the bridge. Claude Code and Gemini CLI log either as an error.
LATE_REPLY_LOGGED = r"response for an unknown message ID|closed after \w+ \(with errors\)|MCP ERROR \(old\)"


def on_every_route(kinds):
    def routes(kind):
        return ["direct"] * kind.speaks_sse + ["local", "remote"] + ["replicas"] * kind.pinned

    return pytest.mark.parametrize(("kind", "route"), [(kind, route) for kind in kinds for route in routes(kind)])


@pytest.fixture
def replicas(spawn, tmp_path, store, server, bridge):
    """nginx before two bridges. Afterwards, each must have had half of the requests."""
    two = [bridge(server.url, "--store", store.url, "--token", TOKEN) for _ in range(2)]
    addresses = {f"bridge-{number}:3000": f"127.0.0.1:{each.port}" for number, each in enumerate(two, 1)}
    nginx = start_nginx(spawn, tmp_path, HERE / "round-robin.conf", addresses)
    yield nginx
    requests = Counter(nginx.access_log.read_text().split())
    assert requests.keys() == set(addresses.values())
    assert max(requests.values()) - min(requests.values()) <= 1


@pytest.fixture
def front(request, route, server, bridge):
    """The process that clients connect to."""
    match route:
        case "direct":
            return server
        case "local":
            return bridge(server.url)
        case "remote":
            port = free_port()
            return bridge(server.url, "--token", TOKEN, "--public-url", f"http://127.0.0.1:{port}", port=port)
        case "replicas":
            return request.getfixturevalue("replicas")


@pytest.fixture
def start(launch, kind, route, front):
    """start(**options) launches the test's kind of client on its route."""
    url = front.url + "/client/{id}" * kind.pinned
    return partial(launch, kind, url, token=TOKEN if route in ("remote", "replicas") else None)


def can_answer(kind, route):
    """mcp-go's SSE transport drops a server's requests."""
    return kind.answers_questions and (kind, route) != (McpGo, "direct")


async def status(http, bridge):
    async with http.get(bridge.base + "/sessions") as response:
        return await response.json()


@on_every_route(CLIENTS)
async def test_each_run_has_a_state_of_its_own(start, kind, route, front, server, http):
    """One test for all of this, because starting a client takes longer than anything that it then does."""
    ada, bob = await asyncio.gather(start(answer=ADA if can_answer(kind, route) else None), start())
    for client in (ada, bob):
        assert sorted(client.turn.tools) == TOOLS
        assert value(await client.call("add", a=2, b=40)) == "42"
    if route != "direct":
        assert server.connections() == (2, 0)
    if route == "local":
        report = await status(http, front)
        sessions = report["activeSessions"]
        assert [(each["client"], each["revision"]) for each in sessions] == [CLIENTS[kind]] * 2
        assert [each["transport"] == "client-id" for each in sessions] == [kind.pinned] * 2
        assert report["failures"] == []

    # Two runs at once keep apart.
    assert value(await ada.call("select", project="apples")) == "apples"
    assert value(await bob.call("select", project="beans")) == "beans"
    assert await ada.values("delete_all", "count") == ["apples", "1"]
    assert await bob.values("delete_all", "count") == ["beans", "1"]

    # Parallel calls meet one state.
    results = await bob.call_together(*(("meet", {"seat": seat}) for seat in range(3)))
    assert sorted(map(value, results)) == ["2", "3", "4"]
    assert await bob.values("count") == ["5"]

    # A tool that acts and then asks runs once. Its form has a title, at which Codex would cancel.
    if can_answer(kind, route):
        assert await ada.values("count_and_ask", "count_and_ask", "count") == ["Ada", "Ada", "4"]
    elif kind is CopilotCli:
        assert await ada.values("count_and_ask", "count") == ["decline", "3"]
    await asyncio.gather(ada.finish(), bob.finish())

    # A later run starts afresh, and keeps its state through a timeout.
    later = await start(timeout=4)
    assert await later.values("delete_all", "count") == ["default", "1"]
    assert re.search(TIMED_OUT, await later.call("hang"))
    assert await later.values("count") == ["3"]
    await later.finish(expected=f"{TIMEOUT_LOGGED}|{LATE_REPLY_LOGGED}")


@on_every_route(LIBRARIES)
async def test_two_clients_in_one_process_get_only_their_own_state_and_questions(start, kind, route):
    script = await start(answer=[ADA, BOB])

    async def both(tool):
        return [value(each) for each in await script.call_together((tool, {}), (tool, {}))]

    await script.call_together(("select", {"project": "apples"}), ("select", {"project": "beans"}))
    for number in "12345":
        assert await both("delete_all") == ["apples", "beans"]
        assert await both("count") == [number, number]
        if can_answer(kind, route):
            assert await both("ask_together") == ["Ada", "Bob"]
    await script.finish()


@on_every_route([OpenAIAgents, OpenAIAgentsJs])
async def test_two_agents_in_one_process_keep_apart(start):
    script = await start(answer=[None, None])
    assert value(await script.call("select", project="apples")) == "apples"
    assert await script.values("delete_all", "count") == ["apples", "1"]
    await script.next_client()
    assert await script.values("delete_all", "count") == ["default", "1"]
    await script.finish()


@pytest.mark.parametrize(("kind", "route"), [(LangChainJs, "direct"), (LangChainJs, "local")])
async def test_langchain_in_its_default_mode_cannot_answer_and_runs_the_tool_once(start):
    script = await start()
    refusal, number = await script.values("count_and_ask", "count")
    assert re.search("(?i)method not found|not support", refusal)
    assert number == "2"
    await script.finish()


@pytest.mark.parametrize("kind", [PinnedPython, PinnedTypeScript])
async def test_a_pinned_client_without_an_id_is_refused_and_the_bridge_says_what_to_do(
    launch, bridge, server, http, kind
):
    front = bridge(server.url)
    assert "/mcp/client/" not in front.output
    client = await launch(kind, front.url)
    assert client.turn is None
    assert client.process.returncode != 0
    if kind is PinnedPython:  # The TypeScript client hides the refusal's words.
        assert "/mcp/client/" in client.output
    await until(lambda: "/mcp/client/" in front.output)
    assert "/mcp/client/" in str((await status(http, front))["failures"])
    opened, closed = server.connections()
    assert opened == closed


@pytest.mark.parametrize("kind", [GoSdk, McpGo, Rmcp])
async def test_a_client_that_begins_with_discovery_takes_one_connection_when_sessions_are_preferred(
    launch, bridge, server, kind
):
    client = await launch(kind, bridge(server.url, "--sessions", "prefer").url)
    assert await client.values("count", "count") == ["1", "2"]
    assert server.connections() == (1, 0)
    await client.finish()


async def test_the_connections_of_killed_clients_close(launch, bridge, server, http):
    """One has only connected, one has listed the tools, and one has called a tool."""
    front = bridge(server.url)
    clients = [await launch(kind, front.url) for kind in (IdleTypeScript, TypeScript, TypeScript)]
    assert await clients[-1].values("count") == ["1"]
    assert server.connections() == (3, 0)
    # The end of its GET stream is the only sign that a killed client gives, and it opens that in the background.
    async with asyncio.timeout(30):
        while {each["presence"] for each in (await status(http, front))["activeSessions"]} != {"here"}:
            await asyncio.sleep(0.1)
    for client in clients:
        await client.kill()
    await until(lambda: server.connections() == (3, 3))


@pytest.mark.parametrize("kind", [ClaudeCode, Codex])
async def test_the_first_turn_has_the_tools_right_after_another_client_has_left(launch, bridge, server, kind):
    """These two start their first turn without a server that is slow to connect."""
    url = bridge(server.url).url
    await (await launch(ClaudeCode, url)).finish()
    client = await launch(kind, url)
    assert sorted(client.turn.tools) == TOOLS
    await client.finish()


@pytest.mark.parametrize("kind", KNOWN_PROGRAMS)
async def test_the_cause_is_shown_when_the_upstream_was_never_reached(launch, bridge, kind):
    client = await launch(kind, bridge(f"http://127.0.0.1:{free_port()}/sse").url)
    assert await client.reports(CAUSE)


@pytest.mark.parametrize("kind", KNOWN_PROGRAMS)
async def test_the_cause_is_shown_when_the_upstream_has_just_died(launch, bridge, server, kind):
    front = bridge(server.url)
    running = await launch(kind, front.url)
    assert value(await running.call("count")) == "1"
    server.kill()
    await until(lambda: "connection lost" in front.output)
    assert NOT_RUN in await running.call("count")
    newcomer, _ = await asyncio.gather(launch(kind, front.url), running.think())
    assert CAUSE in await running.call("count")
    assert await newcomer.reports(CAUSE)
