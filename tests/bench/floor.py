"""The least that a bridge on aiohttp can do, with no check and no limit: `floor.py URL PORT [streamed]`."""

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


def deliver_reply(message):
    waiting.pop(bytes(message["id"])).set_result(message)


def deliver_event(message):
    if "params" in message:
        message["params"] = decode(message["params"])
    events = waiting[bytes(message.get("id") or message["params"]["progressToken"])]
    if type(events) is asyncio.Queue:
        events.put_nowait(message)
    else:
        deliver_reply(message)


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
                deliver(message)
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


async def streamed(request):
    """Passes on progress too, as an event stream. Events that have come together go out in one write."""
    message = decode(await request.read())
    if "Mcp-Session-Id" not in request.headers or "id" not in message:
        return await mcp(request)
    own_id, our_id, params = message["id"], b"%d" % next(ids), decode(message["params"])
    meta = decode(params["_meta"])
    own_token, events = meta["progressToken"], waiting.setdefault(our_id, asyncio.Queue())
    message["id"] = meta["progressToken"] = msgspec.Raw(our_id)
    body = encode({**message, "params": {**params, "_meta": meta}})
    async with request.app[HTTP].post(sessions[request.headers["Mcp-Session-Id"]][0], data=body, headers=JSON) as sent:
        await sent.read()
    response, unsent = web.StreamResponse(headers={"Content-Type": "text/event-stream"}), b""
    await response.prepare(request)
    while "id" not in (event := await events.get()):
        event["params"]["progressToken"] = own_token
        unsent += b"event: message\ndata: %b\n\n" % encode(event)
        if events.empty():
            await response.write(unsent)
            unsent = b""
    del waiting[our_id]
    await response.write_eof(unsent + b"event: message\ndata: %b\n\n" % encode({**event, "id": own_id}))
    return response


async def make_app():
    app = web.Application(client_max_size=1 << 30)
    options = {"timeout": aiohttp.ClientTimeout(), "cookie_jar": aiohttp.DummyCookieJar()}
    app[HTTP] = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), **options)
    app.router.add_post("/mcp", streamed if STREAMS else mcp)
    return app


STREAMS = sys.argv[3:] == ["streamed"]
deliver = deliver_event if STREAMS else deliver_reply
HTTP = web.AppKey("http", aiohttp.ClientSession)
web.run_app(make_app(), host="127.0.0.1", port=int(sys.argv[2]), access_log=None, loop=uvloop.new_event_loop())
