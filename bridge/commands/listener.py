"""The listening port."""

import asyncio
import errno
import os
import socket
import ssl
from contextlib import suppress

from aiohttp import web
from yarl import URL

from bridge.errors import UsageError
from bridge.settings import Settings

_LAST_REQUESTS = 0.2  # for connections that were accepted a moment ago to send theirs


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
        copies = [socket.socket(fileno=socket.dup(each.fileno())) for each in self._server.sockets]
        self._server.close()
        waiting = []
        for copy in copies:
            with copy, suppress(OSError):
                copy.setblocking(False)
                while True:
                    waiting.append(copy.accept()[0])
        loop = asyncio.get_running_loop()
        with suppress(TimeoutError):
            async with asyncio.timeout(_LAST_REQUESTS):
                await asyncio.gather(
                    *(loop.connect_accepted_socket(self._protocol, each, ssl=self._tls) for each in waiting),
                    asyncio.Future(),
                    return_exceptions=True,
                )


def _tls(settings: Settings) -> ssl.SSLContext | None:
    if not settings.tls_cert:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")  # never prompt
    except OSError as error:
        raise UsageError(f"cannot load --tls-cert and --tls-key as a PEM certificate and plain key: {error}") from None
    return context
