"""Clients of 2026-07-28 that get a conversation of their own: by a cookie, or by a session."""

import asyncio
import base64
import json

import pytest
from aiohttp import web

from bridge.core.base.caller import Caller
from bridge.core.sessions.lane_session import first_record
from bridge.front.cookies import session_id_of
from tests.support.client import META, Modern, notification, reason, request, retry, tool, until

REMOTE = {"X-Forwarded-For": "192.0.2.1"}
DISCOVER = request("server/discover")


async def count(client, headers=None):
    return (await client.ask(tool("count"), headers))["result"]["count"]


def jwt(**claims):
    payload = base64.urlsafe_b64encode(json.dumps(claims).encode()).rstrip(b"=").decode()
    return {"Authorization": f"Bearer e30.{payload}.signature"}


@pytest.mark.parametrize("headers", [{}, REMOTE, {"Authorization": "Bearer a"}])
async def test_each_client_has_one_connection_which_discovery_opened(old, embed, http, headers):
    bridge = await embed()
    clients = []
    for _ in range(3):
        clients.append(await bridge.modern(headers).discover())
        assert await count(clients[-1]) == 1
    assert [await count(client) for client in clients * 2] == [2] * 3 + [3] * 3
    assert len(old.peers) == 3
    listing = await (await http.get(bridge.base + "/sessions")).json()
    shown = {(each["client"], each["revision"], each["transport"]) for each in listing["activeSessions"]}
    assert (listing["total"], shown) == (3, {("modern", "2026-07-28", "cookie")})
    metrics = await (await http.get(bridge.base + "/metrics")).text()
    assert 'mcpbridge_sessions{transport="cookie",upstream="default"} 3.0' in metrics


@pytest.mark.parametrize(
    ("settings", "paths"),
    [
        ({}, ["/mcp"]),
        ({"public_url": "https://x.example/a"}, ["/mcp", "/a/mcp"]),
        ({"sharing": "all"}, []),
        ({"sharing": "none"}, []),
        ({"sessions": "never"}, []),
    ],
)
async def test_only_discovery_sets_the_cookie_and_that_holds_no_session(embed, settings, paths):
    bridge = await embed(**settings)
    assert "Set-Cookie" not in (await bridge.modern().post(tool("count"))).headers
    cookies = (await bridge.modern().post(DISCOVER)).headers.getall("Set-Cookie", [])
    assert [cookie.split("; ")[1:3] for cookie in cookies] == [[f"Path={path}", "HttpOnly"] for path in paths]
    assert not bridge.mount.clients.by_id


@pytest.mark.parametrize(
    ("public", "headers", "secure"),
    [
        ("https://x.example", {}, [False]),
        ("https://x.example", {"Host": "x.example"}, [True]),
        ("https://x.example", {"Host": "bridge.internal", "X-Forwarded-Proto": "https"}, [True]),
        ("https://x.example", {"Host": "bridge.internal"}, [False]),
        ("https://x.example/a", {"Host": "x.example"}, [False, True]),
        ("http://x.example", {}, [False]),
    ],
)
async def test_the_cookie_is_secure_for_clients_of_an_https_proxy(embed, public, headers, secure):
    reply = await (await embed(public_url=public, allow_host=("*",))).modern(headers).post(DISCOVER)
    assert [cookie.endswith("; Secure") for cookie in reply.headers.getall("Set-Cookie")] == secure


async def test_a_second_discovery_keeps_the_conversation(embed):
    client = await (await embed()).modern().discover()
    await count(client)
    assert "Set-Cookie" not in (await client.post(DISCOVER)).headers
    assert await count(client) == 2


async def test_the_cookie_goes_no_further(old, embed, capsys):
    client = await (await embed(forward_header=("Cookie",))).modern({"Cookie": "a=b"}).discover()
    value = client.headers["Cookie"].partition("=")[2]
    client.headers["Cookie"] += "; a=b"
    await client.post(notification("x/note"))
    assert (await count(client), len(old.peers)) == (1, 1)
    assert {post.headers["Cookie"] for post in old.posts} == {"a=b"}
    assert value not in "".join(capsys.readouterr())


@pytest.mark.parametrize("value", ["", "x", '"quoted"', "é", "a" * 5000, "a" * 32])
async def test_a_bad_or_unknown_cookie_reaches_nobodys_state(embed, value):
    bridge = await embed()
    pooled, known = bridge.modern(), await bridge.modern().discover()
    assert [await count(pooled), await count(known)] == [1, 1]
    assert await count(pooled, {"Cookie": f"mcp-bridge-client={value}"}) == 1
    assert [await count(pooled), await count(known)] == [2, 2]


@pytest.mark.parametrize(
    ("settings", "owner", "other", "shared"),
    [
        ({}, {"Authorization": "Bearer a"}, {"Authorization": "Bearer b"}, False),
        ({}, {"Authorization": "Bearer a"}, {"Authorization": None}, False),
        ({"token": ("a", "b")}, {"Authorization": "Bearer a"}, {"Authorization": "Bearer b"}, False),
        ({"caller_header": ("X-User",)}, {"X-User": "a"}, {"X-User": "b"}, False),
        ({}, jwt(iss="i", sub="a"), jwt(iss="i", sub="b"), False),
        ({}, jwt(iss="i", sub="a"), jwt(iss="other", sub="a"), False),
        ({}, *({"X-API-Key": f"{user};{jwt(iss='i', sub='a')['Authorization']}"} for user in "ab"), False),
        ({}, jwt(iss="i", exp=1), jwt(iss="i", exp=2), False),
        ({}, jwt(iss="i", sub="a", exp=1), jwt(iss="i", sub="a", exp=2), True),
    ],
)
async def test_the_cookie_never_joins_two_callers(embed, settings, owner, other, shared):
    client = await (await embed(**settings)).modern(owner).discover()
    assert [await count(client), await count(client, other), await count(client)] == (
        [1, 2, 3] if shared else [1, 1, 2]
    )


@pytest.mark.parametrize("checked", ["on_get", "on_post"])
async def test_a_token_that_only_claims_the_same_subject_gets_nothing(old, embed, checked):
    good, forged = jwt(iss="i", sub="a"), jwt(iss="i", sub="a", forged=True)

    async def judge(request, *_):
        return None if request.headers["Authorization"] == good["Authorization"] else web.Response(status=401)

    setattr(old, checked, judge)
    client = await (await embed()).modern(good).discover()
    pending = client.start(tool("ask"))
    peer, _ = await old.next()
    await peer.send(id="q", method="roots/list")
    again = retry(tool("ask"), await (await pending).next(), {"q": {}})
    for message in (again, DISCOVER, request("subscriptions/listen", {"notifications": {}})):
        assert (await client.post(message, forged)).status in (400, 401)
    assert old.inbox.empty()


async def test_parallel_calls_and_a_cancel_keep_the_one_connection(old, embed):
    client = await (await embed()).modern().discover()
    assert sorted(await asyncio.gather(*(count(client) for _ in range(5)))) == [1, 2, 3, 4, 5]
    pending = client.start(tool("slow"))
    _, call = await old.next()
    pending.cancel()
    assert (await old.next())[1]["params"]["requestId"] == call["id"]
    assert (await count(client), len(old.peers)) == (6, 1)


async def test_a_log_goes_to_a_call_that_asked_for_its_level(old, embed):
    client, pending = await (await embed()).modern().discover(), []
    for level in ("debug", "error", None):
        pending.append(client.start(request("tools/call", {"name": "slow", "_meta": {META + "logLevel": level}})))
        await until(lambda: old.inbox.qsize() == len(pending))
    for level in ("info", "error"):
        await old.peer.log(level, level)
    for _ in pending:
        await old.peer.reply((await old.next())[1])
    logs = [[log["params"]["data"] for log in (await (await each).all())[:-1]] for each in pending]
    assert logs == [["info"], ["error"], []]


@pytest.mark.parametrize("name", ["claude-code", "codex-mcp-client", "ai-sdk-mcp-client"])
async def test_a_known_program_is_offered_only_sessions_whatever_the_upstream_does(old, embed, name):
    reply = await (await embed()).modern(name=name).post(DISCOVER)
    assert (await reply.next())["result"]["supportedVersions"] == ["2025-11-25", "2025-06-18", "2025-03-26"]
    assert (old.peers, reply.headers.get("Set-Cookie")) == ([], None)
    shared = await (await embed(sharing="all")).modern(name=name).ask(DISCOVER)
    assert "2026-07-28" in shared["result"]["supportedVersions"]


@pytest.mark.parametrize(("name", "primed", "titled"), [("ai-sdk-mcp-client", 0, 1), ("codex-mcp-client", 1, 0)])
async def test_what_known_programs_choke_on_is_left_out_for_them(old, embed, name, primed, titled):
    bridge = await embed()
    refused = await bridge.client().listen()
    assert (refused.status, reason(await refused.next())) == (405, "http_method_not_allowed")
    listener = await (await bridge.session(name=name)).listen()
    assert ((await listener.event()).get("data") == b"") == primed
    schema = {
        "title": "Form",
        "description": "Its docstring",
        "type": "object",
        "properties": {"title": {"title": "Kept"}},
    }
    await old.peer.send(id=1, method="elicitation/create", params={"requestedSchema": schema})
    shown = (await listener.next())["params"]["requestedSchema"]
    assert shown == (schema if titled else {"type": "object", "properties": schema["properties"]})


async def test_one_warning_when_two_clients_without_cookies_seem_to_share(old, bridge, http):
    process = bridge(old.url)
    await count(await Modern(http, process.url).discover())
    for warnings in (0, 1, 1):
        client = Modern(http, process.url)
        await client.ask(DISCOVER)
        await count(client)
        assert process.output.count("--sessions prefer") == warnings


async def test_whoever_adopts_a_conversation_by_its_id_does_not_come_to_own_it(embed):
    bridge = await embed()
    owner, other = (Caller(cookie=letter * 32) for letter in "ab")
    owners_id, others_id = (session_id_of("", caller.cookie, caller.principal) for caller in (owner, other))
    with bridge.bridge.driver:
        bridge.mount.clients.restore(owners_id, other, first_record(bridge.upstream, owners_id, owner, b"{}"))
    assert session_id_of("", other.cookie, other.principal) == others_id != owners_id
