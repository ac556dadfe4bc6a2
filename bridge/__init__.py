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

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bridge.app import create_app
    from bridge.settings import Settings

__all__ = ["Settings", "create_app"]


def __getattr__(name: str) -> object:
    """On first use, so that importing one layer does not import them all."""
    if name not in __all__:
        raise AttributeError(f"module 'bridge' has no attribute {name!r}")
    return getattr(import_module("bridge.app"), name)
