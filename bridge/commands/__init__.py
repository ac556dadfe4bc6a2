"""The command line."""

import sys
from typing import TYPE_CHECKING

from cyclopts import App

from bridge.commands import sources
from bridge.commands.flags import flags, given
from bridge.commands.serve import run, serve
from bridge.errors import UsageError

if TYPE_CHECKING:
    ServeFlags = object
else:
    ServeFlags = flags()

app = App(name="mcp-sse-bridge", help_format="plaintext", result_action="return_none")


@app.default
def _serve(url: str | None = None, /, *, config: str | None = None, options: ServeFlags = None) -> None:
    """Give an SSE-only MCP server a Streamable HTTP endpoint.

    `mcp-sse-bridge http://localhost:8000/sse` serves http://127.0.0.1:3000/mcp.

    Each flag is also an environment variable: --idle-timeout is
    MCPBRIDGE_IDLE_TIMEOUT, and the URL is MCPBRIDGE_URL.
    Times are seconds. Sizes are bytes, or such as 64MiB.

    Parameters
    ----------
    url
        The old server's SSE URL.
    config
        A TOML file of settings, with an [upstreams.NAME] table for each further server.
    """
    run(serve(sources.load(given(options, url=url), config)))


@app.command(name="demo")
def _demo(*, options: ServeFlags = None) -> None:
    """Serve a small built-in SSE-only server through the bridge."""
    from bridge.commands.demo import demo

    run(demo(sources.load(given(options))))


def main() -> None:
    try:
        app()
    except UsageError as error:
        print(f"mcp-sse-bridge: {error}", file=sys.stderr)
        sys.exit(2)
