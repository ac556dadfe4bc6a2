"""What has happened at one upstream, as plain numbers that are cheap to bump on every call."""

from bisect import bisect_left
from collections import Counter, defaultdict, deque

from bridge.wire.revisions import CLIENT_METHODS

BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0, 60.0, 300.0)
MARK_SECONDS = 10.0


class Latencies:
    def __init__(self) -> None:
        self.counts = [0] * (len(BUCKETS) + 1)
        self.seconds = 0.0


class Tally:
    def __init__(self) -> None:
        self.calls: defaultdict[tuple[str, str], Latencies] = defaultdict(Latencies)
        self.drops: Counter[str] = Counter()
        self.refusals: Counter[str] = Counter()
        self.reconnects = 0
        self.marks: deque[tuple[int, int]] = deque(maxlen=60)  # earlier totals, MARK_SECONDS apart

    @property
    def totals(self) -> tuple[int, int]:
        """Calls, and errors among them."""
        ended = [(outcome, sum(latencies.counts)) for (_, outcome), latencies in self.calls.items()]
        return sum(count for _, count in ended), sum(count for kind, count in ended if kind not in ("ok", "cancelled"))

    def mark(self) -> None:
        self.marks.append(self.totals)

    def call(self, method: str, outcome: str, seconds: float) -> None:
        # A client chooses the method, and must not be able to grow the set of labels.
        latencies = self.calls[method if method in CLIENT_METHODS else "other", outcome]
        latencies.counts[bisect_left(BUCKETS, seconds)] += 1
        latencies.seconds += seconds
