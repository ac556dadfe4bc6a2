"""What --undo needs. It holds the old entries, secrets and all, so only its user can read it."""

import json
from pathlib import Path
from typing import Any

import msgspec

from bridge.commands.migrate.files import File, as_object, at
from bridge.commands.migrate.jsonc import Hunk, Place
from bridge.commands.places import state_folder
from bridge.errors import UsageError


class Move(msgspec.Struct):
    place: Place
    before: dict[str, Any]
    after: dict[str, Any]
    upstream: str
    endpoint: str


class Edit(msgspec.Struct):
    """What one --write did to one file."""

    path: str
    is_toml: bool
    moves: list[Move]
    hunks: list[Hunk]

    def reversed_in(self, file: File) -> tuple[str, list[Move]]:
        """The file's text with the old entries, and the moves which that takes back."""
        moves = [move for move in self.moves if move.endpoint in str(at(file.content, move.place))]
        changes = {move.place: _merged(move, at(file.content, move.place)) for move in moves}
        if not changes:
            return file.text, []
        # Where the client has not touched them, the entries get their very bytes back.
        pieces, rest = list[str](), file.text
        for old, new in self.hunks:
            head, found, tail = rest.partition(new)
            if found:
                pieces += head, old
                rest = tail
        text = "".join([*pieces, rest])
        return text if file.means(text, changes) else file.edited(changes)[0], moves


def _merged(move: Move, now: Any) -> dict[str, Any]:
    """Keys that the move changed go back, and the others stay as they are now."""
    before, after, merged = move.before, move.after, dict(as_object(now))
    for key in (*before, *after):
        if key not in before:
            merged.pop(key, None)
        elif before[key] != after.get(key):
            merged[key] = before[key]
    # A client may have respelled the URL's key.
    return {key: content for key, content in merged.items() if move.endpoint not in str(content)}


class Journal(msgspec.Struct):
    edits: list[Edit] = []  # the oldest first
    upstreams: dict[str, str] = {}  # those added to the bridge's file, with their URLs
    bridge_text: str | None = None  # that file before the first of them, if it existed
    bridge_port: int | None = None  # the port, if it was added too


def _path() -> Path:
    return state_folder() / "migrated.json"


def load() -> tuple[Journal, File]:
    file = File(_path())
    try:
        return msgspec.convert(file.content, Journal), file
    except msgspec.ValidationError:
        raise UsageError(f"{file.path} is damaged. Without it, earlier moves cannot be undone.") from None


def save(journal: Journal, file: File) -> None:
    file.replace(json.dumps(msgspec.to_builtins(journal), indent=2) if journal.edits or journal.upstreams else None)
