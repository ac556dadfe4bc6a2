"""--access-log: one line for each call. Its lines have a template of their own, which is quicker."""

import hashlib
import json
import re
import time
from functools import lru_cache

from bridge import logs
from bridge.core.call import Call
from bridge.core.caller import Caller
from bridge.core.clock import Clock
from bridge.wire.message import Message, Outcome

_PLAIN_WORD = re.compile(r"[\w./:@-]+", re.ASCII)
_FIELDS = ("caller", "address", "upstream", "client", "session", "method", "tool", "outcome")
_TEXT = "%s.%06dZ [info     ] call " + " ".join(f"{name}=%s" for name in _FIELDS)
_TEXT += " ms=%.1f request_bytes=%d response_bytes=%d"
_JSON = '{"timestamp": "%s.%06dZ", "level": "info", "event": "call", ' + ", ".join(f'"{name}": %s' for name in _FIELDS)
_JSON += ', "ms": %.1f, "request_bytes": %d, "response_bytes": %d}'


# Lines are made and written together, at most this long after their calls.
_BATCH_SECONDS = 0.05


class AccessLog:
    """An observer of calls. Its lines look like the rest of the log, and go out whatever --log-level is."""

    def __init__(self, clock: Clock, form: str) -> None:
        self._clock = clock
        self._template, self._quoted = (_JSON, _json_string) if form == "json" else (_TEXT, _word)
        self._unwritten: list[tuple[float, Caller, tuple[str, ...], float, int, int]] = []

    def began(self, call: Call) -> None:
        """The line waits for the outcome."""

    def ended(self, call: Call, outcome: Outcome, kind: str) -> None:
        assert call.client is not None
        if not self._unwritten:
            self._clock.after(_BATCH_SECONDS, self.flush)
        texts = call.upstream.label, call.client.name, call.session_name, call.method[:80], call.target, kind
        now, response_bytes = self._clock.now, outcome.size if isinstance(outcome, Message) else 0
        self._unwritten.append((now, call.caller, texts, now - call.received, call.message.size, response_bytes))

    def flush(self) -> None:
        lines = []
        for at, caller, texts, seconds, *sizes in self._unwritten:
            second, fraction = divmod(at + self._clock.unix_offset, 1)
            words = map(self._quoted, (_fingerprint(caller), caller.address, *texts))
            lines.append(self._template % (_second(second), fraction * 1e6, *words, seconds * 1000, *sizes))
        self._unwritten.clear()
        if lines:
            logs.stderr.print("\n".join(lines))


def _fingerprint(caller: Caller) -> str:
    """The start of the SHA-256 of what tells a caller from others. For a bridge token alone, that is the token's."""
    credentials = caller.credentials
    parts = (*caller.binding, *(content for _, content in credentials.headers), credentials.query)
    told_by = "\n".join(filter(None, parts))
    return hashlib.sha256(told_by.encode(errors="replace")).hexdigest()[:8] if told_by else ""


@lru_cache(maxsize=1)
def _second(unix_time: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(unix_time))


@lru_cache(maxsize=1024)
def _word(text: str) -> str:
    return text if _PLAIN_WORD.fullmatch(text) else repr(text)


@lru_cache(maxsize=1024)
def _json_string(text: str) -> str:
    return json.dumps(text)
