"""An initialized conversation with an upstream. Sees to it that every request in it ends, once."""

import asyncio
from typing import Protocol

from msgspec import Raw

from bridge.errors import Failure
from bridge.logs import log
from bridge.upstream.call import AwaitedCall, Call, Question
from bridge.upstream.connection import Connection
from bridge.upstream.credentials import Credentials
from bridge.upstream.ids import fresh_id
from bridge.upstream.link import DEAD_STATUSES, Link, State
from bridge.upstream.server import Upstream
from bridge.wire import message as jsonrpc
from bridge.wire import revisions
from bridge.wire.message import Message

MAX_REMEMBERED = 1 << 18  # bytes, for a handshake and again for subscriptions
_GATEWAY_STATUSES = (502, 504)  # the request may have got through
_BLOCKED = 15.0  # a POST that lasted this long did
_CHECKED = {*revisions.INTRODUCED_IN, "resources/subscribe"}
_POST_GRACE = 0.25  # a POST that meets the end of the stream may yet prove that it was not accepted
_STATE_LOST = "mcp-sse-bridge reconnected to the server. Any state that the server kept for this session is gone."


class Owner(Protocol):
    """Takes the server's messages that name no call."""

    @property
    def listening(self) -> bool: ...

    @property
    def pinned(self) -> bool:
        """The connection must not be evicted, though it may have no call."""

    def notified(self, message: Message) -> None: ...

    def questioned(self, question: Question) -> None: ...

    def withdrawn(self, question: Question, cancellation: Message) -> None:
        """The question needs no answer any more."""


class Channel:
    def __init__(self, upstream: Upstream, owner: Owner, hello: bytes, credentials: Credentials, holder: int) -> None:
        if len(hello) > MAX_REMEMBERED:
            raise Failure("request_too_large", f"the client's info and capabilities exceed {MAX_REMEMBERED} bytes")
        self.upstream = upstream
        self.owner = owner
        self.link = Link(upstream, self, hello, credentials, holder)
        self.calls: dict[int, Call] = {}
        self.questions: dict[int, Question] = {}
        self._paused_at = 0.0  # since when the client has owed an answer
        self._task_tokens: dict[int, Raw] = {}  # a task reports progress after its call has ended

    @property
    def busy(self) -> bool:
        return bool(self.calls or self.questions)

    @property
    def listening(self) -> bool:
        return self.owner.listening

    @property
    def pinned(self) -> bool:
        return self.owner.pinned

    # From the client.

    def start(self, call: Call) -> None:
        upstream = self.upstream
        call.channel = self
        call.started = upstream.loop.time()
        call.deadline = call.started + upstream.settings.request_timeout
        upstream.request_timeouts.start(call)
        self._send(call)

    async def request(self, message: Message, credentials: Credentials) -> Message:
        call = AwaitedCall(message, credentials)
        self.start(call)
        try:
            outcome = await call.outcome
        finally:
            self.cancel(call, Failure("cancelled", "nobody waits for the result any more"))
        if isinstance(outcome, Failure):
            raise outcome
        return outcome

    def cancel(self, call: Call, failure: Failure, original: Message | None = None) -> None:
        """End a call with `failure`, and tell the upstream if it has the call."""
        if call.done:
            return
        if call.connection:
            cancellation = original or Message.of("notifications/cancelled", {"reason": failure.reason})
            call.cancelling = self.link.cancel(call.connection, cancellation.encode_params(requestId=call.id))
        self._end(call, failure)

    async def notify(self, message: Message, credentials: Credentials) -> None:
        connection = await self.link.ready(credentials)
        if not self._too_new(message.method) and (failure := await connection.try_post(message.encode(), credentials)):
            self._suspect(connection, credentials, failure)
            raise failure

    def answer(
        self, question: Question, answer: Message | Failure, credentials: Credentials
    ) -> asyncio.Task[Failure | None]:
        self._settle(question)
        return self.upstream.tasks.spawn(self._answer(question, answer, credentials))

    def refuse(self, question: Question, failure: Failure) -> None:
        if question.id in self.questions:
            self.answer(question, failure, question.connection.credentials)

    def close(self, failure: Failure) -> None:
        for call in list(self.calls.values()):
            self._end(call, failure)
        self.link.close(failure)

    def _send(self, call: Call) -> None:
        call.id = fresh_id()
        self.calls[call.id] = call
        call.posting = self.upstream.loop.create_task(self._post(call))

    async def _post(self, call: Call) -> None:
        link, request_id = self.link, call.id
        try:
            connection = link.connection if link.state is State.READY else await link.ready(call.credentials)
            assert connection is not None
            if call.method in _CHECKED:
                self._check(call)
            self.upstream.connections.touch(link)
            call.connection = connection
            await connection.post(call.encode(), call.credentials)
        except Failure as failure:
            await self._refused(call, failure)
        except Exception as error:
            self._end(call, self.upstream.internal(error))
        else:
            link.credentials = call.credentials
            if not call.done:
                call.accepted()
        finally:
            if call.id == request_id:
                call.posting = None
                if call.done:
                    self._stop_clock(call)

    def _check(self, call: Call) -> None:
        if self._too_new(call.method):
            raise Failure("method_not_found", f"{call.method} belongs to a later revision than the server's")
        if call.method == "resources/subscribe":
            size = sum(map(len, self.link.subscriptions.values())) + len(call.message.params.get("uri", b""))
            if size > MAX_REMEMBERED:
                raise Failure("invalid_params", f"the subscribed URIs would exceed {MAX_REMEMBERED} bytes")

    def _too_new(self, method: str) -> bool:
        introduced = revisions.INTRODUCED_IN.get(method)
        return bool(introduced and self.link.greeting and introduced > self.link.greeting.revision)

    async def _refused(self, call: Call, failure: Failure) -> None:
        connection = call.connection
        if call.done:
            return
        if connection is None:
            self._end(call, failure)
            return
        cut = failure.reason == "upstream_lost" or failure.data.get("status") in _GATEWAY_STATUSES
        running = cut and (call.reported or call.asked or self.upstream.loop.time() - call.started > _BLOCKED)
        if not cut:
            call.connection = None  # nothing runs there, whatever becomes of that stream
        if self._suspect(connection, call.credentials, failure) and not connection.failure:
            await self.link.verdict()
        if running and not connection.failure:
            return  # a proxy gave up on a POST that blocks until its tool ends: the stream will bring the result
        if failure.unsent or cut:
            self._resend_or_end(call, failure)
        elif connection.failure:
            self._resend_or_end(call, connection.failure if failure.about_credentials else failure)
        else:
            self._end(call, failure)

    def _suspect(self, connection: Connection, credentials: Credentials, failure: Failure) -> bool:
        broke = failure.reason in ("upstream_lost", "upstream_unreachable")
        suspicious = broke or failure.data.get("status") in DEAD_STATUSES
        if suspicious and not self.questions:  # a ping deadlocks mcp 1.2 while it awaits an answer
            self.link.doubt(connection, credentials)
        return suspicious

    def _resend_or_end(self, call: Call, failure: Failure) -> None:
        if call.done:
            return
        if call.resent or call.asked or not (failure.unsent or call.method in revisions.READS):
            if call.connection:
                failure = Failure(failure.reason, f"{failure} The request may or may not have run.", **failure.data)
            self.cancel(call, failure)
            return
        if call.posting and call.posting is not asyncio.current_task():
            call.posting.cancel()
        del self.calls[call.id]
        call.resent, call.connection = True, None
        self._send(call)

    def _stop_clock(self, call: Call) -> None:
        self.upstream.request_timeouts.stop(call)
        if call.timer:
            call.timer.cancel()

    def check_deadline(self, call: Call) -> None:
        if call.done:
            if call.posting:
                call.posting.cancel()
            return
        loop, timeout = self.upstream.loop, self.upstream.settings.request_timeout
        left = min(timeout, 1) if call.asked and self.questions else call.deadline - loop.time()
        if left > 0.001:
            call.timer = loop.call_later(left, self.check_deadline, call)
            return
        connection = call.connection
        what = f"sent neither result nor progress for {timeout:g} s (--request-timeout), so the call was cancelled."
        self.cancel(call, self.upstream.failure("upstream_timeout", what))
        if connection:
            self.link.doubt(connection, call.credentials)

    def _end(self, call: Call, outcome: Message | Failure) -> None:
        if call.done:
            return
        call.done = True
        del self.calls[call.id]
        upstream = self.upstream
        if isinstance(outcome, Failure):
            kind = outcome.reason
            if call.posting and call.posting is not asyncio.current_task():
                call.posting.cancel()
            self._stop_clock(call)
            say = log.info if kind == "cancelled" else log.warning
            say("call failed", upstream=upstream.label, method=call.method[:80], reason=kind, cause=str(outcome))
        else:
            kind = "error" if outcome.error else "ok"
            if call.posting is None:  # else the clock runs on, to bound a POST that never returns
                self._stop_clock(call)
            if kind == "ok" and (call.token or call.method in revisions.SETTERS):
                self._remember(call)
        upstream.tally.call(call.method, kind, upstream.loop.time() - call.started)
        call.ended(outcome)

    def _remember(self, call: Call) -> None:
        if call.method in revisions.SETTERS:
            self.link.remember(call.message)
        elif call.token and "task" in call.message.params:
            self._task_tokens[call.id] = call.token
            if len(self._task_tokens) > self.upstream.settings.max_calls:
                del self._task_tokens[next(iter(self._task_tokens))]

    async def _answer(self, question: Question, answer: Message | Failure, credentials: Credentials) -> Failure | None:
        connection, body = question.connection, jsonrpc.response(question.message.id, answer)
        failure = await connection.try_post(body, credentials)
        if failure is None or connection.failure:
            return None
        if failure.about_credentials:
            if isinstance(answer, Message):
                self._await_answer(question)  # the client may refresh its token and answer again
            return failure
        # The server must not wait for ever. A second answer does no harm, unlike a second call.
        if failure.reason == "upstream_refused":
            body = jsonrpc.error(question.message.id, failure)
        if failure := await connection.try_post(body, credentials):
            self._suspect(connection, credentials, failure)
        return failure

    # From the server.

    def replied(self, connection: Connection, request_id: int, outcome: Message | Failure) -> None:
        if call := self.calls.get(request_id):
            self._end(call, outcome)

    def received(self, connection: Connection, message: Message) -> None:
        if message.id:
            self._ask(Question(connection, message))
        elif message.method == "notifications/progress":
            self._progress(message)
        elif message.method == "notifications/cancelled":
            server_id = message.params.get("requestId", Raw())
            for question in list(self.questions.values()):
                if jsonrpc.same_id(question.message.id, server_id):
                    self._withdraw(question, message)
        else:
            self.owner.notified(message)

    def lost(self, connection: Connection, failure: Failure) -> None:
        self.link.lost(connection)
        self._task_tokens.clear()
        for call in [call for call in self.calls.values() if call.connection is connection]:
            if call.posting:
                self.upstream.loop.call_later(_POST_GRACE, self._lost_call, call, connection, failure)
            else:
                self._resend_or_end(call, failure)
        for question in list(self.questions.values()):
            self._withdraw(question, Message.of("notifications/cancelled", {"reason": str(failure)}))

    def reconnected(self) -> None:
        greeting = self.link.greeting
        assert greeting is not None
        for capability, method in revisions.LIST_CHANGES.items():
            if greeting.declares(capability, "listChanged"):
                self.owner.notified(Message.of(method))
        if greeting.declares("logging"):
            warning = {"level": "warning", "logger": "mcp-sse-bridge", "data": _STATE_LOST}
            self.owner.notified(Message.of("notifications/message", warning))

    def _lost_call(self, call: Call, connection: Connection, failure: Failure) -> None:
        if call.connection is connection:
            self._resend_or_end(call, failure)

    def _progress(self, message: Message) -> None:
        token = jsonrpc.our_id(message.params.get("progressToken"))
        if call := self.calls.get(token):
            call.deadline = self.upstream.loop.time() + self.upstream.settings.request_timeout
            call.reported = True
            if call.token:
                call.progressed(message.encode_params(progressToken=call.token))
        elif token in self._task_tokens:
            self.owner.notified(
                Message.of(message.method, {**message.params, "progressToken": self._task_tokens[token]})
            )

    def _ask(self, question: Question) -> None:
        for call in self.calls.values():
            call.asked |= call.connection is question.connection
        self._await_answer(question)
        if len(self.questions) > self.upstream.settings.max_calls:
            self.refuse(question, Failure("at_capacity", "the client already owes --max-calls answers"))
        else:
            self.owner.questioned(question)

    def _await_answer(self, question: Question) -> None:
        if not self.questions:
            self._paused_at = self.upstream.loop.time()
        self.questions[question.id] = question
        question.timer = self.upstream.loop.call_later(self.upstream.settings.input_timeout, self._unanswered, question)

    def _unanswered(self, question: Question) -> None:
        text = f"the client did not answer within {self.upstream.settings.input_timeout:g} s (--input-timeout)"
        self.refuse(question, Failure("input_timeout", text))
        self.owner.withdrawn(question, Message.of("notifications/cancelled", {"reason": text}))

    def _withdraw(self, question: Question, cancellation: Message) -> None:
        self._settle(question)
        self.owner.withdrawn(question, cancellation)

    def _settle(self, question: Question) -> None:
        question.timer.cancel()
        if self.questions.pop(question.id, None) and not self.questions:
            now, timeout = self.upstream.loop.time(), self.upstream.settings.request_timeout
            for call in self.calls.values():
                if call.asked:
                    call.deadline = min(call.deadline + now - self._paused_at, now + timeout)
