"""An aiohttp reverse proxy that gives an SSE-only MCP server a Streamable HTTP endpoint.

commands/   the command line
app.py      wiring
front/      HTTP handlers for clients
ops/        HTTP handlers for operators
sessions/   what the bridge keeps for clients: sessions, streams, input rounds, the store
upstream/   connection, channel, pool: the only code that talks to an old server
wire/       SSE framing, JSON-RPC envelopes, URLs, revisions: no I/O

Imports point down this list. The other top-level modules are vocabulary that every layer may use.
"""

from bridge.app import create_app
from bridge.settings import Settings

__all__ = ["Settings", "create_app"]
