"""A session's streams: which one carries a message that names no call, and how a cut one is resumed."""

from collections import Counter

from bridge.errors import Failure
from bridge.sessions.streams import Buffer, Event, Kind, Stream
from bridge.upstream.server import Upstream
from bridge.wire.event_id import EventId

MAX_GETS = 4


class Outbox(Buffer):
    def __init__(self, upstream: Upstream, epoch: int) -> None:
        super().__init__(upstream)
        self.epoch = epoch
        self.gets: list[Stream] = []
        self._held: Stream | None = None  # has no reader: what waits for the next stream

    def standalone(self) -> Stream:
        """The newest GET stream, or the place where messages wait for one."""
        if self.gets:
            return self.gets[-1]
        self._held = self._held or Stream(self, None)
        return self._held

    def for_unattributed(self, in_flight: list[Stream]) -> Stream:
        """Where a log or a server request goes, given the stream of each call in flight, oldest first."""
        able = [stream for stream in in_flight if stream.streamable and not stream.closed]
        return able[-1] if able and (len(in_flight) == 1 or not self.gets) else self.standalone()

    def offer(self, stream: Stream) -> None:
        """A POST's stream can carry held logs and requests, for clients that never open a GET."""
        if self._held and self._held.queue and stream.streamable:
            self._held.move_to(stream, (Kind.LOG, Kind.REQUEST))

    def listen(self, last: EventId | None) -> Stream:
        known = last is not None and last.epoch == self.epoch
        if last and last.unanswered is not None:
            return self._resume(last, known)
        stream = self._rewound(last, None) if last and known else Stream(self, None)
        if stream in self.gets:
            self.gets.remove(stream)
        self.gets.append(stream)
        if len(self.gets) > MAX_GETS:
            self.detach(self.gets[0])
        if self._held:
            self._held.move_to(stream)
        return stream

    def _resume(self, last: EventId, known: bool) -> Stream:
        stream = self._rewound(last, []) if known else Stream(self, [])
        assert stream.unanswered is not None
        for request_id in (Counter(last.unanswered) - Counter(stream.unanswered)).elements():
            stream.unanswered.append(request_id)
            stream.owed += 1
            text = "the bridge no longer has this call or its result. The request may or may not have run."
            stream.respond(request_id, Failure("result_gone", text))
        if not stream.unanswered:
            stream.close()
            raise Failure("http_method_not_allowed", "that stream has finished, and nothing is left to resume")
        return stream

    def _rewound(self, last: EventId, request_ids: list[bytes] | None) -> Stream:
        stream = self.streams.get(last.stream)
        if stream is None or stream is self._held or (stream.unanswered is None) != (request_ids is None):
            stream = Stream(self, request_ids, number=0 if stream or last.stream > self._counter else last.stream)
        self.rewind(stream, last.sequence)
        return stream

    def detach(self, stream: Stream) -> None:
        stream.reader = None
        if stream in self.gets:
            self.gets.remove(stream)
        elif stream.resumable and not (stream.finished or self.closed):
            self.expire_later()
            return
        if stream.queue and not self.closed:
            kinds = (Kind.LOG, Kind.REQUEST) if stream.unanswered else tuple(Kind)
            stream.move_to(self.standalone(), kinds)
        stream.close()

    def event_id(self, stream: Stream, event: Event | None) -> bytes:
        sequence = event.sequence if event else self.next_number()
        return EventId(self.epoch, stream.number, sequence, stream.unanswered).encode()
