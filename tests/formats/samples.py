"""The frozen files, and what the releases were given when they wrote them.

Each folder of `frozen/` is named after the release that wrote it, with `freeze.py`: 0.1.0 is commit df2ea99, 0.2.0 is
c8e0285, and 0.3.0 is 2cb9b83. In `config/`, `example.toml` is the one that it shipped, and `every-key.toml` was given
to it to read. Users have such files, so never edit them, nor the values here.
"""

import re
from pathlib import Path

import pytest

FROZEN = Path(__file__).with_name("frozen")

# In the frozen files, these stand for the places that differ from one run to the next.
HOME = "/home/user"
PROGRAMS = "/opt/mcp-sse-bridge/bin"
BRIDGE_PORT = 3000
SERVER_PORT = 8000
ISSUER_PORT = 9000
SERVER_URL = f"http://127.0.0.1:{SERVER_PORT}/sse"

USER_FILE = ".config/mcp-sse-bridge/bridge.toml"
STATE = ".local/state/mcp-sse-bridge"
DEFINITIONS = {
    "systemd": ".config/systemd/user/mcp-sse-bridge.service",
    "launchd": "Library/LaunchAgents/local.mcp-sse-bridge.plist",
}

# The example file of each release uses these.
VARIABLES = {"BRIDGE_TOKEN": "a-token", "TICKETS_KEY": "a-key"}

# Sessions were opened by this caller, under these settings.
CALLER = {"Authorization": "Bearer mine", "X-User": "ann", "X-API-Key": "key"}
GUARDED = f"""token = ["mine", "other"]
admin_token = "admin"
caller_header = "X-User"
url = "{SERVER_URL}"

[upstreams.named]
url = "{SERVER_URL}"
forward_header = "X-Team"
"""

# The clients' files before `migrate --write`, each with its place under the home folder and its mode.
# No writer would lay them out so. Only the journal can bring their bytes back.
CLIENTS = {
    "claude-code.json": (
        ".claude.json",
        0o600,
        """{"numStartups":3,
  "mcpServers": {"docs" : { "url":"URL?key=secret",  "type":"sse", "headers": {"X-Team": "Jos\\u00e9"} }},
  "projects": {"/home/josé": {"mcpServers": {"notes": {"type":"sse" , "url":"URL"}}}}}""",
    ),
    "cursor.json": (
        ".cursor/mcp.json",
        0o644,
        """{\r
\t"mcpServers": {\r
\t\t"wrapped": {"command":"npx", "args": [ "mcp-remote","URL", "--ignore-tool","delete" ]},\r
\t\t"files": {"command": "files-server"}\r
\t}\r
}\r
""",
    ),
    "codex.toml": (
        ".codex/config.toml",
        0o640,
        """model = 'any'

[mcp_servers.wrapped]  # Codex has no SSE
command   = 'npx'
args      = [ '-y', 'mcp-remote', 'URL' ]
""",
    ),
    "vs-code.json": (
        "project/.vscode/mcp.json",
        0o664,
        """// For this project.
{"servers": {"docs": {
    "type": "sse", /* the old kind */
    "url": "URL",
},}}
""",
    ),
    # It becomes `mcp-sse-bridge stdio`, which takes version 2 of the journal.
    "claude-desktop.json": (
        ".config/Claude/claude_desktop_config.json",
        0o644,
        """{"mcpServers": {"docs": {"command":"npx",  "args": ["mcp-remote","URL"]}}}""",
    ),
}
# The user's bridge.toml before `migrate --write`, by the name of the case. None if there was none.
OWN_SETTINGS = {
    "new": None,
    "merged": f"# My own.\nport   = {BRIDGE_PORT}\n\n[upstreams.mine]\nurl = 'http://127.0.0.1:{SERVER_PORT}/mine'\n\n\n",
}


def each_frozen(pattern):
    """The paths that match in any release's folder, as parameters for pytest."""
    paths = sorted(FROZEN.glob(f"*/{pattern}"))
    assert paths, pattern
    return [pytest.param(path, id=path.relative_to(FROZEN).as_posix()) for path in paths]


def replaced(text, changes):
    for old, new in changes.items():
        text = text.replace(str(old), str(new))
    return text


def with_ports(text, ports):
    """`ports` maps a frozen port to this run's, in a URL or as the value of `port`."""
    return re.sub(
        r"(127\.0\.0\.1:|port\W+)(\d+)", lambda found: f"{found[1]}{ports.get(int(found[2]), found[2])}", text
    )


def read(path):
    return path.read_bytes().decode()


def put(path, text, mode=0o600):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    path.chmod(mode)
    return path
