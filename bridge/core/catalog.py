"""What a lane knows of its server's tools."""

from collections.abc import Callable

from bridge.core.caller import Credentials
from bridge.core.conversation import Conversation
from bridge.wire import rawjson, tools
from bridge.wire.message import Message, Outcome

_MAX_PAGES = 100


class Catalog:
    """It learns from the lists that clients fetch, and fetches one itself if it must."""

    def __init__(self, conversation: Conversation) -> None:
        self.traits: dict[str, tools.Traits] = {}
        self.complete = False
        self._conversation = conversation
        self._waiting: list[Callable[[], None]] = []

    def forget(self) -> None:
        self.traits, self.complete = {}, False

    def learn(self, request: Message, outcome: Outcome) -> object:
        """From one page. Returns the cursor of the next."""
        if not isinstance(outcome, Message) or outcome.error:
            return None
        if "cursor" not in request.params:
            self.forget()
        self.traits.update(tools.traits_in(outcome.fields["result"]))
        cursor = rawjson.members_or_none(outcome.fields["result"]).get("nextCursor")
        self.complete = not rawjson.value(cursor)
        return None if self.complete else cursor

    def fetch(self, credentials: Credentials, done: Callable[[], None]) -> None:
        """`done` is called whatever comes of it: the server can still judge a call of a tool that it did not list."""
        self._waiting.append(done)
        if len(self._waiting) == 1:
            self._fetch_page(credentials, None, _MAX_PAGES)

    def _fetch_page(self, credentials: Credentials, cursor: object, pages_left: int) -> None:
        request = Message.of("tools/list", {"cursor": cursor} if cursor else {})

        def listed(outcome: Outcome) -> None:
            if (following := self.learn(request, outcome)) and pages_left:
                self._fetch_page(credentials, following, pages_left - 1)
                return
            self.complete = isinstance(outcome, Message)
            waiting, self._waiting = self._waiting, []
            for done in waiting:
                done()

        self._conversation.request(request, credentials, listed)
