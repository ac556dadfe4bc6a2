"""Calls on borrowed channels. One that asks the client something is parked until the client comes back."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Raw

from bridge.errors import Failure
from bridge.sessions.store import Store
from bridge.sessions.streams import Event, Kind, Stream
from bridge.upstream.call import Question, progress_token
from bridge.upstream.credentials import Caller
from bridge.upstream.lane import PooledCall
from bridge.upstream.pool import Loan, Pool
from bridge.wire import message as jsonrpc
from bridge.wire import rawjson, revisions, stateless
from bridge.wire.large import Encoded
from bridge.wire.message import Message

QUIET = 0.025  # questions that come this close together share a round


class BorrowedCall(PooledCall):
    """A 2025 client's call under --sessions never: progress and logs, but no questions."""

    def __init__(self, message: Message, caller: Caller, pool: Pool, loan: Loan, stream: Stream) -> None:
        super().__init__(message, caller.credentials)
        self.pool = pool
        self.loan = loan
        self.stream = stream
        self.parked_at = None

    def accepted(self) -> None:
        self.stream.accepted()

    def progressed(self, notification: bytes) -> None:
        if self.stream.streamable:
            self.stream.push(Event(Kind.NOTIFICATION, notification))

    def logged(self, message: Message) -> None:
        self.progressed(message.encode())

    def questioned(self, question: Question) -> None:
        self.channel.refuse(question, Failure("client_unavailable", "a client without a session cannot be asked"))

    def withdrawn(self, question: Question) -> None:
        pass

    def abandon(self, failure: Failure) -> None:
        self.channel.cancel(self, failure)

    def ended(self, outcome: Message | Failure) -> None:
        if isinstance(outcome, Failure) and self.connection:
            self.pool.retire(self.loan, self.cancelling)
        else:
            self.pool.give_back(self.loan)
        self._deliver(outcome)

    def _deliver(self, outcome: Message | Failure) -> None:
        self.stream.respond(self.message.id, outcome)


class Parking:
    """Parked calls by `requestState`: a random handle that works once."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.calls: dict[str, StatelessCall] = {}

    def park(self, call: "StatelessCall") -> str:
        handle = self._store.new_handle()
        self.calls[handle] = call
        return handle

    def find(self, retry: Message, caller: Caller) -> "StatelessCall":
        call = self.calls.get(rawjson.text(retry.params["requestState"]))
        if call is None or call.caller.identity != caller.identity or not _repeats(retry, call.message):
            text = "requestState is unknown, used or expired, or belongs to another request. Start over without it."
            raise Failure("invalid_params", text)
        return call


class StatelessCall(BorrowedCall):
    """A 2026-07-28 client's call. It may span several requests, and its tool runs once."""

    # Few calls are ever parked, so these stay with the class until one is.
    _handle = ""
    _charged = 0
    _outcome: Message | Failure | None = None  # if it came while the call was parked
    _timer: asyncio.TimerHandle | None = None  # closes the round, or ends the parking

    def __init__(
        self,
        message: Message,
        caller: Caller,
        pool: Pool,
        loan: Loan,
        stream: Stream,
        parking: Parking,
        profile: stateless.Profile,
        level: str,
    ) -> None:
        super().__init__(message, caller, pool, loan, stream)
        self.caller = caller
        self._parking = parking
        self._capabilities = profile.capabilities
        self._level = level
        self._request_id = message.id
        self._open: dict[str, Question] = {}
        self._round: dict[str, Question] = {}

    def encode(self) -> Encoded:
        return self.message.readdressed(self.id, stateless.plain_params(self.message, self.id if self.token else 0))

    def accepted(self) -> None:
        """The headers wait, even under --reply sse: some errors need an HTTP status."""

    def progressed(self, notification: bytes) -> None:
        if not self.parked_at:
            super().progressed(notification)

    def logged(self, message: Message) -> None:
        levels, level = revisions.LOG_LEVELS, rawjson.text(message.params.get("level"))
        if self._level and self.stream.streamable and level in levels[levels.index(self._level) :]:
            self.stream.push(Event(Kind.LOG, message.encode()))

    def questioned(self, question: Question) -> None:
        asked = question.message
        try:
            missing = stateless.missing_capability(asked, self._capabilities)
        except KeyError:
            self.channel.refuse(question, Failure("method_not_found", "the client has no such method"))
            return
        if missing:
            text = f"the server sent {asked.method}, which this client has not declared that it can answer"
            failure = Failure("missing_capability", text, requiredCapabilities=missing)
            self.channel.refuse(question, failure)
            self.channel.cancel(self, failure)
            return
        key = rawjson.text(asked.id) or asked.id.decode()
        self._open[key if key not in self._open else f"{key}-{question.id}"] = question
        if not self.parked_at:
            self._later(QUIET, self._close_round)

    def withdrawn(self, question: Question) -> None:
        self._open = {key: other for key, other in self._open.items() if other is not question}

    def abandon(self, failure: Failure) -> None:
        if self.parked_at:
            self._unpark().close()
        super().abandon(failure)

    def resume(self, retry: Message, caller: Caller, stream: Stream, level: str) -> None:
        held = self._unpark()
        self.stream, self._request_id, self._level = stream, retry.id, level
        self.token, self.credentials = progress_token(retry), caller.credentials
        if level and stream.streamable:
            held.move_to(stream)
        held.close()
        if self._outcome:
            self._deliver(self._outcome)
            return
        for key, answer in rawjson.members_or_none(retry.params.get("inputResponses")).items():
            if key in self._round and self._open.get(key) is self._round[key]:
                answering = self.channel.answer(self._open.pop(key), Message({"result": answer}), self.credentials)
                answering.add_done_callback(self._answered)
        if self._open:
            self._later(QUIET, self._close_round)

    def _answered(self, answering: asyncio.Task[Failure | None]) -> None:
        if not answering.cancelled() and (failure := answering.result()):
            self.channel.cancel(self, failure)

    def _later(self, seconds: float, action: Callable[[], None]) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self.pool.upstream.loop.call_later(seconds, action)

    def _close_round(self) -> None:
        if self.done or not self._open:
            return
        upstream = self.pool.upstream
        self._round = dict(self._open)
        self._handle = self._parking.park(self)
        requests: dict[str, object] = {
            key: {"method": question.message.method, "params": question.message.fields.get("params", {})}
            for key, question in self._round.items()
        }
        self._send_result({"inputRequests": requests, "requestState": self._handle}, "input_required")
        self.stream, self.parked_at = Stream(self.stream.buffer, None), upstream.loop.time()  # holds logs meanwhile
        self._hold(self.message)
        timeout = upstream.settings.input_timeout
        text = f"the client did not come back within {timeout:g} s (--input-timeout)"
        self._later(timeout, lambda: self.abandon(Failure("input_timeout", text)))

    def _unpark(self) -> Stream:
        assert self._timer is not None
        self._timer.cancel()
        del self._parking.calls[self._handle]
        self.pool.upstream.budget.release(self._charged)
        self.parked_at, self._charged = None, 0
        return self.stream

    def _hold(self, message: Message) -> bool:
        self._charged += message.size
        return self.pool.upstream.budget.charge(message.size)

    def _deliver(self, outcome: Message | Failure) -> None:
        for question in self._open.values():
            self.channel.refuse(question, Failure("client_unavailable", "the call has ended"))
        self._open = {}
        if self.parked_at:
            fits = isinstance(outcome, Failure) or self._hold(outcome)
            self._outcome = outcome if fits else Failure("result_gone", "the result was dropped, at --max-buffered")
        elif isinstance(outcome, Failure):
            self.stream.respond(self._request_id, outcome)
        elif outcome.error:
            error, failure = stateless.error(self.message, outcome.error)
            data = rawjson.encode({"jsonrpc": "2.0", "id": Raw(self._request_id), "error": error})
            self.stream.push(Event(Kind.RESPONSE, data, self._request_id, failure))
        else:
            try:
                self._send_result(rawjson.members(outcome.fields["result"]), "complete", outcome.large)
            except rawjson.MALFORMED:
                self._deliver(
                    self.pool.upstream.failure("reply_malformed", "sent a result that is not a sound object.")
                )

    def _send_result(self, content: Mapping[str, Any], kind: str, large: bool = False) -> None:
        greeting = self.loan.lane.link.greeting
        translated = stateless.result(self.method, content, greeting.server_info if greeting else None, kind)
        envelope = jsonrpc.large_result if large else jsonrpc.result
        self.stream.respond_with(self._request_id, envelope(self._request_id, translated))


def _repeats(retry: Message, first: Message) -> bool:
    def same(key: str) -> bool:
        one, other = retry.params.get(key), first.params.get(key)
        return one == other or (rawjson.value(one) or None) == (rawjson.value(other) or None)

    return retry.method == first.method and same(revisions.MAY_ASK[first.method]) and same("arguments")
