"""Playwright's MCP server keeps a browser and the client's folder in each connection."""

import asyncio
import json
import os
import time
from contextlib import suppress

import psutil
import pytest
from aiohttp import web

from tests.peers.clients.programs import ClaudeCode, PythonSdk, TypeScript, clean_environment, node_program
from tests.support.processes import free_port, program

pytestmark = pytest.mark.clients

IN_USE = "Browser is already in use"


@pytest.fixture
async def site(aiohttp_server):
    """The URL of a site whose page /NAME says "The page of NAME"."""

    async def page(request):
        words = f"The page of {request.match_info['name']}"
        return web.Response(text=f"<title>{words}</title><h1>{words}</h1>", content_type="text/html")

    app = web.Application()
    app.router.add_get("/{name}", page)
    return f"http://127.0.0.1:{(await aiohttp_server(app, shutdown_timeout=0.1)).port}"


@pytest.fixture
def playwright(spawn, bridge, route, tmp_path, tmp_path_factory):
    """playwright(*flags) starts the server, and returns the URL that its clients take."""
    started = []

    def playwright(*flags, bridge_flags=()):
        port, config = free_port(), tmp_path / "playwright.json"
        options = {"executablePath": program("chromium"), "headless": True, "args": ["--disable-gpu"]}
        config.write_text(json.dumps({"browser": {"browserName": "chromium", "launchOptions": options}}))
        # The path is short because sockets are made under it.
        folder = tmp_path_factory.mktemp("p")
        environment = [f"{name}={value}" for name, value in clean_environment(folder).items()]
        command = [node_program("playwright-mcp"), "--config", config, "--host", "127.0.0.1", "--port", port]
        sandbox = "--no-sandbox" if os.getuid() == 0 else "--sandbox"
        started.append(spawn("env", "-i", *environment, *command, sandbox, *flags, port=port, cwd=folder))
        url = started[-1].base + "/sse"
        return url if route == "direct" else bridge(url, *bridge_flags).url

    yield playwright
    # Each browser is in a process group of its own, which `spawn` does not end.
    for server in started:
        for child in psutil.Process(server.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()


@pytest.fixture(params=["direct", "bridged"])
def route(request):
    return request.param


async def test_two_claude_codes_see_only_their_own_page_and_folder(playwright, launch, site):
    url = playwright("--isolated")
    ada, bob = await asyncio.gather(launch(ClaudeCode, url), launch(ClaudeCode, url))
    assert "The page of ada" in await ada.call("browser_navigate", url=f"{site}/ada")
    first_look = await bob.call("browser_snapshot")
    assert "about:blank" in first_look
    assert "The page of" not in first_look
    assert "The page of bob" in await bob.call("browser_navigate", url=f"{site}/bob")

    for client, name in ((ada, "ada"), (bob, "bob")):
        await client.call("browser_snapshot", filename=f"{name}.md")
    for client, name, other in ((ada, "ada", "bob"), (bob, "bob", "ada")):
        assert [file.name for file in client.project.glob("*.md")] == [f"{name}.md"]
        assert f"The page of {name}" in (client.project / f"{name}.md").read_text()
        files = [file for file in client.project.rglob("*") if file.is_file()]
        assert [file for file in files if f"The page of {other}" in file.read_text()] == []
    await asyncio.gather(ada.finish(), bob.finish())


@pytest.fixture
def run_twice(launch, site, tmp_path):
    async def run_twice(kind, url):
        for name in ("first", "second"):
            # The server has one profile for each project folder, so both runs are in the same one.
            client = await launch(kind, url, project=tmp_path / "project")
            assert "browser_navigate" in client.turn.tools
            assert f"The page of {name}" in await client.call("browser_navigate", url=f"{site}/{name}")
            await client.finish()

    return run_twice


@pytest.mark.parametrize("kind", [ClaudeCode, PythonSdk, TypeScript])
async def test_a_second_run_gets_the_default_profile_right_after_the_first(playwright, run_twice, kind):
    await run_twice(kind, playwright())


@pytest.mark.parametrize("route", ["bridged"])
async def test_a_second_run_gets_the_default_profile_after_a_streamed_reply(playwright, run_twice):
    # The server sends no progress and no log, so only the flag makes a quick reply a stream.
    await run_twice(PythonSdk, playwright(bridge_flags=["--reply", "sse"]))


async def test_the_browser_is_free_soon_after_its_client_is_killed(playwright, launch, site, tmp_path):
    """Both are connected from the start, so no newcomer prompts the bridge to look for clients that have left."""
    url = playwright()
    # The server has one profile for each project folder.
    ada, bob = await asyncio.gather(*(launch(ClaudeCode, url, project=tmp_path / "project") for _ in range(2)))
    assert "The page of ada" in await ada.call("browser_navigate", url=f"{site}/ada")
    assert IN_USE in await bob.call("browser_navigate", url=f"{site}/bob")
    await ada.kill()
    deadline = time.monotonic() + 45  # The bridge waits 10 s for a client to come back.
    while IN_USE in (result := await bob.call("browser_navigate", url=f"{site}/bob")) and time.monotonic() < deadline:
        await asyncio.sleep(1)
    assert "The page of bob" in result


@pytest.mark.parametrize("kind", [PythonSdk, TypeScript])
async def test_two_clients_one_after_the_other_in_one_script_both_get_the_browser(playwright, launch, site, kind):
    script = await launch(kind, playwright(), times=2)
    assert "The page of first" in await script.call("browser_navigate", url=f"{site}/first")
    await script.next_client()
    assert "The page of second" in await script.call("browser_navigate", url=f"{site}/second")
    await script.finish()
