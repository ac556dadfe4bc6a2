"""The sessions of one upstream that this process owns."""

import time

from bridge.errors import Failure
from bridge.limits import Roster
from bridge.sessions.session import Session
from bridge.sessions.shared import SharedSession
from bridge.sessions.store import Record, Store
from bridge.upstream.credentials import Caller
from bridge.upstream.pool import Pool

MAX_OLD_CLIENTS = 100


class Registry:
    def __init__(self, pool: Pool, roster: Roster, store: Store) -> None:
        self.upstream = pool.upstream
        self.store = store
        self.sessions: dict[str, Session] = {}
        self.left_sse: dict[str, float] = {}  # when each client last closed a session of the old transport
        self._pool = pool
        self._roster = roster

    def create(self, caller: Caller, transport: str = Session.transport) -> Session:
        session_id, single = self.store.new_handle(), self.upstream.settings.sharing == "single"
        session = SharedSession(self, session_id, caller, self._pool) if single else Session(self, session_id, caller)
        session.transport = transport
        return self._admit(session)

    def restore(self, session_id: str, caller: Caller, record: Record) -> Session:
        if session_id in self.sessions:  # another request has adopted it meanwhile
            return self.sessions[session_id]
        session = self._admit(Session(self, session_id, caller, record.epoch))
        session.restore(record, caller)
        self.used(session)
        self.store.changed(session)
        return session

    def _admit(self, session: Session) -> Session:
        if not self._roster.admit(session):
            text = f"all {self._roster.limit} sessions (--max-sessions) have calls in flight. Try again shortly."
            failure = Failure("at_capacity", text)
            session.close(failure)
            raise failure
        self.sessions[session.id] = session
        return session

    def used(self, session: Session) -> None:
        self._roster.touch(session)

    def changed(self, session: Session) -> None:
        if self.sessions.get(session.id) is session:
            self.store.changed(session)

    def end(self, session: Session, why: str) -> None:
        if self.drop(session, why):
            self.store.forget(session)

    def drop(self, session: Session, why: str, failure: Failure | None = None) -> bool:
        """Stop serving a session, which may live on elsewhere."""
        if self.sessions.get(session.id) is not session:
            return False
        del self.sessions[session.id]
        self._roster.remove(session)
        session.close(
            failure
            or Failure("session_closed", f"the session was closed ({why}). The request may or may not have run.")
        )
        if session.revision:
            session.log("session closed", why=why)
            if not session.movable:
                self.left_sse.pop(session.client_name, None)
                self.left_sse[session.client_name] = time.time()
                if len(self.left_sse) > MAX_OLD_CLIENTS:
                    del self.left_sse[next(iter(self.left_sse))]
        return True

    def release_idle(self) -> None:
        for session in [session for session in self.sessions.values() if session.movable and not session.busy]:
            self.drop(session, "released for another replica")
            self.store.release(session)

    def close(self, failure: Failure) -> None:
        for session in list(self.sessions.values()):
            self.drop(session, "shutdown", failure)
            (self.store.release if session.movable else self.store.forget)(session)
