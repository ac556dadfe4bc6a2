"""An upstream whose name has two addresses, each with a server that knows only its own connections."""

import socket
import ssl

import pytest
import trustme
from aiohttp import web

from tests.support.scripted import Scripted

NAME = "scaled.invalid"
ADDRESSES = ("127.0.0.1", "127.0.0.2")


class Service:
    """Two servers on one port. Its name resolves to `addresses`, inside this process."""

    def __init__(self):
        self.addresses = ADDRESSES
        self.servers = [Scripted(), Scripted()]
        self.port = self.servers[0].port
        self.url = f"http://{NAME}:{self.port}/sse"

    async def start(self, context=None):
        first, second = self.servers
        first.on_post = second.on_post = refuse_strangers
        second.keys = first.keys
        await first.start(context)
        await second.start(context)
        try:
            await web.TCPSite(second.runner, ADDRESSES[1], self.port, ssl_context=context).start()
        except OSError:
            pytest.skip(f"{ADDRESSES[1]} is not an address of this machine")

    def resolve(self, host, port, *_, **__):
        found = self.addresses if host == NAME else [host]
        return [(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP, "", (address, port)) for address in found]


async def refuse_strangers(request, peer, _):
    return None if peer and peer.key in request.raw_path else web.Response(status=404)


@pytest.fixture
async def service(monkeypatch):
    service = Service()
    monkeypatch.setenv("no_proxy", NAME)
    monkeypatch.setattr(socket, "getaddrinfo", service.resolve)
    yield service
    for server in service.servers:
        await server.stop()


@pytest.mark.parametrize("tls", [False, True])
async def test_posts_go_to_their_streams_address_under_its_name(service, embed, tmp_path, tls):
    context, settings, names = None, {"url": service.url}, set()
    if tls:
        authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert(NAME).configure_cert(context)
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        context.sni_callback = lambda _, name, __: names.add(name)
        settings = {"url": service.url.replace("http", "https"), "upstream_ca": str(tmp_path / "ca.pem")}
    await service.start(context)
    bridge = await embed(**settings)
    for _ in range(6):
        assert await (await bridge.session()).result("count") == {"count": 1}
    assert [len(server.peers) for server in service.servers] == [3, 3]
    assert {post.host for server in service.servers for post in server.posts} == {f"{NAME}:{service.port}"}
    assert names == ({NAME} if tls else set())


async def test_open_connections_carry_on_when_the_name_moves(service, embed):
    await service.start()
    service.addresses = ADDRESSES[:1]
    bridge = await embed(url=service.url, stateless_upstream=True)
    service.servers[0].accepted = {"status": 202, "headers": {"Connection": "close"}}  # each POST connects anew
    client = await bridge.session()
    assert await client.result("count") == {"count": 1}

    service.addresses = ADDRESSES[1:]
    bridge.bridge.client_of(bridge.mount).http.connector.clear_dns_cache()
    assert await client.result("count") == {"count": 2}
    assert await (await bridge.session()).result("count") == {"count": 1}
    assert [len(server.peers) for server in service.servers] == [1, 1]

    await service.servers[0].stop()
    assert await client.result("count") == {"count": 1}
    assert len(service.servers[1].peers) == 2


async def test_cookies_redirects_and_the_operators_host_go_by_the_name(service, embed):
    async def move(request, *_):
        if request.path == server.post_path:
            location = f"http://{NAME}:{service.port}{request.path}moved?{request.query_string}"
            return web.Response(status=307, headers={"Location": location, "Set-Cookie": f"a=1; Domain={NAME}"})
        return None

    await service.start()
    server, service.addresses = service.servers[0], ADDRESSES[:1]
    server.on_post = move
    client = await (await embed(url=service.url, upstream_header=("Host: inner.invalid",))).session()
    assert await client.result("count") == {"count": 1}
    last = server.posts[-1]
    assert (last.path, last.headers["Cookie"], last.host) == ("/messages/moved", "a=1", "inner.invalid")
