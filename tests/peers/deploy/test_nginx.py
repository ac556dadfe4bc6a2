"""The shipped snippet, in a real nginx."""

import ssl

import aiohttp
import pytest
import trustme

from tests.support.client import Client, Modern, hello, tool, until
from tests.support.nginx import start_nginx
from tests.support.processes import ROOT

AUTHORIZED = {"Authorization": "Bearer the-token"}


@pytest.fixture
def nginx(spawn, tmp_path):
    def nginx(running, **options):
        address = {"127.0.0.1:3000": f"127.0.0.1:{running.port}"}
        return start_nginx(spawn, tmp_path, ROOT / "config/nginx.conf", address, **options)

    return nginx


@pytest.fixture
async def public(old, bridge, nginx):
    """A client of the whole arrangement that the snippet describes: TLS, a public name and a token."""
    authority, trust = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trust)
    running = bridge(old.url, "--public-url", "https://mcp.example.com", env={"MCPBRIDGE_TOKEN": "the-token"})
    proxy = nginx(running, certificate=authority.issue_cert("127.0.0.1"))
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=trust)) as https:
        yield Client(https, proxy.url, {"Host": "mcp.example.com", **AUTHORIZED})


@pytest.mark.parametrize("session", [True, False], ids=["session", "own URL"])
async def test_progress_arrives_as_it_is_sent(old, public, session):
    client = await public.initialize() if session else Modern(public.http, public.url, public.headers)
    posted = client.start(tool("slow", token="p"))
    peer, call = await old.next()
    # The server takes each step only once the client has seen the last, so a proxy that held one back would stall.
    for step in (1, 2, 3):
        await peer.progress(call, step)
        reply = await posted
        assert (await reply.next())["params"] == {"progressToken": "p", "progress": step}
    await peer.reply(call, {"done": True})
    (response,) = await reply.all()
    assert response["result"]["done"]


async def test_the_token_is_required(old, public):
    for credentials in (None, "Bearer another"):
        assert (await public.post(hello(), {"Authorization": credentials})).status == 401
    assert not old.peers


async def test_messages_and_headers_above_nginxs_default_limits_pass(public):
    await public.initialize()
    arguments = {"text": "x" * (3 << 20)}
    response = await public.ask(tool("echo", arguments), {"X-API-Key": "k" * 20_000})
    assert response["result"] == arguments


async def test_a_proxied_request_is_not_local(old, bridge, nginx, http):
    # No token and no --public-url: only the snippet's header tells these requests from local ones.
    running = bridge(old.url, "--sharing", "caller")
    proxy = nginx(running)
    for path in ("/sessions", "/metrics"):
        assert (await http.get(running.base + path)).status == 200
        for headers in ({}, {"X-Forwarded-For": ""}, {"Connection": "X-Forwarded-For"}):
            assert (await http.get(proxy.base + path, headers=headers)).status == 401
    # Local requests count as one caller and meet the same server-side state. Proxied ones must not.
    for url, counts in ((running.url, [1, 2]), (proxy.url, [1, 1])):
        assert [(await Modern(http, url, nameless=True).result("count"))["count"] for _ in counts] == counts


async def test_the_access_log_holds_no_query(old, bridge, nginx, http):
    proxy = nginx(bridge(old.url))
    await Client(http, proxy.url + "?key=planted").initialize()
    await until(lambda: '"POST /mcp" 202' in proxy.access_log.read_text())
    assert "planted" not in proxy.access_log.read_text()
