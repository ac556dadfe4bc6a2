"""What --undo and --finish need. It holds the old entries, secrets and all, so only its user can read it."""

import json
import os
from pathlib import Path
from typing import Any

import msgspec

from bridge.errors import UsageError
from bridge.migrate.clients import TYPE_KEYS, URL_KEYS
from bridge.migrate.endpoints import Endpoints
from bridge.migrate.entries import runs_bridge
from bridge.migrate.files import File
from bridge.migrate.trees import Hunk, Place, as_object, at, texts_in
from bridge.places import state_folder

# Version 1 has no move without an upstream, and lacks the fields that have a default.
VERSION = 2
# Keys of an entry with a URL. They would have no effect in an entry that is restored to its wrapper.
_HEADER_KEYS = ("headers", "http_headers", "env_http_headers", "bearer_token_env_var")
# What 0.3.0 and earlier put into a table. Their journals have no record of it.
_WRITTEN_KEYS = ("url", "forward_header", "deny_tool")
_WRITTEN_SETTINGS: tuple[tuple[str, Any], ...] = (
    *(("sessions", "prefer"), ("sharing", "caller"), ("upstream_login", True), ("upstream_header", [])),
    *(("upstream_insecure", False), ("forward_auth", True), ("forward_query", True)),
)


class Move(msgspec.Struct):
    place: Place
    before: dict[str, Any]
    after: dict[str, Any]
    upstream: str  # these two are empty for an entry that runs `mcp-sse-bridge stdio`
    endpoint: str
    address: str = ""  # of its server
    server_name: str = ""  # as that called itself

    def holds(self, now: dict[str, Any], endpoints: Endpoints) -> bool:
        """Whether that entry still leads where the move has put it."""
        if self.upstream:
            return self.upstream in endpoints.names_in(" ".join(texts_in(now)))
        return runs_bridge(now) and any(text.partition("?")[0] == self.address for text in texts_in(now))

    def would_lose(self, now: dict[str, Any], endpoints: Endpoints) -> bool:
        """Whether going back would drop an edit made since, such as a new key in the query."""
        replaced = {key for key in (*self.before, *self.after) if self.before.get(key) != self.after.get(key)}
        replaced.update(URL_KEYS, (*_HEADER_KEYS, "env") if "command" in replaced else ())

        def gist(entry: dict[str, Any]) -> dict[str, str]:
            """A client may respell the URL's key and the type, and write out empty defaults."""
            return {
                "url" if key in URL_KEYS else key: endpoints.pattern.sub(
                    r"\g<path>", json.dumps(content, sort_keys=True, default=str)
                )
                for key, content in entry.items()
                if content and key in replaced and not (key in TYPE_KEYS and isinstance(content, str))
            }

        return gist(now) != gist(self.after)

    def reversed_in(self, now: dict[str, Any]) -> dict[str, Any]:
        """Keys that the move changed go back, and the others stay as they are now."""
        merged = dict(now)
        for key in (*self.before, *self.after, *URL_KEYS, *TYPE_KEYS):
            if key not in self.before:
                merged.pop(key, None)
            elif self.before[key] != self.after.get(key):
                merged[key] = self.before[key]
        return merged


class Edit(msgspec.Struct):
    """What one --write did to one file."""

    path: str
    is_toml: bool
    moves: list[Move]
    hunks: list[Hunk]
    client: str = ""  # as for --client

    def file(self) -> File:
        return File(Path(self.path), is_toml=self.is_toml)

    def reversed_in(self, file: File, moves: list[Move]) -> str:
        """The file's text with the old entries of these moves."""
        changes = {move.place: move.reversed_in(as_object(at(file.content, move.place))) for move in moves}
        if not changes:
            return file.text
        # Where the client has not touched them, the entries get their very bytes back.
        pieces: list[str] = []
        rest = file.text
        for old, new in self.hunks:
            head, found, tail = rest.partition(new)
            if found:
                pieces += head, old
                rest = tail
        text = "".join([*pieces, rest])
        return text if file.means(text, changes) else file.edited(changes)[0]


class Journal(msgspec.Struct):
    version: int = VERSION
    edits: list[Edit] = []  # the oldest first
    upstreams: dict[str, str] = {}  # those added to the bridge's file, with their URLs
    bridge_text: str | None = None  # that file before the first of them, if it existed
    bridge_port: int | None = None  # the port, if it was added too
    old_ports: list[int] = []  # those that the bridge has left, while some entry may still have one
    # These two are absent from a journal of 0.3.0 or earlier.
    tables: dict[str, dict[str, Any]] = {}  # what was written for each of `upstreams`
    # Each name that an entry was ever given, with the addresses that it has led to. This outlasts --undo, since a
    # copy of the entry may be anywhere, and would send its keys to whichever server has that name next.
    names: dict[str, list[str]] = {}

    @property
    def moves(self) -> list[Move]:
        return [move for edit in self.edits for move in edit.moves]

    def endpoints(self) -> Endpoints:
        return Endpoints([move.endpoint for move in self.moves if move.endpoint], self.old_ports)

    def adopt(self, named: Path) -> bool:
        """Whether that is a missing file under its new name. Its edits are then that file's."""
        real = os.path.realpath(named)
        missing = [edit for edit in self.edits if not os.path.exists(edit.path)]
        if not (missing and os.path.isfile(real)):
            return False
        content = File(named, is_toml=named.suffix.lower() == ".toml").content
        endpoints = self.endpoints()
        fitting = {
            edit.path
            for edit in missing
            for move in edit.moves
            if move.holds(as_object(at(content, move.place)), endpoints)
        }
        # Of several, the wrong one would give it another project's keys.
        if found := len(fitting) == 1 and all(edit.path != real for edit in self.edits):
            for edit in missing:
                edit.path = real if edit.path in fitting else edit.path
        return found

    def note_names(self) -> None:
        for name, address in (*self.upstreams.items(), *((move.upstream, move.address) for move in self.moves)):
            if name:
                self.names[name] = sorted({*self.names.get(name, ()), address} - {""})

    def wrote(self, name: str, table: dict[str, Any]) -> bool:
        """Whether that table holds only what `migrate` put there."""
        if name in self.tables:
            return table == self.tables[name]
        plain = all(key in _WRITTEN_KEYS or (key, value) in _WRITTEN_SETTINGS for key, value in table.items())
        return plain and table.get("url") == self.upstreams.get(name)

    def disown(self, name: str) -> None:
        """That upstream is gone, or is the user's from now on."""
        del self.upstreams[name]
        self.tables.pop(name, None)

    def address_of(self, move: Move) -> str:
        return move.address or self.upstreams.get(move.upstream, "")


def path() -> Path:
    return state_folder() / "migrated.json"


def load() -> tuple[Journal, File]:
    file = File(path())
    if as_object(file.content).get("version", VERSION) not in (1, VERSION):
        raise UsageError(f"{file.path} was written by a newer mcp-sse-bridge. Upgrade this one.")
    try:
        journal = msgspec.convert(file.content, Journal)
    except msgspec.ValidationError:
        raise UsageError(f"{file.path} is damaged. Without it, earlier moves cannot be undone.") from None
    journal.note_names()
    return journal, file


def save(journal: Journal, file: File) -> None:
    """`file` is the one that `load` gave, and can be saved once."""
    journal.version = VERSION
    journal.note_names()
    if not journal.upstreams:
        journal.bridge_text = None  # it may hold keys
    needed = journal.edits or journal.names or journal.old_ports
    file.replace(json.dumps(msgspec.to_builtins(journal), indent=2) if needed else None)
