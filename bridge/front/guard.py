"""Decides whether a request may come in, and who it is from."""

from aiohttp import web
from yarl import URL

from bridge.errors import Failure
from bridge.settings import Settings, is_loopback
from bridge.upstream.credentials import Caller


class Guard:
    def __init__(self, settings: Settings) -> None:
        self._origins = {_origin(origin) or origin for origin in settings.allow_origin}
        self._hosts = {_host(host) for host in settings.allow_host}
        self._checks_host = is_loopback(settings.host) and "*" not in self._hosts
        self._good_host: str | None = None

    def check_place(self, request: web.Request) -> None:
        """Keeps out foreign web pages, also those that point their own name at this machine."""
        origin = request.headers.get("Origin")
        if origin is not None and not self.allows_origin(origin):
            raise Failure("origin_refused", "this Origin is not allowed. Add it with --allow-origin.")
        host = request.headers.get("Host", "")
        if self._checks_host and host != self._good_host:
            if not (is_loopback(_host(host)) or _host(host) in self._hosts):
                raise Failure("host_refused", "this Host is not allowed. Add it with --allow-host.")
            self._good_host = host

    def allows_origin(self, origin: str) -> bool:
        normal = _origin(origin)
        return bool(self._origins & {"*", normal or origin}) or bool(normal and is_loopback(URL(normal).host or ""))

    def admit(self, request: web.Request) -> Caller:
        self.check_place(request)
        return Caller(address=request.remote or "")


def _origin(text: str) -> str:
    try:
        return str(URL(text).origin())
    except ValueError:
        return ""


def _host(text: str) -> str:
    try:
        return (URL(text if "://" in text else "//" + text).host or "").lower()
    except ValueError:
        return ""
