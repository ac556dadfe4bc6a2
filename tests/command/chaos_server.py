"""A server to be killed: `chaos_server.py RUNS [PORT]`. Before a tool runs, its nonce is added to RUNS,
with the time at which its client made the call, and the connection that it runs on.

With a port it speaks HTTP+SSE at /sse and Streamable HTTP at /mcp, and without one stdio.
"""

import asyncio
import json
import os
import sys
from contextlib import suppress
from functools import partial
from uuid import uuid4

answers, tasks = {}, set()
runs = os.open(sys.argv[1], os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def encode(message):
    return json.dumps({"jsonrpc": "2.0", **message}).encode()


async def work(send, call):
    arguments = call["params"]["arguments"]
    result = {"nonce": arguments["nonce"]}
    if token := call["params"].get("_meta", {}).get("progressToken"):
        await send(method="notifications/progress", params={"progressToken": token, "progress": 1, **result})
    if arguments["asks"]:
        answers[result["nonce"]] = answer = asyncio.Future()
        await send(id=result["nonce"], method="elicitation/create", params=result)
        result["answer"] = await answer
    await asyncio.sleep(arguments["takes"])
    await send(id=call["id"], result={**result, "text": "x" * arguments["size"]})


async def take(connection, send, message):
    if message.get("method") == "tools/call":
        arguments = message["params"]["arguments"]
        os.write(runs, f"{arguments['nonce']} {arguments['made_at']} {connection}\n".encode())
        tasks.add(task := asyncio.create_task(work(send, message)))
        task.add_done_callback(tasks.discard)
    elif message.get("method") == "flood":
        for number in range(200):
            await send(id=f"p{number}", method="ping")
            await send(method="x/note", params={"text": "x" * 1000})
        await send(id=message["id"], result={"text": "\ud83d" + "x" * message["params"]["size"]})
    elif "method" not in message:
        if answer := answers.pop(message["id"], None):
            answer.set_result(message.get("result"))
    elif "id" in message:
        await send(id=message["id"], result={"protocolVersion": "2025-11-25", "capabilities": {}})


async def serve_stdio():
    async def send(**message):
        sys.stdout.buffer.write(encode(message) + b"\n")
        sys.stdout.flush()

    connection = uuid4().hex
    lines = asyncio.StreamReader(1 << 20)
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(lines), sys.stdin)
    async for line in lines:
        await take(connection, send, json.loads(line))


def serve_http(port):
    from aiohttp import web

    streams, sessions, replies = {}, set(), {}
    events = partial(web.StreamResponse, headers={"Content-Type": "text/event-stream"})

    async def send_on(stream, **message):
        with suppress(ConnectionError):
            await stream.write(b"data: %b\n\n" % encode(message))

    async def listen(request):
        key = uuid4().hex
        streams[key] = stream = events()
        try:
            await stream.prepare(request)
            await stream.write(b"event: endpoint\ndata: /m/%b\n\n" % key.encode())
            await asyncio.Future()
        finally:
            del streams[key]

    async def post(request):
        message, stream = await request.json(), streams.get(request.match_info["key"])
        if stream is None:
            raise web.HTTPNotFound
        await take(request.match_info["key"], partial(send_on, stream), message)
        return web.Response(status=202)

    async def streamable(request):
        """Each request's messages are kept for a while, so that its stream can be resumed."""
        message = await request.json() if request.method == "POST" else {}
        session = uuid4().hex if message.get("method") == "initialize" else request.headers.get("Mcp-Session-Id")
        if session not in sessions and message.get("method") != "initialize":
            raise web.HTTPNotFound
        (sessions.discard if request.method == "DELETE" else sessions.add)(session)
        key, _, seen = request.headers.get("Last-Event-ID", f"{uuid4().hex}.0").partition(".")
        if key not in replies:
            replies[key] = [], asyncio.Event()
            asyncio.get_running_loop().call_later(30, replies.pop, key)
        sent, grown = replies[key]

        async def send(**message):
            sent.append(message)
            grown.set()

        if message:
            await take(session, send, message)
        if request.method != "GET" and not ("id" in message and "method" in message):
            return web.Response(status=202)
        stream, seen = events(), int(seen)
        stream.headers["Mcp-Session-Id"] = session
        with suppress(ConnectionError):
            await stream.prepare(request)
            while not (seen and "method" not in sent[seen - 1]):
                while seen == len(sent):
                    grown.clear()
                    await grown.wait()
                seen += 1
                await stream.write(b"id: %b.%d\ndata: %b\n\n" % (key.encode(), seen, encode(sent[seen - 1])))
        return stream

    app = web.Application()
    app.add_routes([web.get("/sse", listen), web.post("/m/{key}", post), web.route("*", "/mcp", streamable)])
    web.run_app(app, host="127.0.0.1", port=port, handler_cancellation=True, access_log=None, backlog=1024)


serve_http(int(sys.argv[2])) if sys.argv[2:] else asyncio.run(serve_stdio())
