"""Where a session with streams gets its conversation."""

from collections.abc import Mapping

from msgspec import Raw

from bridge.core.base.caller import Caller
from bridge.core.base.process import ignore
from bridge.core.calls.call import Call
from bridge.core.calls.conversation import Conversation
from bridge.core.delivery.outbox import Outbox
from bridge.core.link.setup import Greeting
from bridge.core.pool.loan import PooledLane
from bridge.errors import Failure
from bridge.wire import rawjson, stateless
from bridge.wire.message import EMPTY_RESULT, Message


class OwnSource:
    """A conversation that is the session's alone, so the client gets all that the server can do."""

    def __init__(self, conversation: Conversation) -> None:
        self.conversation = conversation

    @property
    def subscriptions(self) -> list[bytes]:
        return list(self.conversation.setup.subscriptions.values())

    def restore(self, level: str, subscriptions: dict[str, bytes]) -> None:
        self.conversation.setup.set_level(level)
        self.conversation.setup.add(subscriptions)

    def offer(self, greeting: Greeting) -> Mapping[str, object]:
        return greeting.members

    def start(self, call: Call) -> None:
        self.conversation.start(call)

    def setter_ended(self) -> None:
        """The conversation remembers by itself what was set."""

    def close(self, failure: Failure) -> None:
        self.conversation.close(failure)


class SharedSource:
    """Everyone's conversation, under --sharing single. It watches that lane, for the session's own subscriptions."""

    def __init__(self, lane: PooledLane, caller: Caller, outbox: Outbox) -> None:
        self.conversation = lane.conversation
        self.caller = caller
        self.uris: set[str] = set()
        self._lane = lane
        self._outbox = outbox
        lane.watch(self)
        lane.touch()

    @property
    def subscriptions(self) -> list[bytes]:
        return [spelled for uri, spelled in self.conversation.setup.subscriptions.items() if uri in self.uris]

    def restore(self, level: str, subscriptions: dict[str, bytes]) -> None:
        """The connection may be open already, with the subscriptions of others."""
        conversation = self.conversation
        self.uris = set(subscriptions)
        for uri in subscriptions.keys() - conversation.setup.subscriptions.keys():
            if conversation.line.connection or conversation.line.connecting:
                self._lane.subscribe(Raw(subscriptions[uri]), conversation.line.credentials, ignore)
            else:
                conversation.setup.add({uri: subscriptions[uri]})

    def offer(self, greeting: Greeting) -> Mapping[str, object]:
        return {**greeting.members, "capabilities": stateless.deliverable(greeting.members, logs=False)}

    def start(self, call: Call) -> None:
        self._lane.touch()
        method = call.message.method
        uri = rawjson.text(call.message.params.get("uri"))
        if method == "resources/subscribe":
            self.uris.add(uri)
        elif method == "resources/unsubscribe":
            self.uris.discard(uri)
            self._lane.prune_soon()
        subscribed = method == "resources/subscribe" and uri in self.conversation.setup.subscriptions
        if subscribed or method in ("logging/setLevel", "resources/unsubscribe"):
            call.end(EMPTY_RESULT)
        elif method.startswith("tasks/"):
            call.end(Failure("method_not_found", "tasks would cross between clients under --sharing single"))
        else:
            self.conversation.start(call)

    def setter_ended(self) -> None:
        """Forget the subscriptions that the server has refused."""
        pending = [call.message for call in self._outbox.calls if call.message.method == "resources/subscribe"]
        wanted = {rawjson.text(message.params.get("uri")) for message in pending}
        self.uris &= self.conversation.setup.subscriptions.keys() | wanted

    def close(self, failure: Failure) -> None:
        for call in list(self._outbox.calls):
            call.cancel(failure)
        self._lane.unwatch(self)

    # For the lane.

    @property
    def listening(self) -> bool:
        return self._outbox.listening

    def changed(self, message: Message) -> None:
        self._outbox.notified(message)

    def stop(self) -> None:
        """A session outlasts whatever happens to the connection."""
