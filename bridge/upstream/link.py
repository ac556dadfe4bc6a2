"""Keeps an initialized connection under a channel: connects on demand, replaces it, and doubts it."""

import asyncio
import random
from collections.abc import Coroutine
from contextlib import suppress
from enum import Enum, auto
from typing import Any, Protocol

from msgspec import Raw
from tenacity import AsyncRetrying, retry_if_exception, wait_random_exponential

from bridge.errors import Failure
from bridge.logs import log
from bridge.upstream.connection import Connection, Receiver
from bridge.upstream.credentials import Credentials
from bridge.upstream.handshake import Greeting, shake_hands
from bridge.upstream.server import Upstream
from bridge.wire import rawjson
from bridge.wire.message import Message

DEAD_STATUSES = (400, 401, 404, 410, 500, 502, 503)  # what one server or another says for a dead connection
_MAX_BACKOFF = 10.0
_STEADY = 10.0  # a connection that lasted this long resets the backoff
_CANCEL_TRIAL = 0.25  # how soon a server that cannot take a cancel drops its stream
_VERDICT = 2.0  # how long a request waits to hear whether its connection is dead


class State(Enum):
    IDLE = auto()  # connects for a request, or for a client that listens
    RESTING = auto()  # evicted or refused: connects only for a request
    CONNECTING = auto()
    ON_TRIAL = auto()  # connected, but a cancel may be about to end the stream
    READY = auto()
    CLOSED = auto()


class User(Receiver, Protocol):
    @property
    def busy(self) -> bool: ...

    @property
    def listening(self) -> bool: ...

    @property
    def pinned(self) -> bool: ...

    def reconnected(self) -> None: ...


class Link:
    def __init__(self, upstream: Upstream, user: User, hello: bytes, credentials: Credentials, holder: int) -> None:
        self.upstream = upstream
        self.hello = hello
        self.credentials = credentials  # the latest that the upstream accepted
        self.holder = holder
        self.state = State.IDLE
        self.connection: Connection | None = None
        self.greeting: Greeting | None = None
        self.had_connection = False
        self.level = ""
        self.subscriptions: dict[str, bytes] = {}  # by URI, as the client spelled it
        self._user = user
        self._gate: asyncio.Task[Failure | None] | None = None  # what requests wait for, while not READY
        self._keeper: asyncio.Task[None] | None = None
        self._probe: asyncio.Task[None] | None = None
        self._ready_at = 0.0
        self._cancelled_at = -_VERDICT
        self._flaps = 0

    @property
    def busy(self) -> bool:
        return self.state is not State.READY or self._user.busy or self._user.pinned

    def _enter(self, state: State, work: Coroutine[Any, Any, Failure | None] | None = None) -> None:
        """The one place where the state changes."""
        connected = (State.ON_TRIAL, State.READY)
        self.upstream.connected += (state in connected) - (self.state in connected)
        self.state = state
        self._gate = self.upstream.tasks.spawn(work) if work else None
        if state in (State.IDLE, State.RESTING, State.CLOSED):
            self.connection = None
            self.upstream.connections.remove(self)

    async def ready(self, credentials: Credentials) -> Connection:
        connected_myself = False
        while self.state is not State.READY:
            if self.state is State.CLOSED:
                raise Failure("session_closed", "the session was closed")
            mine = self._gate is None
            if mine and connected_myself:
                raise self.upstream.failure("upstream_lost", "ended the stream right after the handshake.")
            if mine:
                self._admit()
                self._enter(State.CONNECTING, self._connect(credentials))
                connected_myself = True
            gate = self._gate
            assert gate is not None
            await asyncio.wait([gate])  # a plain await would pass this waiter's cancellation on to the others
            failure = None if gate.cancelled() else gate.result()
            if failure and (mine or not failure.about_credentials):
                raise failure
        assert self.connection is not None
        return self.connection

    def _admit(self) -> None:
        connections = self.upstream.connections
        if not connections.admit(self):
            text = f"all {connections.limit} connections (--max-connections) have calls in flight. Try again shortly."
            raise Failure("at_capacity", text)

    async def _connect(self, credentials: Credentials) -> Failure | None:
        def connect() -> Connection:
            self.connection = Connection(self.upstream, self._user, credentials)
            return self.connection

        def worth_waiting(error: BaseException) -> bool:
            away = isinstance(error, Failure) and error.reason in ("upstream_unreachable", "upstream_lost")
            return away and self.upstream.restarting

        try:
            async for attempt in AsyncRetrying(
                retry=retry_if_exception(worth_waiting),
                wait=wait_random_exponential(0.05, max=1),
                reraise=True,
            ):
                with attempt:
                    connection, self.greeting = await shake_hands(connect, self.hello)
                    await self._replay(connection)
        except Exception as error:
            failure = error if isinstance(error, Failure) else self.upstream.internal(error)
            self._leave(State.RESTING if failure.about_credentials else State.IDLE, failure)
            return failure
        self.credentials, self._ready_at = credentials, self.upstream.loop.time()
        self._enter(State.READY)
        if self.had_connection:
            self.upstream.tally.reconnects += 1
            self._user.reconnected()
        self.had_connection = True
        return None

    async def _replay(self, connection: Connection) -> None:
        setters: list[tuple[str, object]] = [("logging/setLevel", {"level": self.level})] if self.level else []
        setters += [("resources/subscribe", {"uri": Raw(uri)}) for uri in self.subscriptions.values()]
        for method, params in setters:
            try:
                async with asyncio.timeout(self.upstream.settings.connect_timeout):
                    await connection.exchange(method, params, connection.credentials)
            except (Failure, TimeoutError) as error:
                if isinstance(error, Failure) and error.reason != "upstream_refused":
                    connection.close(error)
                    break
                log.warning("could not replay a request", upstream=self.upstream.label, method=method)
        if connection.failure:
            raise connection.failure

    def remember(self, setter: Message) -> None:
        """Note what a successful request has set, for the next connection."""
        uri = setter.params.get("uri")
        if setter.method == "logging/setLevel":
            self.level = rawjson.text(setter.params.get("level"))[:32]
        elif setter.method == "resources/subscribe" and uri:
            self.subscriptions[rawjson.text(uri)] = bytes(uri)
        else:
            self.subscriptions.pop(rawjson.text(uri), None)

    def lost(self, connection: Connection) -> None:
        if connection is not self.connection or self.state is State.CONNECTING:
            return
        upstream = self.upstream
        if self.state is State.ON_TRIAL and upstream.survives_cancel is None:
            upstream.survives_cancel = False
            log.warning("upstream dropped its stream after a cancel, so it gets no more", upstream=upstream.label)
        elif upstream.survives_cancel and upstream.loop.time() - self._cancelled_at < _VERDICT:
            upstream.survives_cancel = None  # it may be chance, so the next cancel is on trial again
        log.warning("connection lost", upstream=upstream.label, cause=str(connection.failure))
        self._flaps = 0 if upstream.loop.time() - self._ready_at > _STEADY else min(self._flaps + 1, 8)
        self._enter(State.IDLE)
        self.keep()

    def keep(self) -> None:
        """Stay connected for as long as a client listens."""
        if self.state is State.IDLE and self._user.listening and self._keeper is None:
            self._keeper = self.upstream.tasks.spawn(self._keep())

    async def _keep(self) -> None:
        try:
            # Backs off across connections too: at some servers, each new one ends the one before.
            await asyncio.sleep(random.uniform(0.5, 1) * min(0.1 * 2**self._flaps, _MAX_BACKOFF))
            async for attempt in AsyncRetrying(
                retry=retry_if_exception(lambda error: isinstance(error, Failure)),
                wait=wait_random_exponential(0.25, max=_MAX_BACKOFF),
            ):
                with attempt:
                    if self.state not in (State.RESTING, State.CLOSED) and self._user.listening:
                        await self.ready(self.credentials)
        finally:
            self._keeper = None

    def evict(self) -> None:
        log.info("connection evicted", upstream=self.upstream.label, limit="--max-connections")
        self._leave(State.RESTING, Failure("at_capacity", "the connection gave way at --max-connections"))

    def disconnect(self) -> None:
        if self.state in (State.ON_TRIAL, State.READY):
            self._leave(State.IDLE, Failure("upstream_lost", "the bridge replaced the connection."))

    def close(self, failure: Failure) -> None:
        for task in (self._gate, self._keeper, self._probe):
            if task:
                task.cancel()
        self._leave(State.CLOSED, failure)

    def _leave(self, state: State, failure: Failure) -> None:
        connection = self.connection
        self._enter(state)
        if connection:
            connection.close(failure)
        self.keep()

    def cancel(self, connection: Connection, notice: bytes) -> asyncio.Task[Failure | None] | None:
        """Until an upstream has survived one cancel, requests wait to see whether it survives this one."""
        upstream = self.upstream
        if connection.failure or not upstream.settings.forward_cancel or upstream.survives_cancel is False:
            return None
        self._cancelled_at = upstream.loop.time()
        if upstream.survives_cancel or self.state is not State.READY:
            return upstream.tasks.spawn(connection.try_post(notice, self.credentials))
        self._enter(State.ON_TRIAL, self._trial(connection, notice))
        return self._gate

    async def _trial(self, connection: Connection, notice: bytes) -> None:
        with suppress(Failure, TimeoutError):
            async with asyncio.timeout(_VERDICT):
                await connection.post(notice, self.credentials)
                await asyncio.sleep(_CANCEL_TRIAL)
                await connection.exchange("ping", None, self.credentials)
                self.upstream.survives_cancel = self.upstream.survives_cancel is not False
        if connection is self.connection:
            self._enter(State.READY)

    def doubt(self, connection: Connection, credentials: Credentials) -> None:
        """Ping a connection that may be dead, and close it if it is."""
        if connection is self.connection and (self._probe is None or self._probe.done()):
            self._probe = self.upstream.tasks.spawn(self._ping(connection, credentials))

    async def verdict(self) -> None:
        if self._probe:
            await asyncio.wait([self._probe], timeout=_VERDICT)

    async def _ping(self, connection: Connection, credentials: Credentials) -> None:
        upstream, heard = self.upstream, connection.heard
        give_up = upstream.loop.time() + upstream.settings.request_timeout
        ping = upstream.tasks.spawn(_refusal_of_ping(connection, credentials))
        try:
            # A busy server's pong is late, so silence ends a connection only when it ends no call in good time.
            while not (await asyncio.wait([ping], timeout=upstream.settings.connect_timeout))[0]:
                if connection.heard != heard:
                    return
                if not self._user.busy or upstream.loop.time() > give_up:
                    connection.close(upstream.failure("upstream_lost", "no longer answers on the stream."))
                    return
        finally:
            ping.cancel()
        refusal = ping.result()
        if refusal and (not refusal.about_credentials or await self._credentials_work(credentials)):
            connection.close(upstream.failure("upstream_lost", "has forgotten the connection."))

    async def _credentials_work(self, credentials: Credentials) -> bool:
        """Some servers say 401 for a dead connection. Only a new one tells that from an expired token."""
        spare = Connection(self.upstream, None, credentials)
        try:
            await spare.open()
            refusal = await spare.try_post(b'{"jsonrpc":"2.0","id":1,"method":"ping"}', credentials)
        except Failure:
            return False
        finally:
            spare.close(Failure("upstream_lost", "no longer needed"))
        return not (refusal and refusal.about_credentials)


async def _refusal_of_ping(connection: Connection, credentials: Credentials) -> Failure | None:
    """A refusal that speaks of a dead connection. A 5xx may be a moment's overload, so it must come twice."""
    for last in (False, True):
        try:
            await connection.exchange("ping", None, credentials)
        except Failure as failure:
            status = failure.data.get("status")
            if status in (500, 502, 503) and not last:
                await asyncio.sleep(0.5)
                continue
            return failure if failure.unsent or status in DEAD_STATUSES else None
        break
    return None
