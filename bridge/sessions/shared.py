"""A session under --sharing single: it has streams of its own, but everyone's channel."""

from bridge.errors import Failure
from bridge.sessions.session import Home, Session, SessionCall
from bridge.upstream.credentials import Caller, Credentials
from bridge.upstream.lane import Lane
from bridge.upstream.pool import Pool
from bridge.wire import rawjson, stateless
from bridge.wire.message import Message

_DONE = Message(rawjson.members(b'{"result":{}}'))


class SharedSession(Session):
    _lane: Lane | None = None

    def __init__(self, home: Home, session_id: str, caller: Caller, pool: Pool) -> None:
        super().__init__(home, session_id, caller)
        self.uris: set[str] = set()
        self._pool = pool

    async def initialize(self, message: Message, caller: Caller) -> bytes:
        self.opening = True
        loan = await self._pool.borrow(caller)
        try:
            greeting = (await loan.lane.greeting(caller.credentials)).members
            self._lane, self.channel = loan.lane, loan.lane.channel
            self._lane.watchers[self] = None
        finally:
            self.opening = False
            self._pool.give_back(loan)
        return self._greet(message, caller, {**greeting, "capabilities": stateless.deliverable(greeting, logs=False)})

    def changed(self, message: Message) -> None:
        self.notified(message)

    def stop(self) -> None:
        """A session outlasts whatever happens to the connection."""

    def _start(self, call: SessionCall) -> None:
        assert self._lane is not None
        self._lane.last_used = self.upstream.loop.time()
        uri = rawjson.text(call.message.params.get("uri"))
        if call.method == "resources/subscribe":
            self.uris.add(uri)
        elif call.method == "resources/unsubscribe":
            self.uris.discard(uri)
            self._lane.prune()
        subscribed = call.method == "resources/subscribe" and uri in self._lane.link.subscriptions
        if subscribed or call.method in ("logging/setLevel", "resources/unsubscribe"):
            call.ended(_DONE)
        elif call.method.startswith("tasks/"):
            call.ended(Failure("method_not_found", "tasks would cross between clients under --sharing single"))
        else:
            self.channel.start(call)

    def call_ended(self, call: SessionCall) -> None:
        if call.method == "resources/subscribe":
            self.uris &= self.channel.link.subscriptions.keys() | self._subscribing(call)
        super().call_ended(call)

    def _subscribing(self, ended: SessionCall) -> set[str]:
        calls = [call for call in self.calls if call is not ended and call.method == "resources/subscribe"]
        return {rawjson.text(call.message.params.get("uri")) for call in calls}

    async def _notify(self, message: Message, credentials: Credentials) -> None:
        if message.method != "notifications/roots/list_changed":  # the channel has declared no roots
            await super()._notify(message, credentials)

    def _rest(self) -> bool:
        return True  # the pool closes the connection when everyone is idle

    def _leave_channel(self, failure: Failure) -> None:
        for call in list(self.calls):
            self.channel.cancel(call, failure)
        if self._lane:
            self._lane.unwatch(self)
