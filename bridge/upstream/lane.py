"""A channel of the pool, and the routing of what its server says."""

import asyncio
from contextlib import suppress
from typing import Protocol

from msgspec import Raw

from bridge.errors import Failure
from bridge.upstream.call import Call, Question
from bridge.upstream.channel import Channel
from bridge.upstream.credentials import Caller, Credentials
from bridge.upstream.handshake import Greeting
from bridge.upstream.server import Upstream
from bridge.wire import rawjson, revisions
from bridge.wire.message import Message

_PRUNE_DELAY = 1.0  # a client that listens again at once keeps its subscriptions


class PooledCall(Call):
    parked_at: float | None  # since when it has waited for the client to come back

    def logged(self, message: Message) -> None:
        raise NotImplementedError

    def questioned(self, question: Question) -> None:
        raise NotImplementedError

    def withdrawn(self, question: Question) -> None:
        raise NotImplementedError

    def abandon(self, failure: Failure) -> None:
        raise NotImplementedError


class Watcher(Protocol):
    """Takes list changes, and the updates of its `uris`."""

    uris: set[str]

    @property
    def listening(self) -> bool: ...

    def changed(self, message: Message) -> None: ...

    def stop(self) -> None:
        """The lane can deliver no more."""


class Lane:
    def __init__(self, upstream: Upstream, siblings: list["Lane"], hello: bytes, caller: Caller, common: bool) -> None:
        self.upstream = upstream
        self.siblings = siblings  # all of the caller's lanes
        self.hello = hello
        self.common = common  # to many callers, so that no log or question can be attributed
        self.channel = Channel(upstream, self, hello, caller.credentials, caller.holder)
        self.link = self.channel.link
        self.users = 0
        self.watches = 0  # loans that leave the lane to others
        self.reserved = False
        self.last_used = upstream.loop.time()
        self.watchers: dict[Watcher, None] = {}
        self._pruning: asyncio.Task[None] | None = None

    @property
    def listening(self) -> bool:
        return any(watcher.listening for watcher in self.watchers)

    @property
    def pinned(self) -> bool:
        return bool(self.users or self.watches)

    @property
    def unused(self) -> bool:
        return not (self.pinned or self.watchers)

    async def greeting(self, credentials: Credentials) -> Greeting:
        await self.link.ready(credentials)
        assert self.link.greeting is not None
        return self.link.greeting

    async def lower_level(self, level: str, credentials: Credentials) -> None:
        """Have the server send logs of this level. Each call filters for itself."""
        levels, current = revisions.LOG_LEVELS, self.link.level
        if current in levels and levels.index(current) <= levels.index(level):
            return
        if (await self.greeting(credentials)).declares("logging"):
            await self._set(Message.of("logging/setLevel", {"level": level}), credentials)
            self.link.level = level  # also if it was refused, so that it is not asked for with every call

    async def subscribe(self, watcher: Watcher, uri: Raw, credentials: Credentials) -> bool:
        name = rawjson.text(uri)
        watcher.uris.add(name)
        if name in self.link.subscriptions or await self._set(
            Message.of("resources/subscribe", {"uri": uri}), credentials
        ):
            return True
        watcher.uris.discard(name)
        return False

    async def _set(self, setter: Message, credentials: Credentials) -> bool:
        try:
            return not (await self.channel.request(setter, credentials)).error
        except Failure as failure:
            if failure.reason != "upstream_refused":
                raise
            return False

    def unwatch(self, watcher: Watcher) -> None:
        self.watchers.pop(watcher, None)
        if watcher.uris:
            self.prune()

    def prune(self) -> None:
        """Unsubscribe from what nobody watches any more."""
        if self._pruning is None:
            self._pruning = self.upstream.tasks.spawn(self._prune())

    async def _prune(self) -> None:
        try:
            await asyncio.sleep(_PRUNE_DELAY)
            subscriptions = self.link.subscriptions
            while unwanted := subscriptions.keys() - self._wanted():
                uri = Raw(subscriptions.pop(name := unwanted.pop()))
                if self.link.connection:
                    with suppress(Failure):
                        await self._set(Message.of("resources/unsubscribe", {"uri": uri}), self.link.credentials)
                        if name in self._wanted():  # a subscribe may have overtaken that
                            await self._set(Message.of("resources/subscribe", {"uri": uri}), self.link.credentials)
        finally:
            self._pruning = None

    def _wanted(self) -> set[str]:
        return {uri for watcher in self.watchers for uri in watcher.uris}

    def close(self, failure: Failure) -> None:
        for watcher in list(self.watchers):
            watcher.stop()
        if self._pruning:
            self._pruning.cancel()
        self.channel.close(failure)

    @property
    def only_call(self) -> PooledCall | None:
        """The one call that a log or a question must belong to."""
        if self.common or self.users != 1:
            return None
        return next((call for call in self.channel.calls.values() if isinstance(call, PooledCall)), None)

    def notified(self, message: Message) -> None:
        if message.method == "notifications/message":
            if self.reserved and (call := self.only_call):
                call.logged(message)
        elif message.method in revisions.LIST_CHANGES.values():
            for watcher in [watcher for lane in self.siblings for watcher in lane.watchers]:
                watcher.changed(message)
        elif message.method == "notifications/resources/updated":
            uri = rawjson.text(message.params.get("uri"))
            for watcher in self.watchers:
                if any(_covers(subscribed, uri) for subscribed in watcher.uris):
                    watcher.changed(message)
        elif self.reserved and (call := self.only_call) and message.method not in revisions.REMOVED:
            call.progressed(message.encode())

    def questioned(self, question: Question) -> None:
        call = self.only_call
        if call and call.method in revisions.MAY_ASK:
            call.questioned(question)
        else:
            self.channel.refuse(question, Failure("client_unavailable", "no client can be asked this at present"))

    def withdrawn(self, question: Question, cancellation: Message) -> None:
        if call := self.only_call:
            call.withdrawn(question)


def _covers(subscribed: str, updated: str) -> bool:
    """An update may name a part of the resource that was subscribed to."""
    rest = updated.removeprefix(subscribed)
    return updated.startswith(subscribed) and (subscribed.endswith("/") or rest[:1] in ("", "/", "#", "?"))
