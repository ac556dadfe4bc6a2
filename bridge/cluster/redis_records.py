"""Session records on their way to and from Redis."""

from collections import deque
from collections.abc import Callable, Iterable
from itertools import chain, islice
from typing import Any

import msgspec

from bridge.cluster.redis_link import Link
from bridge.core.sessions.record import RECORD_VERSION, Record, lifetime_of
from bridge.core.sessions.session import Session
from bridge.errors import Failure
from bridge.settings import Settings

_BATCH = 200
_MAX_FORGOTTEN = 10_000  # the latest ends of sessions, which a new primary may not have heard of


class Backlog:
    """The changes that one replica has yet to write. Only the latest of each session counts."""

    def __init__(self, replica_id: str) -> None:
        self.unwritten: dict[str, tuple[Session | None, str]] = {}  # by session key, each with its action
        self._replica_id = replica_id
        self._forgotten = deque[str](maxlen=_MAX_FORGOTTEN)

    def add(self, session: Session, action: str) -> None:
        self.unwritten[session.key] = session, action
        if action == "forget":
            self._forgotten.append(session.key)

    def add_all(self, owned: Iterable[Session]) -> None:
        """A store that was away may be back empty, from an old snapshot, or as a replica that lagged."""
        for session in owned:
            self.unwritten.setdefault(session.key, (session, "save"))
        for key in self._forgotten:
            self.unwritten.setdefault(key, (None, "forget"))

    def forgets(self, key: str) -> bool:
        return key in self.unwritten and self.unwritten[key][1] == "forget"

    async def write_some(self, link: Link, let_go: Callable[[Session], None]) -> None:
        """What fails stays. `let_go` hears of each session that another replica has adopted."""
        batch = list(islice(self.unwritten.items(), _BATCH))
        commands = [self._command(key, *entry) for key, entry in batch]
        outcomes = await link.run_all([(name, self._replica_id, *arguments) for name, *arguments in commands])
        for (key, entry), written in zip(batch, outcomes, strict=True):
            if self.unwritten.get(key) is entry:
                del self.unwritten[key]
            if entry[0] and not written:
                let_go(entry[0])

    def _command(self, key: str, session: Session | None, action: str) -> tuple[Any, ...]:
        if session is None or action == "forget":
            return "forget", key
        return saving(key, session.record(), self._replica_id if action == "save" else "", session.upstream.settings)


def saving(key: str, record: Record, owner: str, settings: Settings) -> tuple[Any, ...]:
    record = msgspec.structs.replace(record, owner=owner)
    ttl = lifetime_of(settings)
    return "save", key, record.epoch, int(ttl * 1000), *chain.from_iterable(msgspec.structs.asdict(record).items())


def decode(flat: list[bytes]) -> Record:
    fields = {name.decode(): content for name, content in zip(flat[::2], flat[1::2], strict=True)}
    version = fields.get("version", b"").decode(errors="replace")
    if version != str(RECORD_VERSION):
        text = f"the session's record has version {version[:20]}, and this bridge reads {RECORD_VERSION}. Upgrade it."
        raise Failure("record_unreadable", text)
    try:
        texts = {name: content.decode() for name, content in fields.items() if name not in ("hello", "subscriptions")}
        return msgspec.convert({**fields, **texts}, Record, strict=False)
    except (ValueError, msgspec.ValidationError) as error:
        raise Failure("record_unreadable", f"the session's record is damaged: {error}") from None
