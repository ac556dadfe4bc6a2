import asyncio
import base64
import os
import socket
import ssl
from contextlib import suppress

import aiohttp
import pytest
import trustme
from yarl import URL

from bridge.upstream.network import proxy_for
from tests.support.client import Client, hello, reason
from tests.support.processes import free_port

NAME = "old.invalid"


@pytest.fixture
def ca(tmp_path):
    authority = trustme.CA()
    authority.path = str(tmp_path / "ca.pem")
    authority.cert_pem.write_to_path(authority.path)
    return authority


async def serve_tls(old, ca, name="127.0.0.1"):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    ca.issue_cert(name).configure_cert(context)
    await old.stop()
    await old.start(context)
    return old.url.replace("http:", "https:")


async def works(bridge, headers=None):
    assert await (await bridge.session(headers)).result("count") == {"count": 1}


async def failure(bridge):
    reply = await bridge.client().post(hello())
    error = await reply.next()
    assert reply.status == 502
    return reason(error), error["error"]["message"]


@pytest.mark.parametrize("one_file", [False, True])
async def test_tls_on_both_sides(old, bridge, http, ca, tmp_path, one_file):
    issued, cert, key = ca.issue_cert("127.0.0.1"), tmp_path / "cert.pem", tmp_path / "key.pem"
    (issued.private_key_and_cert_chain_pem if one_file else issued.cert_chain_pems[0]).write_to_path(cert)
    issued.private_key_pem.write_to_path(key)
    flags = ["--upstream-ca", ca.path, "--tls-cert", cert, *([] if one_file else ["--tls-key", key])]
    process = bridge(await serve_tls(old, ca), *flags)
    url = process.url.replace("http:", "https:")
    connector = aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=ca.path))
    async with aiohttp.ClientSession(connector=connector) as trusting:
        assert await (await Client(trusting, url).initialize()).result("count") == {"count": 1}
    assert all(seen.secure for seen in (old.peer.request, *old.posts))
    assert f"Listening on {url}" in process.output
    with pytest.raises(aiohttp.ClientConnectorCertificateError):
        await http.get(url)
    with pytest.raises(aiohttp.ClientError):
        await http.get(process.url)


@pytest.mark.parametrize("fault", ["no CA", "another CA", "another name"])
async def test_an_untrusted_certificate_is_named_unless_upstream_insecure(old, embed, ca, fault):
    url = await serve_tls(old, trustme.CA() if fault == "another CA" else ca, NAME if "name" in fault else "127.0.0.1")
    settings = {"url": url, "upstream_ca": None if fault == "no CA" else ca.path}
    kind, text = await failure(await embed(**settings))
    assert (kind, old.peers) == ("upstream_untrusted", [])
    assert "--upstream-ca" in text
    assert ("mismatch" if "name" in fault else "unable to get local issuer") in text
    await works(await embed(**settings, upstream_insecure=True))


async def test_https_to_a_plain_server_is_named(old, embed):
    kind, text = await failure(await embed(url=old.url.replace("http:", "https:")))
    assert (kind, text.endswith("Does it speak https?")) == ("upstream_unreachable", True)


class Proxy:
    """Takes everything to one port on loopback, whatever address it is asked for."""

    def __init__(self, target):
        self.target, self.port, self.refusal = target, free_port(), None
        self.url = f"http://127.0.0.1:{self.port}"
        self.heads, self.writers = [], []

    @property
    def lines(self):
        return {head.partition(" HTTP/")[0] for head in self.heads}

    async def serve(self, reader, writer):
        self.writers.append(writer)
        head = await reader.readuntil(b"\r\n\r\n")
        self.heads.append(head.decode())
        if self.refusal:
            writer.write(b"HTTP/1.1 %b\r\nConnection: close\r\nContent-Length: 0\r\n\r\n" % self.refusal)
            return
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.target)
        if head.startswith(b"CONNECT"):
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        else:
            far_writer.write(head)
        await asyncio.gather(self.copy(reader, far_writer), self.copy(far_reader, writer))

    async def copy(self, reader, writer):
        with suppress(ConnectionError):
            while chunk := await reader.read(65536):
                writer.write(chunk)
        writer.close()


@pytest.fixture
async def proxy(old, monkeypatch):
    """Also clears the proxy variables, and has NAME resolve to loopback inside this process."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    resolve = socket.getaddrinfo
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda host, *rest, **more: resolve("127.0.0.1" if host == NAME else host, *rest, **more)
    )
    proxy = Proxy(old.port)
    server = await asyncio.start_server(proxy.serve, "127.0.0.1", proxy.port)
    yield proxy
    server.close()
    for writer in proxy.writers:
        writer.close()


async def test_the_command_goes_through_http_proxy(proxy, bridge, http):
    process = bridge(f"http://{NAME}/sse", env={"HTTP_PROXY": proxy.url.replace("//", "//me:p%40ss@")})
    assert await (await Client(http, process.url).initialize()).result("count") == {"count": 1}
    assert proxy.lines == {f"GET http://{NAME}/sse", f"POST http://{NAME}/messages/?session_id=k000"}
    assert all(f"Proxy-Authorization: Basic {base64.b64encode(b'me:p@ss').decode()}" in head for head in proxy.heads)


async def test_https_proxy_is_a_tunnel_that_sees_no_credentials(old, proxy, embed, ca, monkeypatch):
    await serve_tls(old, ca, NAME)
    monkeypatch.setenv("HTTPS_PROXY", proxy.url.replace("//", "//me:pass@"))
    bridge = await embed(url=f"https://{NAME}:{old.port}/sse", upstream_ca=ca.path, upstream_header=("X-Key: hidden",))
    await works(bridge, {"Authorization": "Bearer hidden"})
    assert proxy.lines == {f"CONNECT {NAME}:{old.port}"}
    assert "hidden" not in "".join(proxy.heads)
    assert not any("Proxy-Authorization" in seen.headers for seen in (old.peer.request, *old.posts))


@pytest.mark.parametrize(
    ("host", "variable", "no_proxy", "proxied"),
    [
        (NAME, "http_proxy", "", True),
        (NAME, "ALL_PROXY", "", True),
        (NAME, "HTTPS_PROXY", "", False),
        (NAME, "HTTP_PROXY", "other.invalid", True),
        (NAME, "HTTP_PROXY", f"other.invalid, {NAME}", False),
        (NAME, "HTTP_PROXY", ".invalid", False),
        (NAME, "HTTP_PROXY", NAME + ":PORT", False),
        (NAME, "HTTP_PROXY", NAME + ":1", True),
        (NAME, "HTTP_PROXY", "*", False),
        ("127.0.0.1", "HTTP_PROXY", "", False),
        ("localhost", "HTTP_PROXY", "", False),
    ],
)
async def test_who_is_reached_through_the_proxy(old, proxy, embed, monkeypatch, host, variable, no_proxy, proxied):
    monkeypatch.setenv(variable, proxy.url)
    monkeypatch.setenv("NO_PROXY", no_proxy.replace("PORT", str(old.port)))
    await works(await embed(url=f"http://{host}:{old.port}/sse"))
    assert bool(proxy.heads) == proxied


@pytest.mark.parametrize(
    ("host", "no_proxy", "proxied"),
    [
        ("10.1.2.3", "x.invalid, 10.0.0.0/8", False),
        ("10.1.2.3", "10.1.2.9/24", False),
        ("11.1.2.3", "10.0.0.0/8,nonsense/99", True),
        ("[fd00::1]", "fd00::/8", False),
        ("[fd00::1]", "10.0.0.0/8 [fd00:0::1]", False),
        (NAME, "0.0.0.0/0", True),
    ],
)
def test_no_proxy_takes_ranges(monkeypatch, host, no_proxy, proxied):
    monkeypatch.setenv("http_proxy", "http://proxy.invalid")
    monkeypatch.setenv("no_proxy", no_proxy)
    assert bool(proxy_for(URL(f"http://{host}/sse"))) == proxied


@pytest.mark.parametrize("refusal", [b"502 Bad Gateway", b"404 Not Found", b"407 Login"])
@pytest.mark.long
async def test_what_may_be_the_proxys_answer_names_the_proxy(old, proxy, embed, monkeypatch, refusal):
    proxy.refusal = refusal
    monkeypatch.setenv("HTTP_PROXY", proxy.url.replace("//", "//me:hidden@"))
    _, text = await failure(await embed(url=f"http://{NAME}/sse"))
    assert (f"through the proxy {proxy.url}" in text, "hidden" in text) == (True, False)


async def test_a_proxy_that_refuses_is_named(old, proxy, embed, monkeypatch):
    proxy.refusal = b"407 Proxy Authentication Required"
    monkeypatch.setenv("HTTPS_PROXY", proxy.url.replace("//", "//me:hidden@"))
    kind, text = await failure(await embed(url=f"https://{NAME}:{old.port}/sse"))
    assert (kind, "HTTPS_PROXY" in text, "hidden" in text) == ("upstream_unreachable", True, False)


async def test_netrc_is_not_read(old, bridge, http, tmp_path):
    netrc = tmp_path / ".netrc"
    netrc.write_text("machine 127.0.0.1 login me password pass\ndefault login me password pass\n")
    netrc.chmod(0o600)
    await Client(http, bridge(old.url, env={"HOME": str(tmp_path), "NETRC": str(netrc)}).url).initialize()
    assert not any("Authorization" in seen.headers for seen in (old.peer.request, *old.posts))


@pytest.mark.parametrize("own", [False, True])
async def test_a_token_of_20_kb(old, bridge, http, own):
    token = "t" * 20_000
    old.stream_headers = {"X-Renewed": token}
    process = bridge(old.url, *(["--token", token] if own else []))
    client = await Client(http, process.url, {"Authorization": "Bearer " + token}).initialize()
    assert await client.result("count") == {"count": 1}
    sent = {seen.headers.get("Authorization") for seen in (old.peer.request, *old.posts)}
    assert sent == {None if own else "Bearer " + token}
