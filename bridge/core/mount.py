"""An upstream as clients see it, under one path."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from functools import partial

from bridge.core.base.caller import Caller
from bridge.core.delivery.buffer import Buffer
from bridge.core.delivery.stream import Form, Reader, Stream
from bridge.core.limits.upload import Upload
from bridge.core.link.attempt import attempt
from bridge.core.link.dialer import Dialer
from bridge.core.pool.loan import WATCH
from bridge.core.pool.pool import Pool
from bridge.core.pool.request import Parking, Request
from bridge.core.pool.subscription import Subscription
from bridge.core.sessions.lane_session import LaneSession
from bridge.core.sessions.local_clients import LocalClients
from bridge.core.sessions.record import forwarding_of
from bridge.core.sessions.registry import Registry
from bridge.core.sessions.session import Session
from bridge.core.status.clients import SESSIONLESS
from bridge.errors import Failure, cut_short
from bridge.settings import Settings, changed
from bridge.wire import rawjson, revisions, stateless
from bridge.wire.message import Message


class Mount:
    """Everything that is kept for the clients of one upstream, and the way in for those that have no session."""

    def __init__(self, dialer: Dialer) -> None:
        self.dialer = dialer
        self.upstream = upstream = dialer.upstream
        self.status = dialer.status
        self.settings = upstream.settings
        self.prefix = f"/{upstream.name}" if upstream.name else ""
        self.pool = Pool(dialer)
        self.registry = Registry(dialer, self.pool)
        self.local_clients = LocalClients(dialer, self.registry)
        self.parking: Parking = {}
        self.retired = False  # a reload has removed or replaced it, so it only lets its calls finish
        dialer.inquiry.start(partial(attempt, dialer))

    def configure(self, settings: Settings) -> None:
        """Any change but one of its URL or its modes. Sessions, connections and calls go on."""
        before = self.settings
        self.settings = settings
        self.upstream.configure(settings)
        self.dialer.configure()
        if (before.idle_timeout, before.session_ttl) != (settings.idle_timeout, settings.session_ttl):
            for session in self.registry.sessions.values():
                session.set_timer()
        if before.token != settings.token:
            self.turn_out(lambda caller: not self.admits(caller))
        if forwarding_of(before) != forwarding_of(settings):
            for session in self.registry.sessions.values():
                session.demand_no_credentials()
        if changed(before, settings, ("allow_tool", "deny_tool")):
            self.status.tools.forget()
            in_sessions = [session.conversation for session in self.registry.sessions.values() if session.revision]
            for conversation in {*in_sessions, *(lane.conversation for lane in self.pool.lanes)}:
                conversation.audience.notified(Message.of(revisions.LIST_CHANGES["tools"]))

    def retire(self, tokens: tuple[str, ...]) -> None:
        """Until its calls have ended, it lets in callers with these tokens."""
        self.retired = True
        self.dialer.inquiry.stop()
        self.configure(replace(self.settings, token=tokens))

    def admits(self, caller: Caller) -> bool:
        return caller.principal.token in (self.settings.token or ("",))

    def turn_out(self, revoked: Callable[[Caller], bool]) -> None:
        """End everything that some callers have, since none of it can be reached without their token."""
        failure = Failure("session_closed", "the token was revoked. The request may or may not have run.")
        for parked in [request for request in self.parking.values() if revoked(request.caller)]:
            parked.abandon(failure)
        for session in [session for session in self.registry.sessions.values() if revoked(session.caller)]:
            session.end("its token was revoked")
        self.pool.turn_out(revoked, failure)

    def processes_ended(self, processes: Iterable[Hashable]) -> None:
        if not self.local_clients.end(processes):
            return
        failure = Failure("cancelled", "the client's process has ended")
        for parked in [each for each in self.parking.values() if _orphaned(each.caller) and not each.caller.cookie]:
            parked.abandon(failure)
        for session in [session for session in self.registry.sessions.values() if _orphaned(session.caller)]:
            assert isinstance(session, LaneSession)
            session.process_ended()
        self.pool.close_orphans(failure)

    def holds(self, session_id: str, request_state: str) -> bool:
        return session_id in self.registry.sessions or request_state in self.parking

    @property
    def calls_in_flight(self) -> int:
        in_sessions = sum(session.calls_in_flight for session in self.registry.sessions.values())
        return in_sessions + sum(len(lane.requests) for lane in self.pool.lanes)

    @property
    def busy(self) -> bool:
        """Some call has not ended, or not been fetched."""
        in_sessions = any(session.working for session in self.registry.sessions.values())
        return in_sessions or bool(self.parking) or any(lane.users for lane in self.pool.lanes)

    def upload(self, caller: Caller, stop: Callable[[Failure], None]) -> Upload:
        """A caller's message has begun to arrive. `stop` ends it if it stalls or must give way."""
        return Upload(self.dialer.limits.budget, self.upstream.clock, caller.share, self.settings.request_timeout, stop)

    def call(
        self,
        requests: list[Message],
        caller: Caller,
        session: Session | None,
        profile: stateless.Profile | None,
        form: Form,
        reader: Reader,
        param_headers: dict[str, str] | None = None,
    ) -> Stream:
        """Without a `profile`, the requests are of 2025, under --sessions never."""
        share = session.share if session else caller.share
        stream = Stream(self._buffer(share), [request.id for request in requests], form)
        stream.attach(reader, streaming=False)
        for message in requests:
            if profile is None and message.method in revisions.NEEDS_SESSION:
                text = f"{message.method[:80]} needs a session (--sessions never)"
                stream.respond(message.id, Failure("method_not_found", text))
                continue
            known_as = (session.transport, session.name) if session else (SESSIONLESS, "")
            request = Request(self.dialer, self.parking, message, caller, stream, profile, param_headers, known_as)
            (session if isinstance(session, LaneSession) else self.pool).run(request)
        return stream

    def resume(self, retry: Message, caller: Caller, session: Session | None, form: Form, reader: Reader) -> Stream:
        """A client has come back with answers."""
        parked = self.parking.get(rawjson.text(retry.params["requestState"]))
        if parked is None or not parked.is_repeated_by(retry, caller, session.conversation if session else None):
            text = "requestState is unknown, used or expired, or belongs to another request. Start over without it."
            raise Failure("invalid_params", text)
        stream = Stream(parked.stream.buffer, [retry.id], form)
        stream.attach(reader, streaming=False)
        if session:
            session.touch()
        parked.resume(retry, caller, stream)
        return stream

    def listen(
        self, request: Message, caller: Caller, session: Session | None, profile: stateless.Profile, reader: Reader
    ) -> Stream:
        stream = Stream(self._buffer(caller.share), [request.id], "sse")
        subscription = Subscription(request, caller, stream, self.status)
        stream.attach(reader, streaming=False)
        if isinstance(session, LaneSession):
            session.subscribe(subscription)
        else:
            loan = self.pool.loan(caller, profile.initialize_params, WATCH)
            subscription.when_ended(partial(self.pool.give_back, loan))
            self.pool.borrow(loan, subscription.open)
        return stream

    def _buffer(self, share: int) -> Buffer:
        return Buffer(self.upstream, self.dialer.limits.budget, self.status.tally, share)

    def close(self) -> None:
        self.dialer.inquiry.stop()
        failure = cut_short("the upstream was removed or replaced" if self.retired else "the bridge shut down")
        for parked in list(self.parking.values()):
            parked.abandon(failure)
        self.pool.close(failure)
        self.registry.close(failure, for_good=self.retired)


def _orphaned(caller: Caller) -> bool:
    return caller.process is not None and caller.process.ended
