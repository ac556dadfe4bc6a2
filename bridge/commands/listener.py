"""The listening port."""

import asyncio
import errno
import os
import select
import socket
import ssl
import struct
import sys
from contextlib import suppress

from aiohttp import web
from yarl import URL

from bridge.errors import UsageError
from bridge.settings import Settings

_SO_ATTACH_FILTER = 26
_HANDSHAKES = 0.05  # for those that are under way to complete
_LAST_REQUESTS = 0.3  # for connections that were accepted a moment ago to send theirs


class Listener:
    def __init__(self, runner: web.AppRunner, settings: Settings) -> None:
        assert runner.server is not None
        self._protocol = runner.server
        self._settings = settings
        self._tls = _tls(settings)

    async def open(self) -> str:
        """Returns the bridge's URL."""
        host, port, loop = self._settings.host, self._settings.port, asyncio.get_running_loop()
        try:
            self._server = await loop.create_server(self._protocol, host, port, backlog=4096, ssl=self._tls)
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
            flag = "--port" if error.errno in (errno.EADDRINUSE, errno.EACCES) else "--host"
            raise UsageError(f"cannot listen on {host}:{port}: {cause}. Choose another with {flag}.") from None
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        port = self._server.sockets[0].getsockname()[1]
        return str(URL.build(scheme="https" if self._tls else "http", host=host, port=port))

    async def close(self) -> None:
        """Closing a port resets the connections in its backlog, and a balancer cannot resend those POSTs."""
        sockets = self._server.sockets
        if sys.platform == "linux":
            with suppress(OSError):  # a sandbox may not allow it
                for each in sockets:
                    _ignore_new_connections(each)
                await asyncio.sleep(_HANDSHAKES)
                while select.select(sockets, [], [], 0)[0]:
                    await asyncio.sleep(0)
        self._server.close()
        await asyncio.sleep(_LAST_REQUESTS)


def _ignore_new_connections(listener: socket.socket) -> None:
    """Drop each SYN. Its sender tries again in a second, is refused, and can safely go elsewhere."""
    import ctypes

    instructions = [
        (0x30, 0, 0, 13),  # load the byte with TCP's flags
        (0x45, 0, 1, 0x02),  # unless SYN is set, skip one
        (0x06, 0, 0, 0),  # drop
        (0x06, 0, 0, 0xFFFFFFFF),  # keep
    ]
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in instructions))
    where = struct.pack("HP", len(instructions), ctypes.addressof(program))
    listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, where)


def _tls(settings: Settings) -> ssl.SSLContext | None:
    if not settings.tls_cert:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")  # never prompt
    except OSError as error:
        raise UsageError(f"cannot load --tls-cert and --tls-key as a PEM certificate and plain key: {error}") from None
    return context
