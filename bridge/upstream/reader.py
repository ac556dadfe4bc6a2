"""Turns what an upstream sends into messages, within the limits on size."""

import asyncio
from typing import Protocol

from bridge.core.limits.intake import PIECE, Download, Verdict
from bridge.core.link.dialer import Dialer
from bridge.driver import Driver
from bridge.errors import Failure
from bridge.logs import payloads
from bridge.upstream.inbox import Inbox
from bridge.upstream.responses import TRANSPORT_ERRORS, drop_frames
from bridge.wire import message as jsonrpc
from bridge.wire import rawjson, salvage, scrub
from bridge.wire.framing import EndlessEventError, Event, Found, Framer
from bridge.wire.large import SLICE
from bridge.wire.message import Message
from bridge.wire.skim import Skimmer

# A server that floods its stream gives other clients a turn after this many events.
_EVENTS_AT_ONCE = 128


class Source(Protocol):
    async def read(self, n: int, /) -> bytes: ...


class Reader:
    """Reads one stream, for one inbox. The part of an event that has come so far counts against --max-buffered."""

    def __init__(self, driver: Driver, dialer: Dialer, inbox: Inbox) -> None:
        self._driver = driver
        self._inbox = inbox
        self._connection = inbox.connection
        self._limits = dialer.limits
        self._mended = dialer.status.mended
        self._upstream = dialer.upstream
        self._download: Download | None = None  # while an event is arriving in pieces

    async def read(self, stream: Source, framer: Framer) -> str:
        """Says how the stream ended.

        Unless it is flooded or short of room it awaits only the socket: aiohttp loses buffered data at an abrupt close,
        and some servers drop replies.
        """
        try:
            while chunk := await stream.read(self._download.piece if self._download else PIECE):
                self._saw(chunk)
                framer.resize(self._upstream.settings.max_message)  # which a reload may have changed
                events = framer.feed(chunk)
                while len(events) > _EVENTS_AT_ONCE:
                    self._report(events[:_EVENTS_AT_ONCE])
                    del events[:_EVENTS_AT_ONCE]
                    await self._driver.take_turn()
                if self._download or not framer.between_events:
                    await self._find_room(framer, events)
                else:
                    self._report(events)
                del chunk, events  # else a large message would stay until the next one comes
        except TRANSPORT_ERRORS as error:
            drop_frames(error)
            return "broke off the stream."
        except EndlessEventError:
            return "sent an event that does not end, far past --max-message."
        finally:
            if self._download:
                with self._driver:
                    self._download.holds(0)
                self._download = None
        self._report(framer.finish())
        return "ended the stream."

    def _saw(self, chunk: bytes) -> None:
        """For a reader that needs more than events."""

    async def _find_room(self, framer: Framer, events: Found) -> None:
        """Count what the framer holds, and wait if there is no room for more."""
        if self._download is None:
            user = self._connection.user
            self._room = asyncio.Event()
            self._download = self._limits.download(
                self._connection.share, self._room.set, shared=bool(user and user.shared)
            )
        if events:
            with self._driver:
                self._download.holds(0)
            self._report(events)
            events.clear()
        while True:
            with self._driver:
                self._room.clear()
                verdict = self._download.holds(framer.held)
            if verdict is Verdict.READ_ON:
                break
            if verdict is Verdict.WAIT:
                await self._room.wait()
            else:
                self._report(framer.skip())
        if framer.between_events:
            self._download = None
        elif framer.skipping or (framer.held > SLICE and len(self._limits.downloads) > 1):
            await self._driver.take_turn()  # a gzip bomb, for one, never has to wait for the socket

    def _report(self, events: Found) -> None:
        with self._driver:
            for event in events:
                if isinstance(event, Skimmer):
                    self._inbox.received_unusable(event.id, event.is_request, self._too_large())
                else:
                    self._take(event)

    def _take(self, event: Event) -> None:
        """Events of other names are keep-alives, unless they hold JSON-RPC or call themselves an error."""
        if event.name == b"message" or b'"jsonrpc"' in event.data:
            if event.name != b"message":
                self._mended("a message comes in an event of another name")
            for message in self._decode(event.data) if event.data else ():
                self._inbox.received(message)
        elif event.name == b"error":
            said = bytes(event.data[: scrub.MAX_READ])
            failure = self._connection.complaint("upstream_refused", "sent an error event", said)
            self._inbox.received_unusable(b"", False, failure)

    def _decode(self, data: bytes | bytearray) -> list[Message]:
        if payloads.enabled:
            self._connection.log_payload("from upstream", data)
        failure: Failure | None
        try:
            return jsonrpc.decode(data if data.isascii() or rawjson.is_utf8(data) else rawjson.repaired(data))
        except rawjson.LimitError as error:
            failure = self._past_limit(error)
        except rawjson.MALFORMED:
            wrong, messages = salvage.salvage(data)
            if messages:
                self._mended(wrong)
                return messages
            failure = None
        skimmer = Skimmer()
        skimmer.feed(data)
        skimmer.finish()
        is_request = False if salvage.looks_like_answer(data) else skimmer.is_request
        if skimmer.id or is_request is not None:  # else it is a heartbeat
            what = "sent a message that is not valid JSON-RPC"
            failure = failure or self._connection.complaint("reply_malformed", what, bytes(data[: scrub.MAX_READ]))
            self._inbox.received_unusable(skimmer.id, is_request, failure)
        return []

    def _past_limit(self, error: rawjson.LimitError) -> Failure:
        return self._upstream.failure("reply_too_large", f"sent a message past a fixed limit: {error}.")

    def _too_large(self) -> Failure:
        settings = self._upstream.settings
        return self._upstream.failure(
            "reply_too_large",
            f"sent a message larger than --max-message ({settings.max_message} bytes), "
            f"or than what is left of --max-buffered ({settings.max_buffered} bytes).",
        )
