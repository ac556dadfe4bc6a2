"""One `subscriptions/listen` request."""

from msgspec import Raw

from bridge.errors import Failure
from bridge.sessions.streams import Event, Kind, Stream
from bridge.upstream.credentials import Credentials
from bridge.upstream.lane import Lane
from bridge.wire import message as jsonrpc
from bridge.wire import rawjson, revisions, stateless
from bridge.wire.message import Message

COALESCE = 0.05  # a server may announce one change on each of the caller's channels


class Subscription:
    listening = True

    def __init__(self, request: Message, lane: Lane, stream: Stream) -> None:
        self.uris: set[str] = set()
        self._request = request
        self._lane = lane
        self._stream = stream
        self._methods: set[str] = set()
        self._pending: set[str] = set()
        self._tag = {stateless.SUBSCRIPTION: Raw(request.id)}

    async def open(self, credentials: Credentials) -> None:
        """Connected and subscribed first, so that nothing is missed after the acknowledgement."""
        lane = self._lane
        wanted, uris = _filter(self._request)
        lane.watchers[self] = None
        greeting = await lane.greeting(credentials)
        # Not only where `listChanged` or `subscribe` is declared: Python servers deny both, and do both.
        lists = [name for name in revisions.LIST_CHANGES if f"{name}ListChanged" in wanted and greeting.declares(name)]
        self._methods = {revisions.LIST_CHANGES[name] for name in lists}
        granted: dict[str, object] = {f"{name}ListChanged": True for name in lists}
        if subscribed := [uri for uri in uris if await lane.subscribe(self, uri, credentials)]:
            granted["resourceSubscriptions"] = subscribed
        early = list(self._stream.queue)
        for event in early:
            self._stream.drop(event)
        self._send(Message.of("notifications/subscriptions/acknowledged", {"notifications": granted}))
        for event in early:
            self._stream.push(event)

    def changed(self, message: Message) -> None:
        if message.method == "notifications/resources/updated":
            self._send(message)
        elif message.method in self._methods and message.method not in self._pending:
            self._pending.add(message.method)
            self._lane.upstream.loop.call_later(COALESCE, self._send, message)

    def _send(self, message: Message) -> None:
        self._pending.discard(message.method)
        if self._stream.owed:
            self._stream.push(
                Event(
                    Kind.NOTIFICATION,
                    message.encode_params(_meta={**rawjson.members_or_none(message.params.get("_meta")), **self._tag}),
                )
            )

    def stop(self) -> None:
        if self._stream.owed:
            result = jsonrpc.result(self._request.id, {"resultType": "complete", "_meta": self._tag})
            self._stream.push(Event(Kind.RESPONSE, result, self._request.id))


def _filter(request: Message) -> tuple[set[str], list[Raw]]:
    given = request.params.get("notifications")
    wanted = rawjson.members_or_none(given)
    listed = wanted.get("resourceSubscriptions")
    try:
        uris = rawjson.items(listed) if listed and bytes(listed) != b"null" else []
    except rawjson.MALFORMED:
        uris = [Raw()]
    if not rawjson.is_object(given) or not all(map(rawjson.text, uris)):
        text = f"params.notifications must be an object, its resourceSubscriptions at most {rawjson.MAX_ITEMS} URIs"
        raise Failure("invalid_params", text)
    return {name for name, raw in wanted.items() if bytes(raw) == b"true"}, uris
