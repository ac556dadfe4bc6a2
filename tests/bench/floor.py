"""The least that a bridge on aiohttp can do, with no check and no limit: `floor.py URL PORT`."""

import asyncio
import itertools
import sys
from uuid import uuid4

import aiohttp
import msgspec
import uvloop
from aiohttp import web
from yarl import URL

SSE, JSON = URL(sys.argv[1]), {"Content-Type": "application/json"}
decode, encode = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode, msgspec.json.Encoder().encode
sessions, waiting, ids = {}, {}, itertools.count(1)


async def read(stream, endpoint):
    pieces = []
    async for chunk in stream.content.iter_any():
        pieces.append(chunk)
        if b"\n" not in chunk:
            continue
        unread, start = b"".join(pieces), 0
        while (end := unread.find(b"\n", start)) >= 0:
            if unread.startswith(b"data: /", start):
                endpoint.set_result(SSE.join(URL(unread[start + 6 : end].decode())))
            elif unread.startswith(b"data: ", start):
                message = decode(memoryview(unread)[start + 6 : end])
                waiting.pop(bytes(message["id"])).set_result(message)
            start = end + 1
        pieces = [unread[start:]] if start < len(unread) else []


async def mcp(request):
    message, key = decode(await request.read()), request.headers.get("Mcp-Session-Id")
    loop, http = asyncio.get_running_loop(), request.app[HTTP]
    if key is None:
        key, endpoint = uuid4().hex, loop.create_future()
        reader = asyncio.create_task(read(await http.get(SSE), endpoint))
        sessions[key] = await endpoint, reader
    own_id = message.get("id")
    if own_id:
        message["id"] = msgspec.Raw(b"%d" % next(ids))
        reply = waiting[bytes(message["id"])] = loop.create_future()
    async with http.post(sessions[key][0], data=encode(message), headers=JSON) as accepted:
        await accepted.read()
    if not own_id:
        return web.Response(status=202)
    return web.Response(body=encode({**await reply, "id": own_id}), headers={**JSON, "Mcp-Session-Id": key})


async def make_app():
    app = web.Application(client_max_size=1 << 30)
    options = {"timeout": aiohttp.ClientTimeout(), "cookie_jar": aiohttp.DummyCookieJar()}
    app[HTTP] = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), **options)
    app.router.add_post("/mcp", mcp)
    return app


HTTP = web.AppKey("http", aiohttp.ClientSession)
web.run_app(make_app(), host="127.0.0.1", port=int(sys.argv[2]), access_log=None, loop=uvloop.new_event_loop())
