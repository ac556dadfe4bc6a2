"""One old server, as the core knows it."""

from yarl import URL

from bridge.core.departures import Departures
from bridge.core.process import Core
from bridge.core.tally import Tally
from bridge.errors import Failure
from bridge.logs import log
from bridge.settings import Settings
from bridge.wire import urls


class Upstream:
    """Its name, its settings, and what all its connections have taught the bridge about it."""

    def __init__(self, core: Core, name: str, settings: Settings) -> None:
        self.core = core
        self.clock = core.clock
        self.name = name
        self.label = name or ("(default)" if "default" in settings.upstreams else "default")
        self.settings = settings
        given = URL(settings.url or "", encoded=True).with_user(None)
        self.url = urls.resolve(URL(settings.url or "").origin(), str(given))
        self.shown = str(self.url.with_query(None))  # safe to print
        self.tally = Tally()
        self.departures = Departures()
        self.connected = 0  # connections that are past their handshake
        self.survives_cancel: bool | None = None  # None until a cancel has shown it
        self.down_since: float | None = None
        self._was_reached = False

    def reached(self) -> None:
        if self.down_since is not None:
            log.info("upstream is back", upstream=self.label)
        self._was_reached, self.down_since = True, None

    def missed(self) -> None:
        if self.down_since is None:
            self.down_since = self.clock.now

    @property
    def restarting(self) -> bool:
        """It went away so lately that a request should wait for it."""
        if not self._was_reached or self.down_since is None:
            return False
        return self.clock.now - self.down_since < self.settings.connect_timeout

    def failure(self, reason: str, what: str, **data: object) -> Failure:
        return Failure(reason, f"upstream {self.shown} {what}", **data)

    def malformed(self) -> Failure:
        return self.failure("reply_malformed", "sent a message that is not valid JSON-RPC.")

    @property
    def advice(self) -> str:
        return f"Try `mcp-sse-bridge check {self.shown}`."

    def note_refusal(self, failure: Failure) -> None:
        """A request was turned away before it reached a conversation."""
        self.tally.refusals[failure.reason] += 1
        say = log.warning if failure.status >= 500 else log.info
        say("request refused", upstream=self.label, reason=failure.reason, cause=str(failure))
