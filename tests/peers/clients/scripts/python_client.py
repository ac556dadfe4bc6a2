"""FastMCP's client or the Python SDK's, making the calls that `models.Plain` orders.

`python python_client.py RUN fastmcp` or `python python_client.py RUN mcp auto|REVISION`, where RUN is JSON.
"""

import asyncio
import itertools
import json
import logging
import sys
from contextlib import AsyncExitStack
from urllib.request import urlopen

RUN, LIBRARY = json.loads(sys.argv[1]), sys.argv[2]


def sdk_client(url, answer):
    import mcp
    from mcp.client.oauth import BearerAuth
    from mcp.client.sse import sse_client
    from mcp.types import ElicitResult

    async def fill(context, params):
        return ElicitResult(action="accept", content=answer)

    options = {"read_timeout_seconds": RUN["timeout"], "elicitation_callback": fill if answer else None}
    if RUN["transport"] == "sse":
        return mcp.Client(sse_client(url), mode="legacy", **options)
    return mcp.Client(url, mode=sys.argv[3], auth=BearerAuth(RUN["token"]) if RUN["token"] else None, **options)


def fastmcp_client(url, answer):
    import fastmcp

    async def fill(message, response_type, params, context):
        return answer

    # FastMCP takes a URL that ends in /sse for the old transport.
    return fastmcp.Client(url, auth=RUN["token"], timeout=RUN["timeout"], elicitation_handler=fill if answer else None)


def next_calls(tools, results):
    with urlopen(RUN["model"] + "/turn", json.dumps({"tools": tools, "results": results}).encode()) as response:
        return json.load(response)


async def call(client, order):
    id, tool, arguments = order
    try:
        return id, "\n".join(block.text for block in (await client.call_tool(tool, arguments)).content)
    except Exception as error:
        return id, repr(error)


async def use_the_clients():
    create = sdk_client if LIBRARY == "mcp" else fastmcp_client
    async with AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(create(**each)) for each in RUN["clients"]]
        for client in clients:
            listing = await client.list_tools()
        tools, results = [tool.name for tool in (listing.tools if LIBRARY == "mcp" else listing)], {}
        while calls := await asyncio.to_thread(next_calls, tools, results):
            results = dict(await asyncio.gather(*map(call, itertools.cycle(clients), calls)))


async def main():
    for _ in range(RUN["times"]):
        await use_the_clients()


logging.basicConfig()
asyncio.run(main())
