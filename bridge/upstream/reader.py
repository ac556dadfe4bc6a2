"""Turns what an upstream sends into messages, within the limits on size."""

import asyncio
from collections.abc import Callable

import aiohttp

from bridge.core.connection import Connection
from bridge.driver import Driver
from bridge.errors import Failure
from bridge.logs import payloads
from bridge.upstream.client import TRANSPORT_ERRORS
from bridge.wire import message as jsonrpc
from bridge.wire import rawjson, sse
from bridge.wire.message import Message
from bridge.wire.skim import Skimmer


class Reader:
    """Reports to one connection. The part of an event that has come so far counts against --max-buffered."""

    def __init__(self, driver: Driver, connection: Connection, named_endpoint: Callable[[bytes], None]) -> None:
        self._driver = driver
        self._connection = connection
        self._upstream = connection.upstream
        self._named_endpoint = named_endpoint
        self._parser = sse.Parser(self._upstream.settings.max_message)
        self._charged = 0
        self._has_endpoint = False

    async def read(self, stream: aiohttp.StreamReader) -> str:
        """Says how the stream ended.

        It awaits only the socket: aiohttp loses buffered data at an abrupt close, and some servers drop replies.
        """
        try:
            while self._feed(await stream.readany()):
                if not self._parser.between_events and self._parser.skipping:
                    await asyncio.sleep(0)  # a gzip bomb never has to wait for the socket
        except TRANSPORT_ERRORS:
            return "broke off the stream."
        except sse.EndlessEventError:
            return "sent an event that does not end, far past --max-message."
        finally:
            with self._driver:
                self._upstream.core.budget.release(self._charged)
            self._parser = sse.Parser(0)  # the connection may wait a while for the collector
        return "ended the stream."

    def read_body(self, body: bytes) -> None:
        """Some servers reply in a POST's body, often on the stream as well. The second is simply unknown."""
        if len(body) > self._upstream.settings.max_message:
            raise self._too_large()
        if b"{" not in body:
            return
        events = [] if body.startswith((b"{", b"[")) else sse.Parser(len(body)).feed(body + b"\n\n")
        with self._driver:
            for data in [event.data for event in events if isinstance(event, sse.Event)] or [body]:
                for message in self._decode(data):
                    if not message.method and ("result" in message.fields or message.error):
                        self._connection.received(message)

    def _feed(self, chunk: bytes) -> bool:
        parser, budget = self._parser, self._upstream.core.budget
        events = parser.feed(chunk)
        with self._driver:
            if self._charged or not parser.between_events:
                grown, self._charged = parser.held - self._charged, parser.held
                if not budget.charge(grown) and parser.held:
                    events += parser.skip()
                    budget.release(self._charged)
                    self._charged = 0
            for event in events:
                if isinstance(event, Skimmer):
                    self._connection.received_unusable(event.id, event.is_request, self._too_large())
                elif event.name == b"message" and self._has_endpoint:
                    for message in self._decode(event.data):
                        self._connection.received(message)
                elif event.name == b"endpoint" or (
                    event.name == b"message" and event.data.startswith((b"/", b"?", b"http"))
                ):
                    self._has_endpoint = True
                    self._named_endpoint(bytes(event.data))
        return bool(chunk)

    def _decode(self, data: bytes | bytearray) -> list[Message]:
        if not (data.isascii() or rawjson.is_utf8(data)):
            data = data.decode(errors="replace").encode()  # what any client's SSE parser would make of it
        if payloads.enabled:
            payloads.log("from upstream", data)
        try:
            return jsonrpc.decode(data)
        except rawjson.MALFORMED:
            skimmer = Skimmer()
            skimmer.feed(data)
            skimmer.finish()
            self._connection.received_unusable(skimmer.id, skimmer.is_request, self._upstream.malformed())
            return []

    def _too_large(self) -> Failure:
        settings = self._upstream.settings
        return self._upstream.failure(
            "reply_too_large",
            f"sent a message larger than --max-message ({settings.max_message} bytes), "
            f"or than what is left of --max-buffered ({settings.max_buffered} bytes).",
        )
