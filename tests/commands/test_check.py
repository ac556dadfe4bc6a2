import asyncio
import json
import ssl

import pytest
import trustme
from aiohttp import web

from tests.support.processes import COMMAND, free_port, peer_python


async def check(*args):
    process = await asyncio.create_subprocess_exec(COMMAND, "check", *args, stdout=-1, stderr=-1)
    printed, complaints = await process.communicate()
    assert not complaints
    return process.returncode, printed.decode()


async def diagnosis(url, *args):
    status, printed = await check(url, "--json", "--connect-timeout", "1", *args)
    report = json.loads(printed)
    assert (status, report["ok"]) == (1, False)
    return report


async def test_a_working_server(old):
    async def list_things():
        while True:
            peer, call = await old.next()
            kind, more = call["method"].split("/")[0], {} if call["params"] else {"nextCursor": "n"}
            await peer.reply(call, {} if kind == "prompts" else {kind: [{}, {}], **more})

    lister = asyncio.create_task(list_things())
    old.sse_path, old.post_path = "/app/sse", "/app/messages/"
    old.endpoint = lambda key: f"http://0.0.0.0:1/messages/?s={key}"
    status, printed = await check(old.url + "?key=s3cret", "--upstream-header", "X-API-Key: s3cret")
    lister.cancel()
    lines = [" ".join(line.split()) for line in printed.splitlines()]
    assert status == 0
    assert lines[1].startswith("ok endpoint absolute; used the configured origin in place of the one named; added the")
    assert lines[2:8] == [
        "ok revision 2025-11-25",
        "ok server scripted 1",
        "ok capabilities logging, prompts, resources, tools",
        "ok tools 4",
        "ok prompts declared, but not listed",
        "ok resources 4",
    ]
    assert lines[-1] == f"mcp-sse-bridge '{old.url}?YOUR_QUERY' --upstream-header 'X-API-Key: YOUR_VALUE'"
    assert len(old.peers) == 1
    assert "tools/call" not in old.peer.methods


async def test_nothing_listens():
    assert (await diagnosis(f"http://127.0.0.1:{free_port()}/sse"))["cause"] == "unreachable"


async def test_a_wrong_path(old):
    status, printed = await check(old.base)
    assert status == 1
    assert "FAIL  wrong path" in printed
    assert f"often {old.url}." in printed


@pytest.mark.parametrize("flags", [(), ("--upstream-header", "Authorization: Bearer wrong")])
async def test_credentials(old, flags):
    old.on_get = lambda _: asyncio.sleep(0, web.Response(status=401))
    assert (await diagnosis(old.url, *flags))["cause"] == "credentials"


@pytest.mark.parametrize("habit", ["open", "greet"])
async def test_a_proxy_that_holds_back_the_headers_or_the_event(old, habit):
    setattr(old, habit, lambda peer: asyncio.sleep(0))
    assert (await diagnosis(old.url))["cause"] == "buffering_proxy"


async def test_an_endpoint_that_leads_nowhere(old):
    old.endpoint = lambda key: "/elsewhere"
    assert (await diagnosis(old.url))["cause"] == "wrong_endpoint"


async def test_an_untrusted_certificate(old):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
    await old.stop()
    await old.start(context)
    report = await diagnosis(old.url.replace("http", "https"))
    assert (report["cause"], "--upstream-ca" in report["fix"]) == ("untrusted_certificate", True)


@pytest.mark.parametrize("stateless", [False, True])
async def test_a_server_that_speaks_streamable_http(spawn, stateless):
    port = free_port()
    script = "from mcp.server.fastmcp import FastMCP\n"
    script += f"FastMCP(port={port}, stateless_http={stateless}).run('streamable-http')"
    base = spawn(peer_python("1.30.0"), "-c", script, port=port).base
    for path in ("/mcp", "/sse"):
        report = await diagnosis(base + path)
        assert (report["cause"], report["fix"].endswith(f"{base}/mcp.")) == ("streamable_http", True)
