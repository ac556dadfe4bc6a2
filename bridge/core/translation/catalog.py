"""What is known of the tools on one connection."""

import math
from collections.abc import Callable
from functools import partial

from bridge.core.base.caller import Credentials
from bridge.core.base.clock import NO_TIMER
from bridge.core.base.pages import Pages
from bridge.core.base.upstream import Upstream
from bridge.core.calls.conversation import Conversation, GiveUp
from bridge.core.calls.paging import Pager
from bridge.core.link.connection import Connection
from bridge.wire import tools


class Catalog(Pages[dict[str, tools.Traits]]):
    """It learns from the lists that clients fetch, and fetches one itself if it must."""

    def __init__(self) -> None:
        super().__init__(tools.traits_in, math.inf)
        self._connection_id = 0
        self._timer = NO_TIMER  # gives up a fetch whose next page is overdue
        self._waiting: list[Callable[[], None]] = []

    def follow(self, connection: Connection | None) -> None:
        """The server behind another connection may have other tools."""
        connection_id = connection.id if connection else 0
        if connection_id != self._connection_id and not self._waiting:
            self.forget()
        self._connection_id = connection_id

    def traits_of(self, name: str) -> tools.Traits | None:
        return next((page[name] for page in self.kept if name in page), None)

    def fetch(self, conversation: Conversation, credentials: Credentials, done: Callable[[], None]) -> None:
        """`done` is called whatever comes of it: the server can still judge a call of a tool that it did not list."""
        self._waiting.append(done)
        if len(self._waiting) == 1:
            self.forget()
            pager = Pager(self, "tools", conversation, credentials, self._filled)
            self._watch(conversation.upstream, pager.give_up, -1)
            pager.start()

    def _watch(self, upstream: Upstream, give_up: GiveUp, pages_before: int) -> None:
        if len(self.kept) == pages_before:
            give_up()
        else:
            look_again = partial(self._watch, upstream, give_up, len(self.kept))
            self._timer = upstream.clock.after(upstream.settings.connect_timeout, look_again)

    def _filled(self, _: object) -> None:
        self._timer.cancel()
        waiting = self._waiting
        self._waiting = []
        for each in waiting:
            each()
