"""Agents on `openai-agents`, each with one MCP client. The argument is the run, as JSON.

All clients are open from the start, and their agents run one after the other.
"""

import asyncio
import json
import logging
import sys
from contextlib import AsyncExitStack

from agents import Agent, Runner
from agents.mcp import MCPServerSse, MCPServerStreamableHttp

RUN = json.loads(sys.argv[1])
HEADERS = {"Authorization": f"Bearer {RUN['token']}"} if RUN["token"] else {}


async def main():
    transport = MCPServerSse if RUN["transport"] == "sse" else MCPServerStreamableHttp
    options = {"client_session_timeout_seconds": RUN["timeout"]} if RUN["timeout"] else {}
    servers = [transport({"url": each["url"], "headers": HEADERS}, **options) for each in RUN["clients"]]
    async with AsyncExitStack() as stack:
        for server in servers:
            await stack.enter_async_context(server)
        for server in servers:
            await Runner.run(Agent(name="agent", mcp_servers=[server]), "go", max_turns=100)


logging.basicConfig()
asyncio.run(main())
