"""Session records on their way to and from Redis."""

from collections import deque
from collections.abc import Callable, Iterable
from itertools import chain, islice
from typing import Any

import msgspec

from bridge.cluster.redis_link import Link
from bridge.cluster.store import Owned
from bridge.core.clients.record import RECORD_VERSION, Record, lifetime_of, use_lifetime_of
from bridge.errors import Failure
from bridge.settings import Settings

_BATCH = 200
_ENDS = ("forget", "delete")
_MAX_FORGOTTEN = 10_000  # the latest ends of sessions, which a new primary may not have heard of


class Backlog:
    """The changes that one replica has yet to write. Only the latest of each session counts."""

    def __init__(self, replica_id: str) -> None:
        self.unwritten: dict[str, tuple[Owned | None, str]] = {}  # by session key, each with its action
        self._replica_id = replica_id
        self._forgotten = deque[str](maxlen=_MAX_FORGOTTEN)

    def add(self, session: Owned, action: str) -> None:
        self.unwritten[session.key] = session, action
        if action in _ENDS:
            self._forgotten.append(session.key)

    def add_all(self, owned: Iterable[Owned]) -> None:
        """A store that was away may be back empty, from an old snapshot, or as a replica that lagged."""
        for session in owned:
            self.unwritten.setdefault(session.key, (session, "save"))
        for key in self._forgotten:
            self.unwritten.setdefault(key, (None, "forget"))

    def forgets(self, key: str) -> bool:
        return key in self.unwritten and self.unwritten[key][1] in _ENDS

    async def write_some(self, link: Link, let_go: Callable[[Owned], None]) -> None:
        """What fails stays. `let_go` hears of each session that another replica has adopted."""
        batch = list(islice(self.unwritten.items(), _BATCH))
        commands = [self._command(key, *entry) for key, entry in batch]
        outcomes = await link.run_all([(name, self._replica_id, *arguments) for name, *arguments in commands])
        for (key, entry), written in zip(batch, outcomes, strict=True):
            if self.unwritten.get(key) is entry:
                del self.unwritten[key]
            if entry[0] and not written:
                let_go(entry[0])

    def _command(self, key: str, session: Owned | None, action: str) -> tuple[Any, ...]:
        if session is None or action in _ENDS:
            return "forget", key, session.use_key if session and action == "delete" else ""
        owner = self._replica_id if action == "save" else ""
        return saving(key, session.record(), owner, session.upstream.settings, session.use_key)


def saving(key: str, record: Record, owner: str, settings: Settings, use_key: str = "") -> tuple[Any, ...]:
    fields = chain.from_iterable(msgspec.structs.asdict(msgspec.structs.replace(record, owner=owner)).items())
    use = use_key if record.called else "", int(use_lifetime_of(settings) * 1000)
    return "save", key, record.epoch, int(lifetime_of(settings) * 1000), *use, *fields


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
