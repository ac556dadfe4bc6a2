"""Decides whether an upstream works.

Any answer says that it does. A failure that would meet every caller says that it does not. Anything else is only
reason for doubt, and the bridge then finds out: with a ping if a connection is open, and else with one attempt.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Protocol

from bridge.core.base.caller import Credentials
from bridge.core.base.clock import NO_TIMER
from bridge.core.base.upstream import Upstream
from bridge.core.status.health import Health, cause_of
from bridge.errors import Failure, Kind
from bridge.wire.message import Outcome

# Clients' own traffic gets this long to settle a doubt.
GRACE_SECONDS = 0.5
# A server whose tool is only slow answers a ping within this time. It is also the least time between two inquiries.
PING_SECONDS = 2.0
# This many callers refused in a row are reason for doubt, though none of them has ever got in.
_SEVERAL = 3
_ENOUGH = 6  # and after this many, no other is asked for one that had got in
# A server that ends its stream at every call passes each attempt, so this many such losses speak for themselves.
_MANY_LOSSES = 3
_CANDIDATES = 100

# Begins an attempt without credentials, whose outcome is reported like any handshake's. Returns what aborts it.
Attempt = Callable[[], Callable[[], None] | None]


class Witness(Protocol):
    """A connection that is past its handshake."""

    id: int
    heard: int
    credentials: Credentials
    accepted_at: float
    failure: Failure | None

    @property
    def busy(self) -> bool: ...

    @property
    def takes_ping(self) -> bool: ...

    def request(
        self, method: str, params: object, credentials: Credentials, timeout: float, done: Callable[[Outcome], object]
    ) -> None: ...


class Inquiry:
    """One for each upstream. It asks nothing between `stop` and `start`, or without a failure in real traffic."""

    def __init__(self, upstream: Upstream, health: Health) -> None:
        self.witnesses: dict[Witness, None] = {}
        self.unsettled = False  # something has failed since the last answer
        self._upstream = upstream
        self._clock = upstream.clock
        self._health = health
        self._attempt: Attempt | None = None
        self._abort: Callable[[], None] | None = None  # while the latest handshake is the attempt's
        # Hashes of the credentials that it took last, and of those that it has refused since its last answer.
        self._accepted: int | None = None
        self._refused: set[int] = set()
        self._suspect = 0  # the id of the connection that gave reason for doubt
        self._asked_at = -math.inf
        self._timer = NO_TIMER

    def start(self, attempt: Attempt) -> None:
        self._attempt = attempt

    def stop(self) -> None:
        self._attempt = None
        self._timer.cancel()
        self.make_way()

    def make_way(self) -> None:
        """A client is about to connect, and some servers take only one connection."""
        abort = self._abort
        self._abort = None
        if abort:
            abort()

    def add(self, connection: Witness) -> None:
        self.witnesses[connection] = None

    def remove(self, connection: Witness) -> None:
        del self.witnesses[connection]

    # What traffic shows.

    def answered(self) -> None:
        self.unsettled = False
        self._refused.clear()
        self._timer.cancel()
        self._health.works()

    def handshake_passed(self, credentials: Credentials) -> None:
        self._accepted = hash(credentials)
        self.answered()

    def handshake_failed(self, failure: Failure, credentials: Credentials, *, opened: bool) -> None:
        if not (failure.denies_client or failure.reason.startswith(("upstream_", "reply_"))):
            return
        cause = cause_of(failure, opened=opened)
        if (
            opened
            and not failure.about_credentials
            and (self.witnesses or self._attempt_can_tell(failure, credentials))
        ):
            self.doubt()  # it may be about this client's `initialize`
        elif _is_for_one_caller(failure):
            self._caller_refused(cause, failure, credentials, has_worked=hash(credentials) == self._accepted)
        else:
            self._broke(cause, failure)

    def send_failed(self, failure: Failure) -> None:
        if (cause := _cause_for_all(failure)) and Kind.PERSONAL not in failure.kind:
            self._broke(cause, failure)
        else:
            self.doubt()

    def kept_waiting(self) -> None:
        """A client has waited long for a connection, and given up."""
        if self.witnesses:
            self.doubt()
        elif self._health.state != "unreachable":
            self._broke("no_answer", self._upstream.failure("upstream_timeout", "kept a new client waiting in vain."))

    def lost(self, failure: Failure, *, with_calls: bool) -> None:
        """The server has ended a connection. No process is started to find out about a command."""
        command = self._upstream.settings.command
        if with_calls:
            self._health.calls_lost()
        if with_calls and (self._health.losses >= _MANY_LOSSES or (command and not self.witnesses)):
            self._broke("drops_streams", failure)
        else:
            self.doubt()

    def doubt(self, suspect: Witness | None = None) -> None:
        self.unsettled = True
        self._suspect = suspect.id if suspect else 0
        if self._attempt and not self._timer and self._health.state != "unreachable":
            due = max(self._clock.now + GRACE_SECONDS, self._asked_at + PING_SECONDS)
            self._timer = self._clock.at(due, self._ask)

    # Finding out.

    def _broke(self, cause: str, failure: Failure) -> None:
        self.unsettled = True
        self._timer.cancel()
        self._health.broke(cause, failure)

    def _attempt_can_tell(self, failure: Failure, credentials: Credentials) -> bool:
        """Whether a client was refused whose handshake differs from an attempt's only in its `initialize`."""
        like_attempt = not (credentials or self._abort or self._upstream.settings.command)
        return like_attempt and failure.reason == "upstream_refused" and self._health.state == "reachable"

    def _caller_refused(self, cause: str, failure: Failure, credentials: Credentials, *, has_worked: bool) -> None:
        """It may be meant for that caller alone, so others speak first."""
        self.unsettled = True
        if len(self._refused) < _ENOUGH:
            self._refused.add(hash(credentials))
        works = self._health.state == "reachable"
        away = Kind.AWAY in failure.kind
        if works and not (has_worked or away or len(self._refused) >= _SEVERAL):
            return  # a stranger
        others_to_ask = works and not (has_worked and len(self._refused) >= _ENOUGH) and self._witness()
        personal = credentials or failure.denies_client or (credentials.own and works)
        like_everyone = not personal and (has_worked or self._accepted is None)
        if others_to_ask or (away and credentials and not self.witnesses):
            self.doubt()
        elif away or like_everyone:
            self._broke(cause, failure)
        else:
            about_key = failure.denies_client or Kind.PERSONAL in failure.kind
            self._health.refuses_callers("credentials" if about_key else cause, failure, with_key=bool(credentials))

    def _witness(self) -> Witness | None:
        """An idle one, and not the suspect: some servers do one thing at a time on each connection.

        Of those, the one whose token is least likely to have expired.
        """

        def rank(each: Witness) -> tuple[bool, float]:
            return each.busy or each.id == self._suspect, -each.accepted_at

        able = (each for each in reversed(self.witnesses) if each.takes_ping)
        unrefused = (each for each in able if hash(each.credentials) not in self._refused)
        return min(islice(unrefused, _CANDIDATES), key=rank, default=None)

    def _ask(self) -> None:
        self._asked_at = self._clock.now
        if witness := self._witness():
            pinged = partial(self._pinged, witness, witness.heard)
            witness.request("ping", None, witness.credentials, PING_SECONDS, pinged)
        elif self._attempt and (abort := self._attempt()):
            self._abort = abort
        elif not (self.witnesses or self._upstream.settings.command) and self._health.state == "reachable":
            self.doubt()  # a connection is still closing, or there is no room for one

    def _pinged(self, witness: Witness, heard_before: int, outcome: Outcome) -> None:
        if not (isinstance(outcome, Failure) and self.unsettled) or witness.heard > heard_before:
            return
        if witness.failure:  # a client that gives up often leaves too
            self.doubt()
            return
        away = Kind.AWAY in outcome.kind
        only_forgotten = Kind.GONE in outcome.kind and not (away or outcome.denies_client)  # as after a restart
        if outcome.reason == "upstream_timeout":
            what = f"did not answer a ping within {PING_SECONDS:g} s."
            self._broke("no_answer", self._upstream.failure("upstream_timeout", what))
        elif cause := _cause_for_all(outcome):
            self._broke(cause, outcome)
        elif _is_for_one_caller(outcome) and not only_forgotten:
            cause = "unreachable" if away else "refuses_messages"
            self._caller_refused(cause, outcome, witness.credentials, has_worked=True)


def _is_for_one_caller(failure: Failure) -> bool:
    """It may be, since something has answered that caller, and not about the bridge's own credentials."""
    return failure.denies_client or (Kind.REFUSED in failure.kind and failure.reason != "upstream_unauthorized")


def _cause_for_all(failure: Failure) -> str:
    """Of a failure to send, if it would meet every caller."""
    if failure.reason in ("upstream_unauthorized", "upstream_untrusted", "upstream_wants_certificate"):
        return cause_of(failure, opened=True)
    return "unreachable" if Kind.AWAY in failure.kind and not _is_for_one_caller(failure) else ""
