"""Whatever a tool returns, a client gets those very bytes, apart from any that are not UTF-8."""

import json
import random

import pytest

from tests.support.client import Client, Modern, request

KEYS = ["content", "isError", "structuredContent", "_meta", "type", "text", "tools", "error", "nextCursor", "contents"]
SCALARS = [
    *(b"null", b"true", b"false", b"1.10", b"-0", b"1E400", b"12345678901234567890123", b"NaN", b"-Infinity"),
    *(b'"true"', rb'"{\"a\": 1}"', rb'"\ud83d"', rb'"\u00e9\/"', b'"\xff\xc3"', '"é\u2028\u0085😀"'.encode()),
]


def spaced(chance, parts):
    return b",".join(chance.choice([b"", b" ", b"\t"]) + part + chance.choice([b"", b" "]) for part in parts)


def any_members(chance, depth):
    return {key: any_value(chance, depth - 1) for key in chance.sample(KEYS, chance.randrange(5))}


def as_object(chance, members):
    return b"{%b}" % spaced(chance, [b'"%b": %b' % (key.encode(), content) for key, content in members.items()])


def any_value(chance, depth):
    kind = chance.randrange(3) if depth else 0
    if kind == 1:
        return b"[%b]" % spaced(chance, [any_value(chance, depth - 1) for _ in range(chance.randrange(3))])
    return as_object(chance, any_members(chance, depth)) if kind else chance.choice(SCALARS)


@pytest.mark.parametrize("stateless", [False, True], ids=["session", "stateless"])
async def test_results_pass_as_they_are(old, embed, http, stateless):
    url = (await embed()).url
    client = await (Modern(http, url).discover() if stateless else Client(http, url).initialize())

    async def body(method, result, surplus=b""):
        reply = client.start(request(method, {"name": "t"} if method != "resources/read" else {"uri": "a://b"}))
        peer, asked = await old.next()
        spelled_id = json.dumps(asked["id"]).encode()
        await peer.write(old.frame(b'{"jsonrpc":"2.0","id":%b,"result":%b%b}' % (spelled_id, result, surplus)))
        return await (await reply).response.read()

    chance = random.Random(0)
    for index in range(200):
        method = chance.choice(["tools/call", "tools/call", "resources/read", "prompts/get"])
        members = any_members(chance, 3) if index else {"content": b'"%b"' % (b"x" * 600_000)}
        result = as_object(chance, members)
        expected = await body(method, result)
        # Revision 2026-07-28 adds members to a result, and to its `_meta`.
        parts = [content for key, content in members.items() if key != "_meta"] if stateless else [result]
        assert b'"result":{' in expected, result
        assert [part for part in parts if part.decode(errors="replace").encode() not in expected] == []
        assert await body(method, result, chance.choice([b"", b',"error":null', b',"extra":1'])) == expected
