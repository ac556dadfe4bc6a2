"""Which clients' files are found, what their entries become, and which are left alone."""

import json
import sys

import pytest

from tests.command.migrate.running import docs, files, migrate, put, put_docs
from tests.support.processes import free_port

pytestmark = pytest.mark.command
VS_CODE = ("Library/Application Support" if sys.platform == "darwin" else ".config") + "/Code/User"


async def write():
    """The URL that an entry named docs gets."""
    port = free_port()
    done = await migrate("--write", "--port", str(port))
    assert done.returncode == 0, done.stdout + done.stderr
    return f"http://127.0.0.1:{port}/docs/mcp"


async def test_each_of_amazon_qs_entries_gets_the_type_without_which_it_is_a_command(home, old):
    names = ("mcp.json", "cli-agents/mine.json", "agents/default.json")
    wrapper = {"command": "npx", "args": ["mcp-remote", old.url]}
    folders = (".aws/amazonq", "project/.amazonq")
    paths = [put_docs(home / folder / name, wrapper) for folder in folders for name in names]
    url = await write()
    assert list(map(docs, paths)) == [{"type": "http", "url": url}] * 6


async def test_lm_studios_file_is_found_in_both_its_folders(home, old):
    paths = [put_docs(home / folder / "mcp.json", {"url": old.url}) for folder in (".lmstudio", ".cache/lm-studio")]
    url = await write()
    assert list(map(docs, paths)) == [{"url": url}] * 2


@pytest.mark.parametrize("place", ["mcpServers", "mcp_servers", "servers", "mcp/servers"])
async def test_warps_entries_move_from_under_each_of_its_keys(home, old, monkeypatch, place):
    def holding(url):
        content = {"docs": {"url": url, "headers": {"X-Key": "${KEY}"}}}
        for key in reversed(place.split("/")):
            content = {key: content}
        return content

    monkeypatch.setenv("KEY", "secret")
    path = put(home / ".warp/.mcp.json", holding(old.url))
    url = await write()
    assert (json.loads(path.read_text()), old.peer.request.headers["X-Key"]) == (holding(url), "secret")


@pytest.mark.parametrize("name", ["mcp.json", "profiles/work/mcp.json"])
async def test_a_file_that_vs_code_syncs_changes_only_when_it_is_named(home, old, name):
    entry = {"type": "sse", "url": old.url}
    synced, projects = (
        put_docs(home / at, entry, "servers") for at in (f"{VS_CODE}/{name}", "project/.vscode/mcp.json")
    )
    put(home / VS_CODE / "sync/mcp/lastSyncmcp.json", {})
    assert "docs: VS Code syncs this file" in (await migrate("--write")).stdout
    assert (docs(synced, "servers"), docs(projects, "servers")["type"]) == (entry, "http")
    await migrate(synced, "--write")
    assert docs(synced, "servers") == docs(projects, "servers")


async def test_a_link_into_a_synced_folder_is_left(home, old):
    (home / ".claude.json").symlink_to(put_docs(home / "Dropbox/claude.json", {"type": "sse", "url": old.url}))
    before = files(home)
    assert "docs: this file is in a synced folder" in (await migrate("--write")).stdout
    assert files(home) == before


@pytest.mark.parametrize("path", ["/sse", "/mcp"])
async def test_only_entries_that_name_sse_move_from_a_url_with_both_transports(home, new, path):
    async def on_request(request, message):
        is_old = "session_id" in request.query or (request.method == "GET" and "Mcp-Session-Id" not in request.headers)
        new.path = None if is_old else path

    new.sse_path, new.on_request = path, on_request
    url = new.base + path
    entries = {
        "plain": {"url": url},
        "wrapped": {"command": "npx", "args": ["mcp-remote", url]},
        "typed": {"type": "sse", "url": url},
    }
    file = put(home / ".cursor/mcp.json", {"mcpServers": entries})
    said = (await migrate("--write")).stdout
    after = json.loads(file.read_text())["mcpServers"]
    assert [name for name in entries if after[name] != entries[name]] == ["typed"]
    assert "left   plain: its server speaks Streamable HTTP, and needs no bridge" in said
