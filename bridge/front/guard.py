"""Decides whether a request may come in, and who it is from."""

from aiohttp import web
from multidict import istr
from yarl import URL

from bridge.errors import Failure
from bridge.settings import is_loopback
from bridge.upstream.credentials import Caller, Credentials
from bridge.upstream.server import Upstream
from bridge.wire import urls

_SESSION_PARAMETERS = ("sessionId",)


class Guard:
    def __init__(self, upstream: Upstream) -> None:
        self._settings = settings = upstream.settings
        forwards = settings.sharing != "single"
        names = ("Authorization", "X-API-Key") if settings.forward_auth and forwards else ()
        self._forwarded = [istr(name) for name in names if name not in upstream.headers]  # the operator's win
        self._forwards_query = settings.forward_query and forwards
        self._may_be_local = is_loopback(settings.host) and not settings.allow_host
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
        headers = request.headers
        forwarded = tuple((name, content) for name in self._forwarded for content in headers.getall(name, ()))
        query = _own_query(request.rel_url.raw_query_string) if self._forwards_query else ""
        named = tuple(",".join(headers.getall(name, ())) for name in self._settings.caller_header)
        return Caller(
            Credentials(forwarded, query), named if any(named) else (), request.remote or "", self.is_local(request)
        )

    def is_local(self, request: web.Request) -> bool:
        return self._may_be_local and "Forwarded" not in request.headers and "X-Forwarded-For" not in request.headers


def _own_query(query: str) -> str:
    """Without the parameters that name a session of the bridge's."""
    return query and "&".join(pair for pair in query.split("&") if urls.parameter_name(pair) not in _SESSION_PARAMETERS)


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
