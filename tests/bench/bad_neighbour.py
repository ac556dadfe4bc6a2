"""What a quiet client notices while another caller does its worst, each time on a fresh bridge."""

import asyncio
import json
import time
from contextlib import ExitStack, suppress
from functools import partial

from tests.bench import odd_messages
from tests.bench.bystander import Bystander
from tests.bench.load import FLAGS, HELLO, INFO, MODERN_META, Client, Socket, WrongReplyError

MB, MIB = 10**6, 1 << 20
DEFAULT_MAX_BUFFERED = 1024 * MIB
PLAY = b'{"jsonrpc":"2.0","id":%d,"method":"tools/call","params":{"name":"play","arguments":{"files":%b}%b}}'
KEY = b"neighbour"
MODERN = ", modern"  # ends the name of a deed that is done without a session
DEADLINE = 60  # for one deed


class Quiet:
    """Makes small calls, and often takes a new session, since a newcomer is the first to be turned away."""

    def __init__(self, port):
        self.port, self.client, self.renew_at = port, None, 0

    async def step(self):
        client, self.client = self.client, None  # after an error it starts afresh
        if client is None:
            # The padding makes its requests large enough to count against --max-buffered.
            client = await Client(self.port, pad=4000, key=b"quiet").open()
            self.renew_at = time.monotonic() + 0.5
        elif time.monotonic() < self.renew_at:
            await client.call()
        else:
            await client.socket.send(b"DELETE", b"/mcp", client.headers, until=b"\r\n\r\n")
            client.close()
            return
        self.client = client


class Forgetful(Socket):
    """Counts the bytes of one response, and keeps only its ends."""

    size, start, end = 0, b"", b""

    def data_received(self, data):
        self.size += len(data)
        self.start += data[: 1000 - len(self.start)]
        self.end = (self.end + data[-1000:])[-1000:]

    def connection_lost(self, error):
        if self.waiter and not self.waiter.done():
            self.waiter.set_result(None)

    @property
    def outcome(self):
        """The reason of the bridge's error, or else the HTTP status."""
        _, _, reason = (self.start + self.end).partition(b'"reason":"')
        return (reason.partition(b'"')[0] or self.start[9:12]).decode()


class Neighbour(ExitStack):
    """The other caller. Its sockets close on the way out."""

    def __init__(self, port):
        super().__init__()
        self.port = port

    async def client(self, kind="session", key=KEY):
        client = await Client(self.port, kind, key=key).open()
        self.callback(client.close)
        return client

    async def socket(self):
        socket = await Forgetful.to(self.port)
        self.callback(socket.transport.abort)
        return socket

    async def start(self, headers, body):
        socket = await self.socket()
        socket.send(b"POST", b"/mcp", headers + b"Connection: close\r\n", body)
        return socket

    async def post(self, headers, body):
        socket = await self.start(headers, body)
        await socket.waiter
        return socket


# The deeds. Each returns what it has to add to the report.


async def fetch(files, kind, neighbour):
    client = await neighbour.client(kind)
    body = PLAY % (1, json.dumps(files).encode(), MODERN_META if kind == "pool" else b"")
    return {"outcome": (await neighbour.post(client.headers.replace(b"echo", b"play"), body)).outcome}


async def send(body, neighbour):
    return {"outcome": (await neighbour.post((await neighbour.client()).headers, body)).outcome}


async def cancel_among_calls(body, neighbour):
    headers = (await neighbour.client()).headers
    for index in range(300):
        await neighbour.start(headers, PLAY % (index, b"[]", b""))
        await asyncio.sleep(0.002)
    await asyncio.sleep(0.5)
    return {"outcome": (await neighbour.post(headers, body)).outcome}


async def stall_uploads(neighbour):
    head = b"POST /mcp HTTP/1.1\r\nHost: 127.0.0.1:%d\r\nContent-Type: application/json\r\nX-API-Key: %b\r\n"
    head += b"Accept: application/json, text/event-stream\r\nContent-Length: %d\r\n\r\n"
    part = b" " * (128 * MIB // 3)
    for _ in range(3):
        (await neighbour.socket()).transport.writelines([head % (neighbour.port, KEY, len(part) + 10), part])
    await asyncio.sleep(5)
    return {}


async def fetch_many(count, size, callers, neighbour):
    call = b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"echo","arguments":{"nonce":1,"size":%d}}}'
    clients = [await neighbour.client(key=b"%b-%d" % (KEY, number % callers)) for number in range(count)]
    began = time.monotonic()
    sockets = [await neighbour.start(client.headers, call % size) for client in clients]
    await asyncio.wait([socket.waiter for socket in sockets], timeout=DEADLINE - 10)
    arrived = sum(socket.size > size and b'x"}]}}' in socket.end for socket in sockets)
    return {f"arrived of {count}": arrived, "seconds": time.monotonic() - began}


async def hold_connections(neighbour):
    """It keeps asking for more, so that it also takes each connection that the quiet client leaves."""
    for _ in range(300):
        with suppress(WrongReplyError):
            await neighbour.start((await neighbour.client()).headers, PLAY % (1, b"[]", b""))
        await asyncio.sleep(0.01)
    return {}


async def shake_hands(neighbour):
    accepted = 0
    for index in range(1000):
        info = b'{"name":"bench","version":"%d","title":"%b"}' % (index, b"x" * 250_000)
        accepted += (await neighbour.post(b"X-API-Key: %b\r\n" % KEY, HELLO.replace(INFO, info))).outcome == "200"
    return {"accepted of 1000": accepted}


async def flood(files, neighbour):
    found = await fetch(files, "session", neighbour)
    await asyncio.sleep(2)  # the answers to pings may still be going out
    return found


def recorded(folder, result, before=b""):
    """What the upstream is to play: `before`, then a reply with its id last, which is the harder to find."""
    (folder / "start").write_bytes(b'%bevent: message\ndata: {"result":%b,"jsonrpc":"2.0","id":' % (before, result))
    (folder / "end").write_bytes(b"}\n\n")
    return ["start", "end"]


def deeds(folder):
    """Each one's name, function and limits. What it needs is made just before its turn."""
    for name, result in odd_messages.RESULTS.items():
        files = recorded(folder, result())
        yield name, partial(fetch, files, "session"), {}
        yield name + MODERN, partial(fetch, files, "pool"), {}
    for name, body in odd_messages.BODIES.items():
        yield name, partial(send, body()), {}
    yield "cancel with a 20 MB id", partial(cancel_among_calls, odd_messages.cancel_with_long_id()), {}
    yield "3 stalled uploads", stall_uploads, {"--max-buffered": 128 * MIB}
    yield "40 results of 50 MB", partial(fetch_many, 40, 50 * MB, 1), {}
    for count, size, limits in ((80, 20, {}), (100, 2, {"--max-buffered": 64 * MIB})):
        for callers in (1, count):
            yield (
                f"{count} results of {size} MiB for {callers}",
                partial(fetch_many, count, size * MIB, callers),
                limits,
            )
    yield "100 slow calls", hold_connections, {"--max-connections": 100}
    yield "1,000 handshakes of 250 kB", shake_hands, {"--max-buffered": 64 * MIB}
    event = b'event: message\ndata: {"jsonrpc":"2.0",%b}\n\n'
    updated = event % b'"method":"notifications/resources/updated","params":{"uri":"test:%d"}'
    ping = event % b'"method":"ping","id":%d'
    for name, each, count in (("notifications", updated, 300_000), ("pings", ping, 20_000)):
        files = recorded(folder, b"{}", before=b"".join(each % index for index in range(count)))
        yield f"flood of {count:,} {name}", partial(flood, files), {}


async def observe(lab, server, deed, limits):
    subject = lab.bridge("ours", server.url, *FLAGS["pool"], *(word for pair in limits.items() for word in pair))
    with Neighbour(subject.port) as neighbour:
        async with Bystander(Quiet(subject.port).step).watching() as quiet:
            try:
                found = await asyncio.wait_for(deed(neighbour), DEADLINE)
            except (WrongReplyError, OSError) as error:
                found = {"outcome": repr(error)[:100]}
            await asyncio.sleep(0.1)
    memory = {"peak MB": subject.peak_memory() / MB}
    memory["--max-buffered MB"] = limits.get("--max-buffered", DEFAULT_MAX_BUFFERED) / MB
    subject.kill()
    return {"errors": quiet.errors, "longest wait": quiet.longest_wait, **memory, **found}


async def bad_neighbour(lab):
    """Waits are in seconds, and a ratio to the wait while the same kind of client gets a plain result."""
    server, plain, found = lab.server(), "plain 60 MB result", {}
    files = recorded(lab.folder, odd_messages.plain_result())
    for name, kind in ((plain, "session"), (plain + MODERN, "pool")):
        samples = [await observe(lab, server, partial(fetch, files, kind), {}) for _ in range(3)]
        found[name] = sorted(samples, key=lambda figures: figures["longest wait"])[1]
    for name, deed, limits in deeds(lab.folder):
        found[name] = await observe(lab, server, deed, limits)
    for name, figures in found.items():
        base = found[plain + MODERN if name.endswith(MODERN) else plain]
        figures["ratio"] = figures["longest wait"] / base["longest wait"]
    return found
