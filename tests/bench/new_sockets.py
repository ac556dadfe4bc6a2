"""What it costs a bridge that lends to ask whose a new socket is, beside few and beside many other sockets."""

import socket
import struct
from contextlib import ExitStack, contextmanager

from tests.bench.load import Client, Socket
from tests.bench.turns import compare

FEW, MANY = 100, 10_000
CALLS = 200  # in a turn
KEY = "--upstream-header", "X-Key: lent"
RESET = socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)  # such a socket leaves nothing in the kernel


@contextmanager
def other_sockets(count):
    """Both ends of idle connections on loopback."""
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        for _ in range(count // 2):
            for end in socket.create_connection(listener.getsockname()), listener.accept()[0]:
                stack.enter_context(end).setsockopt(*RESET)
        yield


async def cost(subject, client):
    """Milliseconds of CPU for one call on a socket of its own."""
    before = subject.cpu()
    for _ in range(CALLS):
        client.socket.transport.get_extra_info("socket").setsockopt(*RESET)
        client.close()
        client.socket = await Socket.to(subject.port)
        await client.call()
    return (subject.cpu() - before) / CALLS * 1000


async def new_sockets(lab):
    url, costs = lab.server().url, {}
    subjects = {
        "lends": lab.bridge("ours", url, *KEY),
        "--allow-anyone": lab.bridge("ours", url, *KEY, "--allow-anyone"),
    }
    clients = {name: await Client(subject.port).open() for name, subject in subjects.items()}
    for _ in range(lab.rounds(15) + 1):  # the first warms up
        for count in FEW, MANY:
            with other_sockets(count):
                for name, subject in subjects.items():
                    costs.setdefault(f"{name}, {count} others", []).append(await cost(subject, clients[name]))
    return {name: compare(each[1:], costs[f"lends, {FEW} others"][1:]) for name, each in costs.items()}
