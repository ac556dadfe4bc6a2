"""Turns a client's MCP configuration into a bridge.toml and a configuration that points at the bridge."""

import itertools
import json
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, urlsplit

import json5
import tomli_w

from bridge.commands.sources import read_text
from bridge.core.caller import AUTH_HEADERS
from bridge.errors import UsageError
from bridge.settings import NEVER_FORWARDED, ROUTES, Settings, check, is_loopback
from bridge.wire.scrub import printable

Entry = dict[str, Any]

OUTPUT = Path("bridge.toml")
_URL_KEYS = ("url", "serverUrl")  # the second is Windsurf's
_TYPE_KEYS = ("type", "transport")


class _UnsureError(Exception):
    pass


def migrate(file: Path, port: int | None, force: bool) -> None:
    configuration = _read(file)
    entries = list(_entries(configuration))
    if not entries:
        raise UsageError(f'{file} has no entries under "mcpServers" or "servers"')
    port = _free_port(port, entries)
    upstreams: dict[str, Entry] = {}
    notes = []
    for name, entry in entries:
        try:
            if key := _sse_url_key(entry):
                notes.append(f"moved {name!r} to {_move(name, entry, key, upstreams, port)}")
        except _UnsureError as doubt:
            notes.append(f"unsure of {name!r}, so left it as it is: {doubt}")
    if upstreams:
        _write(tomli_w.dumps({"port": port, "upstreams": upstreams}), file, force)
        notes.append(
            f"wrote {OUTPUT}. Run `mcp-sse-bridge --config {OUTPUT}`, and give the client the JSON printed here."
        )
        notes.append(f"{file} is unchanged; its comments, if any, are not in the new JSON.")
    else:
        notes.append(f"found no SSE entry to move, so {OUTPUT} was not written.")
    print(json.dumps(configuration, indent=2), flush=True)
    print("\n".join(map(printable, notes)), file=sys.stderr)


def _read(file: Path) -> Any:
    try:
        return json5.loads(read_text(file), allow_duplicate_keys=False)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{file} is not valid JSON: {str(error).replace('<string>:', 'line ')}") from None


def _write(text: str, source: Path, force: bool) -> None:
    try:
        if OUTPUT.exists() and OUTPUT.samefile(source):
            raise UsageError(f"{OUTPUT} is the file being read. Run this in another folder.")
        with OUTPUT.open("w" if force else "x", encoding="utf-8") as output:
            output.write(text)
    except FileExistsError:
        raise UsageError(f"{OUTPUT} exists already. Use --force to replace it.") from None
    except OSError as error:
        raise UsageError(f"cannot write {OUTPUT}: {error.strerror}") from None


def _entries(configuration: Any) -> Iterator[tuple[str, Any]]:
    """Also those under "mcp" in VS Code's settings, and under each of Claude Code's "projects"."""
    top = _object(configuration)
    for place in (top, top.get("mcp"), *_object(top.get("projects")).values()):
        for key in ("mcpServers", "servers"):
            yield from _object(_object(place).get(key)).items()


def _object(content: Any) -> Entry:
    return content if isinstance(content, dict) else {}


def _free_port(wanted: int | None, entries: list[tuple[str, Any]]) -> int:
    taken = {}
    for name, entry in entries:
        for key in _URL_KEYS:
            with suppress(ValueError):
                url = urlsplit(str(_object(entry).get(key, "")).strip())
                if is_loopback(url.hostname or "") or url.hostname == "0.0.0.0":
                    taken[url.port] = name
    if wanted is None:
        return next(port for port in itertools.count(Settings.port) if port not in taken)
    if not 0 < wanted < 65536:
        raise UsageError("--port must be between 1 and 65535")
    if wanted in taken:
        raise UsageError(f"port {wanted} is in use by the entry {taken[wanted]!r}. Choose another with --port.")
    return wanted


def _sse_url_key(entry: Any) -> str | None:
    """The key of the entry's URL, if that is an SSE server's."""
    if not isinstance(entry, dict):
        raise _UnsureError("it is not an object")
    key = next((key for key in _URL_KEYS if isinstance(entry.get(key), str)), None)
    kind = next((str(entry[key]).strip().lower() for key in _TYPE_KEYS if entry.get(key)), None)
    if key is None:
        if re.search(r"https?://\S*/sse\b", str(entry.get("args"))):
            raise _UnsureError("it runs a command that seems to reach an SSE URL")
        if kind == "sse" or "command" not in entry:
            raise _UnsureError("it has no url")
        return None
    try:
        url = urlsplit(entry[key].strip())
        if "${" in _bare(url):
            raise _UnsureError("its address holds a variable that only the client can fill in")
        check("url", _bare(url))
    except (ValueError, UsageError):
        raise _UnsureError("its URL is not an http:// or https:// URL") from None
    last = url.path.rstrip("/").rpartition("/")[2].lower()
    if kind == "sse" or (kind is None and last == "sse"):
        return key
    if last == "sse" or (kind is None and last != "mcp"):
        raise _UnsureError('neither type nor path settles its transport. If `check` passes, set "type": "sse".')
    return None


def _bare(url: SplitResult) -> str:
    return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"


def _move(name: str, entry: Entry, key: str, upstreams: dict[str, Entry], port: int) -> str:
    """Headers, query and user info stay with the client, and the bridge forwards them."""
    url = urlsplit(entry[key].strip())
    table: Entry = {"url": _bare(url)}
    always = [header.lower() for header in AUTH_HEADERS]
    headers = [header for header in _object(entry.get("headers")) if header.lower() not in always]
    if headers := [header for header in headers if not NEVER_FORWARDED.fullmatch(header)]:
        try:
            check("forward_header", headers)
        except UsageError:
            raise _UnsureError("one of its headers has a name that HTTP does not allow") from None
        table["forward_header"] = headers
    stem = re.sub(r"[^A-Za-z0-9_-]+", "-", name).strip("-") or "server"
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    chosen = next(each for each in names if each not in ROUTES and upstreams.get(each, table) == table)
    upstreams[chosen] = table
    login = "".join(url.netloc.rpartition("@")[:2])
    entry[key] = SplitResult("http", f"{login}127.0.0.1:{port}", f"/{chosen}/mcp", url.query, "").geturl()
    entry.update({key: "http" for key in _TYPE_KEYS if entry.get(key)})
    return f"http://127.0.0.1:{port}/{chosen}/mcp"
