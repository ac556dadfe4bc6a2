"""What real clients and their models see when the server or the bridge restarts under them."""

import asyncio
import re
import signal

import psutil
import pytest

from tests.peers.clients.programs import NOT_RUN, ClaudeCode, Codex, Codex2026, GeminiCli, value
from tests.support.client import until
from tests.support.processes import has_ended

pytestmark = pytest.mark.clients

# Claude Code files all that a command writes to standard error under errors.
INFO_LOGGED = r"\AServer stderr: (\S+ \[info +\] .*\n)+\Z"


async def restart(process, number=signal.SIGKILL):
    process.signal(number)
    await asyncio.to_thread(process.popen.wait, 40)
    await asyncio.to_thread(process.start)


@pytest.mark.parametrize("restarted", ["server", "bridge"])
async def test_no_call_of_claude_codes_turn_runs_on_lost_state(launch, server, bridge, restarted):
    front = bridge(server.url)
    client = await launch(ClaudeCode, front.url)
    assert value(await client.call("select", project="apples")) == "apples"
    await (restart(server) if restarted == "server" else restart(front, signal.SIGTERM))

    # It sends the two that only read side by side, and each of the others after the answer to the last.
    results = await client.call_together(*((tool, {}) for tool in ("delete_all", "count", "count", "delete_all")))
    assert [NOT_RUN in each for each in results] == [True] * 4, results
    assert "Emptied" not in server.output

    await client.think()
    results = await client.call_together(("select", {"project": "apples"}), ("delete_all", {}), ("count", {}))
    assert [value(each) for each in results] == ["apples", "apples", "1"]
    assert re.findall("Emptied (.*)", server.output) == ["apples"]


@pytest.mark.parametrize("kind", [ClaudeCode, Codex, Codex2026])
async def test_a_client_on_stdio_is_told_of_a_restart_of_the_server_and_goes_on(launch, server, kind):
    client = await launch(kind, server.url, stdio=True, answer={"name": "Ada"})
    assert await client.values("count", "count_and_ask", "count") == ["1", "Ada", "3"]
    # Codex waits about a second for its servers. If it has to start one anew, its first turn lacks the tools.
    [pid] = client.pids.read_text().split()
    bridge = psutil.Process(int(pid))

    await restart(server)
    assert NOT_RUN in await client.call("count")
    await client.think()
    assert await client.values("count", "count_and_ask", "count") == ["1", "Ada", "3"]
    assert bridge.is_running()
    await client.finish(expected=f"{INFO_LOGGED}|{NOT_RUN}")
    await until(lambda: has_ended(bridge))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("flags", [(), ("--store", "memory")], ids=["no flag", "no store"])
async def test_a_client_that_cannot_recover_from_a_404_outlives_a_restart(launch, server, bridge, number, flags):
    """It has called no tool, so it notices nothing. Without the store it fails, which shows that it depends on that."""
    process = bridge(server.url, *flags)
    client = await launch(GeminiCli, process.url)
    await asyncio.sleep(1)  # the time by which a record is promised to be safe
    await restart(process, number)
    assert (value(await client.call("count")) == "1") is not bool(flags)
