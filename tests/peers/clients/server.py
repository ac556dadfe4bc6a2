"""An SSE-only server on the Python SDK 1.30, with its state in each connection: `python server.py PORT`.

With `upgraded` after the port, it speaks only Streamable HTTP, at /mcp, and prints which clients it has greeted.
"""

import asyncio
import itertools
import json
import sys
from contextlib import asynccontextmanager

import uvicorn
from mcp.server.fastmcp import Context, FastMCP
from mcp.types import ToolAnnotations
from pydantic import BaseModel

# Coding agents run calls side by side only if the tool says that it changes nothing.
READ_ONLY = ToolAnnotations(readOnlyHint=True)
PAIR = asyncio.Barrier(2)


class State:
    def __init__(self):
        self.counter, self.barrier = itertools.count(1), asyncio.Barrier(3)
        self.project = "default"


class Visitor(BaseModel):
    """The SDK puts this class's name and docstring at the top of the schema, as `title` and `description`."""

    name: str


@asynccontextmanager
async def connection(server):
    print("A connection opened")
    try:
        yield State()
    finally:
        print("A connection closed")


server = FastMCP("old-server", port=int(sys.argv[1]), lifespan=connection, log_level="WARNING")
tool = server.tool(annotations=READ_ONLY, structured_output=False)


@tool
async def add(a: int, b: int):
    """Add two numbers."""
    return f"<{a + b}>"


@tool
async def count(context: Context):
    """Take this connection's next number."""
    return f"<{next(context.request_context.lifespan_context.counter)}>"


@tool
async def meet(seat: int, context: Context):
    """Wait until three such calls are in flight on this connection, then take its next number."""
    await context.request_context.lifespan_context.barrier.wait()
    return await count(context)


@tool
async def hang(context: Context):
    """Take this connection's next number, and never answer."""
    await count(context)
    await asyncio.Event().wait()


@tool
async def ask(context: Context):
    """Ask the user's name."""
    answer = await context.elicit("Who is there?", Visitor)
    return f"<{answer.data.name if answer.action == 'accept' else answer.action}>"


@tool
async def count_and_ask(context: Context):
    """Take this connection's next number, then ask."""
    await count(context)
    return await ask(context)


@tool
async def ask_together(context: Context):
    """Wait until two such calls are in flight on any connections, then ask. The later call asks first."""
    await PAIR.wait()
    return await ask(context)


@server.tool(structured_output=False)
async def select(project: str, context: Context):
    """Choose this connection's project."""
    context.request_context.lifespan_context.project = project
    return f"<{project}>"


@server.tool(structured_output=False)
async def delete_all(context: Context):
    """Empty this connection's project."""
    project = context.request_context.lifespan_context.project
    print("Emptied", project)
    return f"<{project}>"


def naming_clients(app):
    async def watched(scope, receive, send):
        body = bytearray()

        async def received():
            event = await receive()
            body.extend(event.get("body", b""))
            return event

        async def sent(event):
            if event.get("status") == 200 and body and (message := json.loads(body)).get("method") == "initialize":
                print("Greeted", message["params"]["clientInfo"]["name"])
            await send(event)

        await app(scope, received, sent)

    return watched


if sys.argv[2:] == ["upgraded"]:
    uvicorn.run(naming_clients(server.streamable_http_app()), port=server.settings.port, log_level="warning")
else:
    server.run("sse")
