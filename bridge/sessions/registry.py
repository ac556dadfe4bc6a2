"""The sessions of one upstream."""

import secrets
import time

from bridge.errors import Failure
from bridge.limits import Roster
from bridge.sessions.session import Session
from bridge.sessions.shared import SharedSession
from bridge.upstream.credentials import Caller
from bridge.upstream.pool import Pool
from bridge.upstream.server import Upstream

MAX_OLD_CLIENTS = 100


class Registry:
    def __init__(self, upstream: Upstream, roster: Roster, pool: Pool) -> None:
        self.upstream = upstream
        self.sessions: dict[str, Session] = {}
        self.left_sse: dict[str, float] = {}  # when each client last closed a session of the old transport
        self.pool = pool
        self._roster = roster

    def create(self, caller: Caller, transport: str = Session.transport) -> Session:
        session_id, single = secrets.token_urlsafe(24), self.upstream.settings.sharing == "single"
        session = SharedSession(self, session_id, caller, self.pool) if single else Session(self, session_id, caller)
        session.transport = transport
        if not self._roster.admit(session):
            text = f"all {self._roster.limit} sessions (--max-sessions) have calls in flight. Try again shortly."
            session.close(Failure("at_capacity", text))
            raise Failure("at_capacity", text)
        self.sessions[session.id] = session
        return session

    def used(self, session: Session) -> None:
        self._roster.touch(session)

    def changed(self, session: Session) -> None:
        pass

    def end(self, session: Session, why: str, failure: Failure | None = None) -> None:
        if self.sessions.pop(session.id, None):
            self._roster.remove(session)
            session.close(failure or Failure("session_closed", f"the session has ended: {why}"))
            if session.revision:
                session.log("session closed", why=why)
                if session.transport != Session.transport:
                    self.left_sse.pop(session.client_name, None)
                    self.left_sse[session.client_name] = time.time()
                    if len(self.left_sse) > MAX_OLD_CLIENTS:
                        del self.left_sse[next(iter(self.left_sse))]

    def close(self, failure: Failure) -> None:
        for session in list(self.sessions.values()):
            self.end(session, "shutdown", failure)
