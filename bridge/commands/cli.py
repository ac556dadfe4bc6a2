"""The commands and their arguments."""

import re
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import App, CycloptsError, Parameter, UnusedCliTokensError

from bridge.commands import sources
from bridge.commands.flags import flags, given
from bridge.commands.serve import run, serve
from bridge.errors import UsageError

if TYPE_CHECKING:
    ServeFlags = object
    CheckFlags = object
else:
    ServeFlags = flags()
    CheckFlags = flags(
        "upstream_header",
        "upstream_ca",
        "upstream_cert",
        "upstream_key",
        "upstream_insecure",
        "messages_url",
        "connect_timeout",
        "public_url",
    )
Switch = Annotated[bool, Parameter(negative="", show_default=False)]


def _version() -> str:
    from importlib.metadata import version

    return version("mcp-sse-bridge")


app = App(name="mcp-sse-bridge", version=_version, help_format="plaintext", result_action="return_none")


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
    run(serve(partial(sources.load, given(options, url=url), config)))


@app.command(name="demo")
def _demo(*, options: ServeFlags = None) -> None:
    """Serve a small built-in SSE-only server through the bridge."""
    from bridge.commands.demo import demo

    run(demo(partial(sources.load, given(options))))


@app.command(name="check")
def _check(
    url: str | None = None, /, *, config: str | None = None, json: Switch = False, options: CheckFlags = None
) -> None:
    """Test a server as the bridge would use it. Calls no tool.

    Parameters
    ----------
    url
        The old server's SSE URL.
    config
        Check every upstream of this file. The exit status is 1 if any fails.
    json
        Print the findings as JSON.
    """
    from bridge.commands.check import check, check_all

    if not run((check if url and not config else check_all)(sources.load(given(options, url=url), config), json)):
        sys.exit(1)


@app.command(name="migrate")
def _migrate(file: Path, /, *, port: int | None = None, force: Switch = False) -> None:
    """Write bridge.toml for a client's SSE servers, and print the client's new configuration.

    Parameters
    ----------
    file
        The client's MCP configuration. It is only read.
    port
        The bridge's port. Default: 3000, or the next that no entry uses.
    force
        Replace an existing bridge.toml.
    """
    from bridge.commands.migrate import migrate

    migrate(file, port, force)


def execute() -> None:
    try:
        app(exit_on_error=False, print_error=False)
        return
    except UnusedCliTokensError:  # its text, and the value after an unknown flag, may be a secret
        message = "too many arguments. The command takes one URL, and a value with spaces needs quotes. See --help."
    except CycloptsError as error:
        message = re.sub(r"(-[\w-]+)=.*?(?=\.( Did you mean|$))", r"\1", str(error), flags=re.DOTALL)
    except UsageError as error:
        message = str(error)
    print(f"mcp-sse-bridge: {message}", file=sys.stderr)
    sys.exit(2)
