"""Finds the clients' files, and says whose a file is."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from bridge.errors import UsageError
from bridge.migrate import clients
from bridge.migrate.clients import CLIENTS, UNKNOWN, Client
from bridge.migrate.files import File
from bridge.migrate.trees import at, matching

_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")


class ClientFile(NamedTuple):
    client: Client
    file: File
    is_users: bool  # and not a project's, which may come from a stranger
    guessed: bool = False  # its client, from what it holds

    def why_shared(self) -> str | None:
        """How the file gets to other people or other machines, if it does."""
        if self.is_users and any(existing(self.client.sync_records)):
            return f"{self.client.name} syncs this file"
        if self.file.is_in_synced_folder():
            return "this file is in a synced folder"
        return "git tracks this file" if self.file.is_tracked() else None


def existing(patterns: Iterable[str]) -> Iterator[Path]:
    for pattern in patterns:
        folder = ""
        if variable := _VARIABLE.match(pattern):
            named = os.environ.get(variable[1], "")
            # The XDG specification has a relative path ignored.
            folder = named if os.path.isabs(named) or not variable[1].startswith("XDG_") else ""
            if not (folder or variable[2]):
                continue
            pattern = ("" if folder else variable[2]) + pattern[variable.end() :]
        if pattern.startswith("~"):
            folder, pattern = os.path.expanduser("~"), pattern[1:]
        found = sorted(glob.glob(glob.escape(folder) + pattern))
        yield from (Path(path).absolute() for path in found if os.path.isfile(path))


def _paths() -> Iterator[tuple[Client, Path, bool]]:
    seen = set()
    for is_users in (True, False):
        for client in CLIENTS:
            for path in existing(client.user_files if is_users else client.project_files):
                if (real := os.path.realpath(path)) not in seen:
                    seen.add(real)
                    yield client, path, is_users


def all_files(problems: list[str]) -> Iterator[ClientFile]:
    """The user's, and those of the project in this folder. `problems` gets a line for each that cannot be read."""
    for client, path, is_users in _paths():
        try:
            yield ClientFile(client, read(path), is_users)
        except UsageError as error:
            problems.append(str(error))


def all_texts(more: Iterable[Path]) -> dict[Path, str]:
    """Of every client's file that is there, sound or not, by its real path."""
    unread = existing(pattern for patterns in clients.UNREAD.values() for pattern in patterns)
    texts = {}
    for path in dict.fromkeys(map(Path.resolve, (*more, *(path for _, path, _ in _paths()), *unread))):
        with suppress(OSError):
            texts[path] = path.read_bytes().decode(errors="replace")
    return texts


def unread_files() -> Iterator[tuple[str, Path]]:
    """Those of clients that `migrate` cannot edit, if they mention SSE. Each comes with its client's name."""
    for name, patterns in clients.UNREAD.items():
        for path in existing(patterns):
            with suppress(OSError):
                if re.search(rb"(?i)\bsse\b|mcp-remote|mcp-proxy|supergateway", path.read_bytes()):
                    yield name, path


def read(path: Path) -> File:
    return File(path, is_toml=path.suffix.lower() == ".toml")


def client_called(name: str) -> Client:
    wanted = re.sub(r"[\s_]+", "-", name.strip().lower())
    exact = [client for client in CLIENTS if wanted in (client.id, client.id.replace("-", ""))]
    found = exact or [client for client in CLIENTS if client.id.startswith(wanted + "-")]
    if len(found) != 1:
        raise UsageError("--client must be one of " + ", ".join(sorted(client.id for client in CLIENTS)))
    return found[0]


def identify(file: File, client: Client | None = None) -> ClientFile:
    """Unless the `client` is given: by where the file is, else by how its path ends, else by what it holds."""
    for owner, path, is_users in _paths():
        if path.resolve() == file.real:
            return ClientFile(client or owner, file, is_users)
    path = file.path.absolute()
    endings = [(len(ending), each) for each in CLIENTS for ending in _endings(each) if path.match(ending)]
    if client or endings:
        return ClientFile(client or max(endings, key=lambda pair: pair[0])[1], file, False)
    shaped = (each for each in CLIENTS if any(_shows(file, sign) for sign in each.shape))
    return ClientFile(next(shaped, UNKNOWN), file, False, guessed=True)


def _endings(client: Client) -> Iterator[str]:
    """What of its files' paths is its own, wherever a home folder or a project is."""
    for pattern in (*client.user_files, *client.project_files):
        rest = pattern.removeprefix(clients.APP).removeprefix(clients.XDG)
        rest = _VARIABLE.sub(lambda variable: variable[2] or "", rest).removeprefix("~").lstrip("/")
        if rest:
            yield rest
        if client.id.partition("-")[0] in (name := rest.rpartition("/")[2]):
            yield name


def _shows(file: File, sign: str) -> bool:
    pattern, _, wanted = sign.partition("=")
    values = (at(file.content, place) for place in matching(file.content, pattern))
    return any(not wanted or (isinstance(value, str) and re.fullmatch(wanted, value)) for value in values)
