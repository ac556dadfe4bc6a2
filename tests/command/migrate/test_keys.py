"""A moved entry's keys reach its own server and nobody else, and no command deletes one."""

import socket
import tomllib

import pytest
from yarl import URL

from tests.command.migrate.running import BRIDGE_FILE, docs, files, migrate, put, put_docs
from tests.support.client import Client
from tests.support.processes import COMMAND, free_port
from tests.support.scripted import Scripted

pytestmark = pytest.mark.command
PROXY = "http://ann:secret@127.0.0.1:9"


@pytest.fixture
def claude(home, old):
    return put_docs(home / ".claude.json", {"type": "sse", "url": old.url, "headers": {"X-Key": "secret"}})


def settings(home):
    return tomllib.loads((home / BRIDGE_FILE).read_text())


@pytest.mark.parametrize(
    ("variables", "advice"),
    [
        ({"HTTP_PROXY": PROXY}, "NO_PROXY"),
        ({"https_proxy": PROXY}, "NO_PROXY"),
        ({"ALL_PROXY": PROXY, "NO_PROXY": "localhost"}, "NO_PROXY"),
        ({"HTTP_PROXY": PROXY, "NO_PROXY": "127.0.0.1", "no_proxy": "example.com"}, "no_proxy"),
    ],
)
async def test_an_entry_stays_until_its_client_would_bypass_the_proxy(home, claude, monkeypatch, variables, advice):
    for name, text in variables.items():
        monkeypatch.setenv(name, text)
    before = files(home)
    said = (await migrate("--write")).stdout
    assert f"left   docs: this shell sets {next(iter(variables))}, so the proxy would get" in said
    assert (f"Add 127.0.0.1 to {advice} there." in said, "secret" in said, files(home)) == (True, False, before)
    monkeypatch.setenv(advice, "example.com, 127.0.0.1")
    assert "Moved 1 entry" in (await migrate("--write")).stdout


@pytest.mark.parametrize(
    ("name", "content", "stays"),
    [
        (".claude/settings.json", {"env": {"HTTPS_PROXY": PROXY}}, ".claude.json"),
        (".claude/settings.json", {"env": {"HTTPS_PROXY": PROXY, "NO_PROXY": "*"}}, None),
        (".gemini/.env", f'# At work.\nexport HTTP_PROXY="{PROXY}"\n', ".gemini/settings.json"),
        (".gemini/.env", f"HTTP_PROXY={PROXY}\r\nNO_PROXY='127.0.0.1'\r\n", None),
    ],
)
async def test_a_proxy_in_one_clients_settings_keeps_that_clients_entries(home, old, claude, name, content, stays):
    gemini = put_docs(home / ".gemini/settings.json", docs(claude))
    put(home / name, content)
    said = (await migrate("--write")).stdout
    assert [path for path in (claude, gemini) if old.url in path.read_text()] == ([home / stays] if stays else [])
    assert (f"~/{name} sets HTTP" in said) == bool(stays)


@pytest.mark.parametrize("own", [None, 'log_level = "warning"\n'])
async def test_a_first_move_takes_an_unusual_port_which_the_plain_command_serves(home, claude, spawn, http, own):
    if own:
        put(home / BRIDGE_FILE, own)
    plan = (await migrate()).stdout
    await migrate("--write")
    url = docs(claude)["url"]
    assert 21200 <= URL(url).port == settings(home)["port"] < 22000
    assert url in plan
    spawn(COMMAND, port=URL(url).port)
    client = await Client(http, url).initialize()
    assert await client.result("count") == {"count": 1}


@pytest.mark.parametrize(("own", "port"), [("port = 3100\n", 3100), ('url = "http://127.0.0.1:9/sse"\n', 3000)])
async def test_a_bridges_file_keeps_its_port(home, claude, own, port):
    put(home / BRIDGE_FILE, own)
    assert f"-> http://127.0.0.1:{port}/docs/mcp" in (await migrate()).stdout


async def test_no_entry_is_pointed_at_another_programs_port(home, claude):
    before, port = files(home), free_port()
    with socket.create_server(("127.0.0.1", port)):
        done = await migrate("--write", "--port", str(port))
    assert (done.returncode, f"port {port} is in use" in done.stderr, files(home)) == (2, True, before)


async def test_a_copy_that_undo_could_not_see_never_reaches_another_server(home, old, claude, spawn, http):
    port = free_port()
    await migrate("--write", "--port", str(port))
    copy = docs(claude)
    await migrate("--undo")
    other = await Scripted().start()
    try:
        put_docs(claude, {"type": "sse", "url": other.url, "headers": {"X-Key": "another"}})
        await migrate("--write", "--port", str(port))
        assert docs(claude)["url"] == f"http://127.0.0.1:{port}/docs-2/mcp"
        spawn(COMMAND, port=port)
        async with http.post(copy["url"], headers=copy["headers"], json={}) as response:
            assert response.status == 404
    finally:
        await other.stop()
    put_docs(claude, {"type": "sse", "url": old.url})
    await migrate("--write")
    assert docs(claude)["url"] == copy["url"]


@pytest.mark.parametrize(
    "line", ['upstream_header = ["X-Key: only"]', 'deny_tool = ["only"]', 'forward_header = ["X-Key"]  # key: only']
)
async def test_undo_keeps_an_edited_table(home, claude, line):
    original = claude.read_bytes()
    await migrate("--write")
    own = home / BRIDGE_FILE
    edited = own.read_text().replace('forward_header = ["X-Key"]', line)
    own.write_text(edited)
    done = await migrate("--undo")
    assert (done.returncode, claude.read_bytes(), own.read_text()) == (0, original, edited)
    assert f"kept the upstream docs in ~/{BRIDGE_FILE}, since you have edited its table" in done.stdout
    assert "Nothing to undo" in (await migrate("--undo")).stdout


async def test_a_table_that_a_later_move_extends_still_counts_as_edited(home, old, claude):
    await migrate("--write")
    put(home / BRIDGE_FILE, (home / BRIDGE_FILE).read_text() + "request_timeout = 5\n")
    put_docs(home / ".cursor/mcp.json", {"url": old.url, "headers": {"X-Team": "a"}})
    await migrate("--write")
    await migrate("--undo")
    table = {"url": old.url, "forward_header": ["X-Key", "X-Team"], "request_timeout": 5}
    assert settings(home)["upstreams"] == {"docs": table}


async def test_finish_keeps_an_edited_table(home, new):
    new.sse_path, new.path = "/sse", None
    path = put_docs(home / ".claude.json", {"type": "sse", "url": new.base + "/sse"})
    await migrate("--write")
    put(home / BRIDGE_FILE, edited := (home / BRIDGE_FILE).read_text() + "request_timeout = 5\n")
    new.path = "/mcp"
    await migrate("--finish")
    assert (docs(path)["url"], (home / BRIDGE_FILE).read_text()) == (new.base + "/mcp", edited)
