"""Real clients come through faults, without hanging and without reconnecting in a loop."""

import asyncio
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from http.client import parse_headers
from io import BytesIO

import pytest

from tests.peers.interop.peers import CLIENTS, LOG, NOTE, PATIENCE, UPDATED, CallError, connect, start_server

pytestmark = pytest.mark.parametrize("sdk", CLIENTS)


@dataclass
class Exchange:
    method: str
    resumes: bool
    body: bytes
    socket: asyncio.Transport
    status: int | None = None


class Tap:
    """A TCP proxy in front of the bridge, which records each HTTP exchange and can cut its socket."""

    def __init__(self, port):
        self.port, self.exchanges, self.answered, self.tasks = port, [], asyncio.Event(), []

    def accept(self, reader, writer):
        self.tasks.append(asyncio.create_task(self.relay(reader, writer)))

    async def relay(self, client_reader, client_writer):
        bridge_reader, bridge_writer = await asyncio.open_connection("127.0.0.1", self.port)
        unanswered = []

        async def requests():
            with suppress(EOFError, ConnectionError):
                while head := await client_reader.readuntil(b"\r\n\r\n"):
                    headers = parse_headers(BytesIO(head.partition(b"\r\n")[2]))
                    body = await client_reader.readexactly(int(headers.get("Content-Length", 0)))
                    method = head.split()[0].decode()
                    unanswered.append(Exchange(method, "Last-Event-ID" in headers, body, client_writer.transport))
                    self.exchanges.append(unanswered[-1])
                    bridge_writer.write(head + body)
            bridge_writer.close()

        self.tasks.append(asyncio.create_task(requests()))
        try:
            with suppress(ConnectionError):
                while data := await bridge_reader.read(65536):
                    client_writer.write(data)
                    if unanswered:
                        unanswered.pop().status = int(data.split()[1])
                        self.answered.set()
        finally:
            client_writer.close()
            bridge_writer.close()

    @property
    def gets(self):
        return [exchange for exchange in self.exchanges if exchange.method == "GET"]

    def posts(self, text):
        return [exchange for exchange in self.exchanges if text.encode() in exchange.body]

    async def streams_opened(self, count):
        async with asyncio.timeout(PATIENCE):
            while sum(exchange.status == 200 for exchange in self.gets) < count:
                self.answered.clear()
                await self.answered.wait()


@asynccontextmanager
async def tapped(sdk, bridge):
    """A client with its GET stream open, and the tap between it and the bridge."""
    tap = Tap(bridge.port)
    server = await asyncio.start_server(tap.accept, "127.0.0.1", 0)
    try:
        async with connect(sdk, f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/mcp") as client:
            await tap.streams_opened(1)
            yield client, tap
    finally:
        server.close()
        for task in tap.tasks:
            task.cancel()
        await asyncio.gather(*tap.tasks, return_exceptions=True)


async def assert_settled(client, tap, resumed=0, refused=0):
    """The client works, having resumed `resumed` streams and been refused at most `refused` times.

    Cutting the GET stream uses the client's own reconnection delay as the clock: when it is back,
    any reconnection that the fault set off has been made too.
    """
    await client.do("subscribe", NOTE)
    tap.gets[0].socket.abort()
    await tap.streams_opened(2 + resumed)
    assert await client.call("touch") == "1"
    assert await client.next(UPDATED) == {"uri": NOTE}
    statuses = [exchange.status for exchange in tap.gets]
    assert statuses.count(200) == 2 + resumed
    assert [status for status in statuses if status != 200] in ([], [405] * refused)
    assert len(tap.posts('"initialize"')) == 1


def after_streamed_error(sdk):
    """The TypeScript 1.x client takes only a result as a stream's end, and resumes after an error."""
    return int(sdk == "typescript-1")


async def test_cancel(spawn, bridge, sdk):
    async with tapped(sdk, bridge(start_server(spawn, "1.30.0").url)) as (client, tap):
        assert await client.call("count") == "1"
        await client.cancel_a_call()
        assert await client.call("await_cancel") == "run 1 cancelled"
        assert await client.call("count") == "2"
        await assert_settled(client, tap, refused=after_streamed_error(sdk))


async def test_cancel_that_ends_the_servers_stream(spawn, bridge, sdk):
    async with tapped(sdk, bridge(start_server(spawn, "1.10.1").url)) as (client, tap):
        assert await client.call("count") == "1"
        await client.cancel_a_call()
        assert (await client.next(LOG))["level"] == "warning"
        await client.is_told_of_lost_state()
        assert await client.call("count") == "1"
        await assert_settled(client, tap, refused=after_streamed_error(sdk))


async def test_a_later_clients_cancel_also_stops_its_tool(spawn, bridge, sdk):
    """On this server each cancel costs its connection, which is no reason to withhold the next."""
    url = bridge(start_server(spawn, "1.10.1").url).url
    async with connect(sdk, url) as first, connect(sdk, url) as second, connect("python-1", url) as witness:
        for run, client in enumerate((first, second), 1):
            await client.cancel_a_call()
            assert await witness.call("await_cancel") == f"run {run} cancelled"
            assert (await client.next(LOG))["level"] == "warning"
            await client.is_told_of_lost_state()
            assert await client.call("count") == "1"


async def test_streamed_error(spawn, bridge, sdk):
    async with tapped(sdk, bridge(start_server(spawn, "1.30.0").url)) as (client, tap):
        with pytest.raises(CallError) as failure:
            await client.call("fail")
        assert (failure.value.code, failure.value.message) == (4242, "out of paper")
        assert await client.next("progress") == [1, 2]
        await assert_settled(client, tap, refused=after_streamed_error(sdk))


async def test_cut_stream_is_resumed(spawn, bridge, sdk):
    async with tapped(sdk, bridge(start_server(spawn, "1.30.0").url)) as (client, tap):
        call = await client.start_waiting()
        tap.posts('"wait"')[0].socket.abort()
        assert await client.call("release") == "released"
        assert await client.result(call) == "run 1"
        assert await client.next("progress") == [2, 2]
        assert [exchange.resumes for exchange in tap.gets] == [False, True]
        await assert_settled(client, tap, resumed=1)
        assert client.seen["progress"] == []


async def test_upstream_restart(spawn, bridge, sdk):
    server = start_server(spawn, "1.30.0")
    async with tapped(sdk, bridge(server.url)) as (client, tap):
        assert await client.call("count") == "1"
        await client.do("subscribe", NOTE)
        call = await client.start_waiting()
        server.kill()
        with pytest.raises(CallError, match="may or may not have run"):
            await client.result(call)

        await asyncio.to_thread(server.start)
        assert (await client.next(LOG))["level"] == "warning"
        await client.next("notifications/tools/list_changed")
        await client.is_told_of_lost_state()
        assert await client.call("count") == "1"
        # The subscription was replayed, and the lost call was not.
        assert await client.call("touch") == "1"
        assert await client.next(UPDATED) == {"uri": NOTE}
        assert await client.call("release") == "released"
        assert await client.call("wait") == "run 1"
        await assert_settled(client, tap, refused=after_streamed_error(sdk))
