"""One set of scenarios for every real client, through the bridge with no flag.

A client that speaks SSE also runs each scenario directly against the server, with the same expectations.
"""

import asyncio
import re
import signal
import time

import psutil
import pytest

from tests.peers.clients.programs import (
    HERE,
    ClaudeCode,
    Codex,
    Codex2026,
    CopilotCli,
    FastMcp,
    GeminiCli,
    IdleTypeScript,
    LangChainJs,
    NamedVercel,
    OpenAIAgents,
    OpenAIAgentsJs,
    PinnedTypeScript,
    TypeScript,
    Vercel,
)
from tests.support.client import until
from tests.support.processes import free_port, has_ended, peer_python

pytestmark = pytest.mark.clients

# The name and the revision under which /sessions lists each client.
CLIENTS = {
    ClaudeCode: ("claude-code", "2025-11-25"),
    Codex: ("codex-mcp-client", "2025-06-18"),
    Codex2026: ("codex-mcp-client", "2025-06-18"),
    GeminiCli: ("gemini-cli-mcp-client", "2025-11-25"),
    Vercel: ("ai-sdk-mcp-client", "2025-11-25"),
    OpenAIAgents: ("mcp", "2026-07-28"),
    FastMcp: ("fastmcp", "2026-07-28"),
    CopilotCli: ("copilot-cli", "2026-07-28"),
    LangChainJs: ("@langchain/mcp-adapters", "2026-07-28"),
    OpenAIAgentsJs: ("old", "2026-07-28"),
    NamedVercel: ("travel-planner", "2026-07-28"),
    TypeScript: ("quarterly-report", "2026-07-28"),
    PinnedTypeScript: ("night-shift", "2026-07-28"),
}
# With 2026-07-28 enabled, Codex says only "discover and legacy initialize both failed", whatever it was told.
KNOWN_PROGRAMS = [ClaudeCode, Codex, Vercel]
KNOWN_BY_PROCESS = [CopilotCli, LangChainJs, OpenAIAgentsJs, NamedVercel, TypeScript, PinnedTypeScript]
TOOLS = ["add", "ask", "ask_together", "count", "hang", "meet"]
CAUSE = "is unreachable"
# What the model is told of a timeout. `openai-agents` has one sentence for every failure.
TIMED_OUT = r"(?i)timed out|timeout|aborted|An error occurred while running the tool"
TIMEOUT_LOGGED = r"\bhang\b|openai.agents:MCP tool returned an error|MCP server 'old': .*Request timed out"
# The server answers a cancelled call, and so does the bridge. Claude Code and Gemini CLI log either as an error.
LATE_REPLY_LOGGED = r"response for an unknown message ID|closed after \w+ \(with errors\)|MCP ERROR \(old\)"
# Claude Code files all that a command writes to standard error under errors.
INFO_LOGGED = r"\AServer stderr: (\S+ \[info +\] .*\n)+\Z"

ROUTES = [(kind, route) for kind in CLIENTS for route in ("direct", "bridged") if route == "bridged" or kind.speaks_sse]
every_route = pytest.mark.parametrize(("kind", "route"), ROUTES)


@pytest.fixture
def server(spawn):
    port = free_port()
    server = spawn(peer_python("1.30.0"), HERE / "server.py", port, port=port)
    server.url = server.base + "/sse"
    return server


@pytest.fixture
def url(route, server, bridge):
    return server.url if route == "direct" else bridge(server.url).url


def value(result):
    """The server's answer, without what a program puts around it for its model. An error is returned whole."""
    found = re.search(r"<([A-Za-z0-9]+)>", result)
    return found[1] if found else result


@every_route
async def test_list_and_call(launch, kind, url, route, http):
    client = await launch(kind, url)
    assert sorted(client.turn.tools) == TOOLS
    assert value(await client.call("add", a=2, b=40)) == "42"
    if route == "bridged":
        async with http.get(url.removesuffix("/mcp") + "/sessions") as response:
            sessions = (await response.json())["activeSessions"]
        assert [(each["client"], each["revision"]) for each in sessions] == [CLIENTS[kind]]
        assert (sessions[0]["transport"] == "process") is (kind in KNOWN_BY_PROCESS)
    await client.finish()


@every_route
async def test_two_instances_keep_apart(launch, kind, url):
    clients = await asyncio.gather(launch(kind, url), launch(kind, url))
    counts = [[value(await client.call("count")) for client in clients] for _ in range(3)]
    assert counts == [["1", "1"], ["2", "2"], ["3", "3"]]
    await asyncio.gather(*(client.finish() for client in clients))


@every_route
async def test_a_later_run_starts_afresh(launch, kind, url):
    for _ in range(2):
        client = await launch(kind, url)
        assert [value(await client.call("count")) for _ in range(2)] == ["1", "2"]
        await client.finish()


@every_route
async def test_parallel_calls_meet_one_state(launch, kind, url):
    client = await launch(kind, url)
    assert value(await client.call("count")) == "1"
    results = await client.call_together(*(("meet", {"seat": seat}) for seat in range(3)))
    assert sorted(map(value, results)) == ["2", "3", "4"]
    assert value(await client.call("count")) == "5"
    await client.finish()


@every_route
async def test_a_timeout_keeps_the_state(launch, kind, url):
    client = await launch(kind, url, timeout=2)
    assert value(await client.call("count")) == "1"
    assert re.search(TIMED_OUT, await client.call("hang"))
    assert value(await client.call("count")) == "3"
    await client.finish(expected=f"{TIMEOUT_LOGGED}|{LATE_REPLY_LOGGED}")


@pytest.mark.parametrize(("kind", "route"), [(kind, route) for kind, route in ROUTES if kind.answers_questions])
async def test_an_elicitation_with_a_title_is_answered(launch, kind, url):
    client = await launch(kind, url, answer={"name": "Ada"})
    # LangChain starts a call anew to answer it, and expects the question under the same key, each time.
    assert [value(await client.call("ask")) for _ in range(2)] == ["Ada", "Ada"]
    await client.finish()


@pytest.mark.parametrize("route", ["direct", "bridged"])
async def test_a_client_without_a_user_declines_an_elicitation(launch, url):
    client = await launch(CopilotCli, url)
    assert [value(await client.call(tool)) for tool in ("count", "ask", "count")] == ["1", "decline", "2"]
    await client.finish()


@pytest.mark.parametrize(("kind", "route"), [(kind, route) for kind, route in ROUTES if issubclass(kind, TypeScript)])
async def test_two_clients_in_one_process_get_only_their_own_questions(launch, kind, url):
    client = await launch(kind, url, answer=[{"name": "Ada"}, {"name": "Bob"}])
    for _ in range(5):
        results = await client.call_together(("ask_together", {}), ("ask_together", {}))
        assert [value(each) for each in results] == ["Ada", "Bob"]
    await client.finish()


@pytest.mark.parametrize("route", ["direct", "bridged"])
@pytest.mark.parametrize(
    ("kind", "calls"), [(IdleTypeScript, 0), (TypeScript, 0), (TypeScript, 1)], ids=["connected", "listed", "called"]
)
async def test_the_connection_closes_within_two_seconds_of_a_kill(launch, server, url, kind, calls):
    def connections():
        return server.output.count("A connection opened") - server.output.count("A connection closed")

    client = await launch(kind, url)
    for _ in range(calls):
        assert value(await client.call("count")) == "1"
    assert connections() == 1
    deadline = time.monotonic() + 2
    await client.kill()
    while connections() and time.monotonic() < deadline:
        await asyncio.sleep(0.05)
    assert connections() == 0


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
    url = bridge(server.url).url
    running = await launch(kind, url)
    assert value(await running.call("count")) == "1"
    server.kill()
    newcomer, result = await asyncio.gather(launch(kind, url), running.call("count"))
    assert CAUSE in result
    assert await newcomer.reports(CAUSE)


@pytest.mark.parametrize("kind", [ClaudeCode, Codex])
async def test_a_client_on_stdio_starts_the_command_once(launch, server, kind):
    """Codex waits about a second for its servers. If it has to start one anew, its first turn lacks the tools."""
    client = await launch(kind, server.url, stdio=True)
    assert value(await client.call("count")) == "1"
    assert len(client.pids.read_text().split()) == 1


@pytest.mark.parametrize("kind", [ClaudeCode, Codex, Codex2026])
async def test_a_client_on_stdio_outlives_a_restart_of_the_server(launch, server, kind):
    client = await launch(kind, server.url, stdio=True, answer={"name": "Ada"})
    assert sorted(client.turn.tools) == TOOLS
    assert value(await client.call("add", a=2, b=40)) == "42"
    assert [value(await client.call(tool)) for tool in ("count", "ask", "count")] == ["1", "Ada", "2"]
    bridge = psutil.Process(int(client.pids.read_text().split()[-1]))
    server.kill()
    await asyncio.to_thread(server.start)
    assert [value(await client.call(tool)) for tool in ("count", "ask", "count")] == ["1", "Ada", "2"]
    assert bridge.is_running()
    await client.finish(expected=INFO_LOGGED)
    await until(lambda: has_ended(bridge))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("flags", [(), ("--store", "memory")], ids=["no flag", "no store"])
async def test_a_client_that_cannot_recover_from_a_404_outlives_a_restart(launch, server, bridge, number, flags):
    """Without the store it fails, which shows that the client does depend on it."""
    process = bridge(server.url, *flags)
    client = await launch(GeminiCli, process.url)
    await asyncio.sleep(1)  # the time by which a record is promised to be safe
    process.signal(number)
    await asyncio.to_thread(process.popen.wait, 40)
    process.start()
    assert (value(await client.call("count")) == "1") is not bool(flags)
