"""The embedded store: session records in a SQLite file, so that a lone bridge's sessions outlive its restarts.

The note that a client's own ID has called a tool is a row too, with no server and no record. So is what a server calls
itself, with that name for its record.
"""

import asyncio
import errno
import hashlib
import math
import sqlite3
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

import msgspec

from bridge.cluster.sqlite_file import SessionFile, T, code_of
from bridge.cluster.store import DOUBT_SECONDS, Done, Owned, Store
from bridge.core.clients.client import Action
from bridge.core.clients.record import RECORD_VERSION, Record, lifetime_of, use_lifetime_of
from bridge.core.status.clients import STORED
from bridge.errors import Failure
from bridge.logs import log
from bridge.settings import Settings

Row = tuple[str, str, int, float, bytes]

# The process before this one may still be writing its last records, and must not undo an adoption.
_SAVE = """
    INSERT INTO sessions VALUES (?, ?, ?, ?, ?) ON CONFLICT (key) DO UPDATE
    SET server = excluded.server, epoch = excluded.epoch, expires = excluded.expires, record = excluded.record
    WHERE excluded.epoch >= epoch
"""
# Changes are gathered for this long, and then written together.
_BATCH_SECONDS = 0.2
_BATCH = 1000
_BATCH_BYTES = 1 << 20
# These pass, and the file may then have a session that cannot be read now.
_PASSING = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)
_RETRY_SECONDS = 2.0
_PURGE_SECONDS = 3600.0
# While the file cannot be used, so many changes are kept.
_MAX_UNWRITTEN = 200_000
_UNUSABLE = (OSError, sqlite3.Error)


class SqliteStore(Store):
    """One file for each port. Only one thread touches it. Only a new ID and a first tool call wait for a write.

    While the file cannot be used, this says so once, keeps what it has to write, and tries again.
    """

    keeps_records = True

    def __init__(self, path: Path, may_be_recreated: bool) -> None:
        super().__init__()
        self._file = SessionFile(path, may_be_recreated)
        self._thread = ThreadPoolExecutor(1, "store")
        self._has_worked = False
        self._closed = False
        self._unwritten: dict[str, Owned | None] = {}  # by key; None for one that has ended
        self._writer: asyncio.Task[None] | None = None
        self._hurry = asyncio.Event()
        self._closing = False
        self._waiting: list[Callable[[], object]] = []  # for the next write
        self._purge_at = 0.0

    async def start(self, owned: Callable[[], Iterable[Owned]], let_go: Callable[[Owned], None]) -> None:
        self._owned = owned
        with suppress(*_UNUSABLE):
            await self._purge()

    async def _purge(self) -> None:
        self._purge_at = time.monotonic() + _PURGE_SECONDS
        await self._run(lambda file: file.execute("DELETE FROM sessions WHERE expires < ?", [time.time()]).rowcount)

    def write(self, client: Owned, action: Action, done: Done, *, durable: bool) -> None:
        self._write_later(client, ended=action != "release" and client.closed)
        if action == "delete" and client.use_key:
            self._unwritten[client.use_key] = None
        if done and durable and self._writer and not self.problem:
            self._waiting.append(done)
            self._hurry.set()
        elif done:
            if durable:
                self._file.note_gap()
            done()

    async def may_have_called(self, use_key: str) -> bool:
        query = "SELECT 1 FROM sessions WHERE key = ? AND expires > ?"
        try:
            row = await self._run(lambda file: file.execute(query, (use_key, time.time())).fetchone())
        except _UNUSABLE:
            return True
        doubtful = self.problem or time.time() < self._file.last_gap() + DOUBT_SECONDS
        return bool(doubtful or (row and not self._has_ended(use_key)))

    async def look_up(self, key: str, settings: Settings) -> Record | None:
        query = "SELECT record FROM sessions WHERE key = ? AND server = ? AND expires > ?"
        wanted = key, _server(settings), time.time()
        try:
            row = None if self._has_ended(key) else await self._run(lambda file: file.execute(query, wanted).fetchone())
        except _UNUSABLE as error:
            if code_of(error) in _PASSING or getattr(error, "errno", 0) in (errno.EMFILE, errno.ENFILE):
                raise Failure("store_unavailable", "the file of sessions is busy. Try again shortly.") from None
            return None
        if row is None or self._has_ended(key):
            return None
        try:
            record = msgspec.json.decode(row[0], type=Record)
        except (msgspec.DecodeError, TypeError, ValueError):
            return None
        return record if record.version == RECORD_VERSION else None

    async def server_name(self, key: str) -> str:
        query = "SELECT record FROM sessions WHERE key = ?"
        with suppress(*_UNUSABLE):
            for (name,) in await self._run(lambda file: file.execute(query, [key]).fetchall()):
                return bytes(name).decode()
        return ""

    async def remember_server_name(self, key: str, name: str) -> None:
        with suppress(*_UNUSABLE):
            await self._run(partial(_store, [(key, "", 0, math.inf, name.encode(errors="replace"))], []))

    async def claim(self, key: str, record: Record, settings: Settings) -> bool:
        with suppress(*_UNUSABLE):  # the row of an earlier client with this ID may have a later epoch
            await self._run(partial(_store, [], [(key,)]))
        return True

    async def adopt(self, key: str, record: Record) -> Record | None:
        called = record.called or int(record.created <= self._file.last_gap())
        return msgspec.structs.replace(record, epoch=record.epoch + 1, called=called)

    async def close(self) -> None:
        self._closing = True
        self._hurry.set()
        if self._writer:
            await self._writer
        await asyncio.get_running_loop().run_in_executor(self._thread, self._file.close)
        self._closed = True
        self._thread.shutdown()

    def _has_ended(self, key: str) -> bool:
        return key in self._unwritten and self._unwritten[key] is None

    def _write_later(self, session: Owned, *, ended: bool = False) -> None:
        if not self._closed and session.transport in STORED and session.revision:
            if self.problem and len(self._unwritten) >= _MAX_UNWRITTEN:
                del self._unwritten[next(iter(self._unwritten))]
            self._unwritten[session.key] = None if ended else session
            if ended and self.problem and not self._has_worked:  # so the file cannot have it
                del self._unwritten[session.key]
            self._writer = self._writer or asyncio.create_task(self._write())

    async def _write(self) -> None:
        try:
            while self._unwritten or self._waiting:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_RETRY_SECONDS if self.problem else _BATCH_SECONDS):
                        await self._hurry.wait()
                last_try = self._closing
                if not last_try:
                    self._hurry.clear()
                waiting = self._waiting
                self._waiting = []
                with suppress(*_UNUSABLE):
                    while self._unwritten:
                        await self._write_batch()
                    if time.monotonic() > self._purge_at:
                        await self._purge()
                if waiting and self.problem:
                    self._file.note_gap()
                for done in waiting:
                    done()
                if last_try:
                    break
        finally:
            self._writer = None

    async def _write_batch(self) -> None:
        saved, rows, ended = self._next_batch()
        try:
            await self._run(partial(_store, rows, ended))
        except _UNUSABLE:
            self._unwritten = {**saved, **self._unwritten}
            raise
        for (key,) in ended:
            if self._has_ended(key):  # else a client has opened under the same ID meanwhile
                del self._unwritten[key]
        if self.problem:
            self.problem = ""
            log.info("the file of sessions works again", file=str(self._file.path))

    def _next_batch(self) -> tuple[dict[str, Owned], list[Row], list[tuple[str]]]:
        """A save leaves the list, and so may be asked for again. An end stays until it is written, for `look_up`."""
        saved = dict[str, Owned]()
        rows = list[Row]()
        ended = list[tuple[str]]()
        size = 0
        for key, session in list(islice(self._unwritten.items(), _BATCH)):
            if session is None:
                ended.append((key,))
            elif size < _BATCH_BYTES:
                del self._unwritten[key]
                saved[key] = session
                rows.append(row := _row(session))
                size += len(row[-1])
                if session.use_key and session.server_state.called:
                    self._unwritten.pop(session.use_key, None)
                    rows.append((session.use_key, "", 0, time.time() + use_lifetime_of(session.upstream.settings), b""))
        return saved, rows, ended

    async def _run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Raises one of _UNUSABLE."""
        try:
            if self._closed:
                raise sqlite3.ProgrammingError("the bridge has shut down")
            outcome, replaced = await asyncio.get_running_loop().run_in_executor(self._thread, self._file.attempt, work)
        except _UNUSABLE as error:
            if not self.problem:
                cause = error.strerror if isinstance(error, OSError) else str(error)
                text = "sessions will not outlive a restart: set --state-dir to a writable folder, or --store memory"
                log.warning(text, file=str(self._file.path), cause=cause)
            self.problem = "the file of sessions cannot be used"
            raise
        self._has_worked = True
        for session in self._owned() if replaced else ():
            self._write_later(session)
        return outcome


def _server(settings: Settings) -> str:
    """A session goes on only at the server that it was opened with. The URL may hold a secret."""
    server = ascii((settings.url or settings.command, settings.sharing == "single"))
    return hashlib.sha256(server.encode()).hexdigest()[:32]


def _row(session: Owned) -> Row:
    record = session.record()
    upstream = session.upstream
    expires = upstream.clock.unix_time(session.last_used) + lifetime_of(upstream.settings)
    return session.key, _server(upstream.settings), record.epoch, expires, msgspec.json.encode(record)


def _store(rows: list[Row], ended: list[tuple[str]], database: sqlite3.Connection) -> None:
    database.executemany("DELETE FROM sessions WHERE key = ?", ended)
    database.executemany(_SAVE, rows)
