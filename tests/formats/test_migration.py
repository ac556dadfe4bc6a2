"""What a release's `migrate --write` left behind: its journal, the user's bridge.toml, and the clients' files."""

import asyncio
import re
import stat
import subprocess
import tomllib

import pytest

from tests.formats import samples
from tests.formats.samples import CLIENTS, OWN_SETTINGS, SERVER_URL, STATE, USER_FILE, each_frozen, put, read
from tests.support.client import Client
from tests.support.processes import COMMAND, free_port
from tests.support.streamable import Streamable

pytestmark = pytest.mark.command


@pytest.fixture
async def old():
    """It speaks only SSE, until it is given a `path`."""
    server = await Streamable().start()
    server.path = None
    yield server
    await server.stop()


class Migrated:
    """A home folder as the release left it. `before` and `after` are its files on each side of the move."""

    def __init__(self, folder, home, old):
        self.home, self.port = home, free_port()
        ports = {samples.BRIDGE_PORT: self.port, samples.SERVER_PORT: old.port}

        def lay(place, text, mode=0o600):
            put(home / place, samples.with_ports(text, ports).replace(samples.HOME, str(home)), mode)

        clients = {file: CLIENTS[file.name] for file in (folder.parent / "clients").iterdir()}
        for place, mode, text in clients.values():
            lay(place, text.replace("URL", SERVER_URL), mode)
        if own := OWN_SETTINGS[folder.name]:
            lay(USER_FILE, own)
        self.before = self.files()
        for file, (place, mode, _) in clients.items():
            lay(place, read(file), mode)
        lay(USER_FILE, read(folder / "bridge.toml"))
        lay(f"{STATE}/migrated.json", read(folder / "migrated.json"))
        self.after = self.files()

    def files(self):
        """The bytes and mode of each, apart from the bridge's own state."""
        paths = (path for path in self.home.rglob("*") if path.is_file() and not path.is_relative_to(self.home / STATE))
        return {path: (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) for path in paths}

    def endpoints(self):
        """The bridge's URLs that the clients' files hold now."""
        pattern = rf"http://127\.0\.0\.1:{self.port}/[\w-]+/mcp"
        return {url for content, _ in self.files().values() for url in re.findall(pattern, content.decode())}


@pytest.fixture(params=each_frozen("migrate/*/migrated.json"))
def migrated(request, home, old):
    return Migrated(request.param.parent, home, old)


async def migrate(*flags):
    done = await asyncio.to_thread(subprocess.run, [COMMAND, "migrate", *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


async def assert_serves(spawn, http, migrated):
    """With no argument, so the port and the upstreams come from the user's file."""
    process = spawn(COMMAND, port=migrated.port)
    for url in migrated.endpoints():
        client = await Client(http, url).initialize()
        assert await client.result("echo", {"url": url}) == {"url": url}
    process.kill()


async def test_the_bridges_file_serves_the_moved_entries(migrated, spawn, http):
    assert migrated.endpoints()
    await assert_serves(spawn, http, migrated)


async def test_undo_restores_each_byte(migrated):
    await migrate("--undo")
    assert migrated.files() == migrated.before
    assert "Nothing to undo" in await migrate("--undo")


async def test_undo_keeps_a_table_that_was_edited_since(migrated, home):
    edited = read(home / USER_FILE).replace("[upstreams.docs]\n", '[upstreams.docs]\nupstream_header = "X-Key: k"\n')
    put(home / USER_FILE, edited)
    assert "kept the upstream docs" in await migrate("--undo")
    assert tomllib.loads(read(home / USER_FILE))["upstreams"]["docs"] == tomllib.loads(edited)["upstreams"]["docs"]


async def test_a_name_that_the_release_gave_goes_to_no_other_server(migrated, other, home):
    await migrate("--undo")
    added = put(home / "project/.cursor/mcp.json", f'{{"mcpServers": {{"docs": {{"url": "{other.url}"}}}}}}')
    await migrate(added, "--write")
    assert "/docs-2/mcp" in read(added)


async def test_write_adds_to_the_journal_and_to_the_bridges_file(migrated, old, other, home, spawn, http):
    def tables():
        return tomllib.loads(read(home / USER_FILE))["upstreams"]

    entries = '{"mcpServers": {"later": { "url":"NEW" }, "same": {"url": "OLD", "headers": {"X-Later": "1"}}}}'
    added = put(home / "project/.cursor/mcp.json", samples.replaced(entries, {"NEW": other.url, "OLD": old.url}))
    before, expected = {**migrated.before, added: migrated.files()[added]}, tables()
    expected["docs"]["forward_header"].append("X-Later")

    assert "Moved 2 entries" in await migrate("--write")
    changed = {path for path, now in migrated.files().items() if now != migrated.after.get(path)}
    assert (changed, tables()) == ({added, home / USER_FILE}, {**expected, "later": {"url": other.url}})
    await assert_serves(spawn, http, migrated)

    await migrate("--undo")
    assert migrated.files() == before


async def test_finish_ends_what_the_release_began(migrated, old, home):
    """An upstream stays if it hides tools for its entry, and so does an entry that runs `mcp-sse-bridge stdio`."""
    tables = tomllib.loads(read(home / USER_FILE))["upstreams"]
    needed = {name: table for name, table in tables.items() if "deny_tool" in table}
    old.path, old.sse_path = "/mcp", None
    flags = [] if "server_name" in read(home / STATE / "migrated.json") else ["--force"]
    assert f"Finished {5 - len(needed)} entries" in await migrate("--finish", *flags)
    now = migrated.files()
    assert sum(content.count(f"{old.base}/mcp".encode()) for content, _ in now.values()) == 5 - len(needed)
    assert migrated.endpoints() == {f"http://127.0.0.1:{migrated.port}/{name}/mcp" for name in needed}
    if needed:
        assert needed.items() <= tomllib.loads(read(home / USER_FILE))["upstreams"].items()

    await migrate("--undo")
    assert migrated.endpoints() == set()
    assert migrated.files().get(home / USER_FILE) == migrated.before.get(home / USER_FILE)
