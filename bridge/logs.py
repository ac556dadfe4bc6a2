"""Logging. Event names are constants, and whatever a peer wrote goes in a field, where it is escaped."""

import json
import logging
import os
import select
import stat
import sys
import threading
import traceback
from contextlib import suppress
from datetime import UTC, datetime
from functools import partialmethod
from typing import TextIO

_MAX_PAYLOAD = 2000
_MAX_BACKLOG = 4 << 20  # bytes that wait for a slow reader; about 25,000 lines
_FLUSH_SECONDS = 2.0

LEVELS = ("debug", "info", "warning", "error")


class _Log:
    """In an embedding application its lines go to structlog. The command writes them itself.

    That spares the command structlog's import, which loads rich and is a seventh of its start and its memory.
    """

    form = ""  # "text" or "json", once the command has configured it
    levels: tuple[str, ...] = LEVELS

    def write(self, level: str, event: str, exc_info: BaseException | None = None, **fields: object) -> None:
        if not self.form:
            import structlog

            getattr(structlog.get_logger(), level)(event, **fields, **({"exc_info": exc_info} if exc_info else {}))
        elif level in self.levels:
            now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
            trace = {"exception": "".join(traceback.format_exception(exc_info)).rstrip()} if exc_info else {}
            if self.form == "json":
                line = json.dumps({**fields, "event": event, "level": level, "timestamp": now, **trace}, default=repr)
            else:
                pairs = "".join(f" {name}={content!r}" for name, content in fields.items())
                line = "\n".join([f"{now} [{level:<9}] {event}{pairs}", *trace.values()])
            stderr.print(line)

    debug = partialmethod(write, "debug")
    info = partialmethod(write, "info")
    warning = partialmethod(write, "warning")
    error = partialmethod(write, "error")


log = _Log()


class Outlet:
    """A standard stream whose writer never waits and never fails. A line that cannot go out is dropped and counted.

    A file has no reader to wait for, and is written at once. Anything else is written by a thread, because to make
    the descriptor non-blocking would change it for every process that shares it.
    """

    def __init__(self, stream: TextIO | None) -> None:
        self.dropped = 0
        self._reported = 0
        self._backlog: list[bytes] = []  # a line stays here until it has been written
        self._backlog_size = 0
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._descriptor, self._encoding, self._direct = -1, "utf-8", True
        if stream:  # Python has none for a descriptor that was closed when it started
            with suppress(OSError, ValueError):
                self._descriptor, self._encoding = stream.fileno(), stream.encoding
                self._direct = stat.S_ISREG(os.fstat(self._descriptor).st_mode)

    def print(self, text: str) -> None:
        line = (text + "\n").encode(self._encoding, "backslashreplace")
        with self._changed:
            if self._direct:
                self._count(self._write(line))
            elif self._backlog_size >= _MAX_BACKLOG:
                self.dropped += line.count(b"\n")
            else:
                self._backlog.append(line)
                self._backlog_size += len(line)
                self._changed.notify_all()
                if self._thread is None:
                    self._thread = threading.Thread(target=self._write_backlog, daemon=True)
                    self._thread.start()

    def flush(self) -> None:
        """Before the process exits. A reader that has stopped does not hold that up for long."""
        with self._changed:
            self._changed.wait_for(lambda: not self._backlog, _FLUSH_SECONDS)

    def _write_backlog(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog)
                count, data = len(self._backlog), b"".join(self._backlog)
            lost = self._write(data)
            with self._changed:
                del self._backlog[:count]
                self._backlog_size -= len(data)
                self._count(lost)
                self._changed.notify_all()

    def _write(self, data: bytes) -> int:
        """Returns how many lines were lost."""
        written = 0
        with suppress(OSError, ValueError):
            while written < len(data):
                try:
                    written += os.write(self._descriptor, memoryview(data)[written:])
                except BlockingIOError:  # another process has made it non-blocking
                    select.select([], [self._descriptor], [])
        return data.count(b"\n", written)

    def _count(self, lost: int) -> None:
        self.dropped += lost
        if self.dropped > self._reported and not lost and self._backlog_size < _MAX_BACKLOG:
            unreported, self._reported = self.dropped - self._reported, self.dropped
            log.error("log lines were dropped", count=unreported)


stdout, stderr = Outlet(sys.__stdout__), Outlet(sys.__stderr__)


class _Payloads:
    """Checked before each message, where even a disabled log call would cost too much."""

    enabled = False

    def log(self, direction: str, body: bytes | bytearray) -> None:
        log.debug(direction, payload=body[:_MAX_PAYLOAD].decode(errors="replace"))


payloads = _Payloads()


def _hide_request(record: logging.LogRecord) -> bool:
    """aiohttp's errors quote the request line or a header, which may hold a credential."""
    error = record.exc_info[1] if record.exc_info else None
    if quotes := type(error).__module__.startswith("aiohttp."):
        log.info("refused a malformed HTTP request", cause=type(error).__name__)
    return not quotes


server_logger = logging.getLogger("bridge.server")
server_logger.addFilter(_hide_request)


class _Libraries(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        level = "error" if record.levelno >= logging.ERROR else "warning"
        log.write(level, "library", error, logger=record.name, text=record.getMessage())


def configure(level: str, form: str) -> None:
    log.form, log.levels = form, LEVELS[LEVELS.index(level) :]
    logging.basicConfig(level=logging.WARNING, handlers=[_Libraries()], force=True)
    logging.captureWarnings(True)  # else they go straight to standard error, and wait for it
    payloads.enabled = level == "debug"
