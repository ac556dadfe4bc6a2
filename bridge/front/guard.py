"""Decides whether a request may come in, and who it is from."""

import hmac
import math
from collections.abc import Container, Iterable
from typing import Any, NoReturn

from aiohttp import hdrs, web
from multidict import CIMultiDictProxy, istr
from yarl import URL

from bridge.core.base.caller import AUTH_HEADERS, NO_CREDENTIALS, Caller, Credentials, Headers, Principal, User
from bridge.cors import ALLOWED_ORIGIN
from bridge.errors import Failure
from bridge.front import oauth
from bridge.settings import Settings
from bridge.values import is_loopback
from bridge.wire import scrub, urls

_TRACE_HEADERS = ("traceparent", "tracestate", "baggage")
# A header is found sooner under such a name than under a plain string.
_FETCH_SITE = istr("Sec-Fetch-Site")
_TRACEPARENT = istr("traceparent")
_BAGGAGE = istr("baggage")
_FOREIGN = ("cross-site", "same-site")
_MAX_LOGGED = 200


class Guard:
    """One for each upstream, and one for the routes of the process. It keeps nothing about a caller."""

    def __init__(self, settings: Settings, operators_headers: Container[str]) -> None:
        self._settings = settings
        self._origins = {_origin(origin) or origin for origin in settings.allow_origin}
        self._hosts = {
            host_in(host) for host in (*settings.allow_host, settings.public_url, settings.advertise) if host
        }
        self._checks_host = is_loopback(settings.host) and "*" not in settings.allow_host
        self._good_host: str | None = None
        self._may_be_local = is_loopback(settings.host) and not (self._hosts or settings.replicated)

        forwards = settings.sharing != "single"
        names = {
            name.lower(): name for name in (*(AUTH_HEADERS if settings.forward_auth else ()), *settings.forward_header)
        }
        for name in (*(["authorization"] if settings.guarded else ()), *settings.claims_by_header):
            names.pop(name.lower(), None)
        # The operator's values win, so a client's are not even looked at.
        self._forwarded = [istr(name) for name in names.values() if forwards and name not in operators_headers]
        self._traced = [name for name in _TRACE_HEADERS if name not in operators_headers and name not in names]
        self._forwards_query = settings.forward_query and forwards
        self._own_parameters = ("sessionId", "access_token") if settings.jwt_issuer else ("sessionId",)

    def check_place(self, request: web.Request) -> None:
        """Keeps out foreign web pages, also those that point their own name at this machine."""
        self.check_origin(request)
        host = request.headers.get(hdrs.HOST, "")
        if self._checks_host and host != self._good_host:
            if not (is_loopback(host_in(host)) or host_in(host) in self._hosts):
                raise Failure("host_refused", "this Host is not allowed. Add it with --allow-host.")
            self._good_host = host

    def check_origin(self, request: web.Request) -> None:
        origin = request.headers.get(hdrs.ORIGIN)
        if origin is not None:
            if not self._allows(origin):
                raise Failure("origin_refused", "this Origin is not allowed. Add it with --allow-origin.")
            request[ALLOWED_ORIGIN] = origin
        elif request.headers.get(_FETCH_SITE) in _FOREIGN and request.path != "/":
            # An image or a link sends no Origin. Only the status page may be linked to.
            raise Failure("origin_refused", "a page on another origin may not load this without CORS.")

    def identify(self, request: web.Request, user: User | None = None) -> Caller:
        """Under --jwt-issuer, `user` is who its token has been found to be."""
        settings = self._settings
        headers = request.headers
        binding: tuple[str, ...] = (user.issuer, user.subject) if user else ()
        token = ""
        if settings.token:
            token = _bearer(request, settings.token) or _refuse(request, "one of the bridge's tokens (--token)")
            binding = (token,)
        if settings.caller_header:
            named = tuple(",".join(content for _, content in _pick(headers, [name])) for name in settings.caller_header)
            binding += named if any(named) else ()
        credentials = self._credentials(request, user.headers if user else ())
        principal = Principal(binding, credentials.headers, credentials.query, token)
        if settings.command and credentials:
            # A command never sees them, so they only tell callers apart, and nothing in them may be believed.
            principal = Principal(binding, (), ascii((credentials.headers, credentials.query)), token)
            credentials = Credentials(trace=credentials.trace)
        expires = user.expires if user else math.inf
        subject = user.subject[:_MAX_LOGGED] if user else ""
        logged = self._logged(request) if settings.log_header else ()
        local = self._is_local(request)
        return Caller(principal, credentials, request.remote or "", local, expires, subject, logged)

    def stranger(self, request: web.Request) -> Caller:
        """What can be said of the sender of a request that was not let in."""
        return Caller(address=request.remote or "", logged=self._logged(request))

    def _logged(self, request: web.Request) -> Headers:
        found = ((name.lower(), ",".join(request.headers.getall(name, ()))) for name in self._settings.log_header)
        return tuple((name, scrub.printable(content[:_MAX_LOGGED])) for name, content in found if content)

    def identify_operator(self, request: web.Request) -> Caller:
        token = self._settings.admin_token
        if token and _bearer(request, [token]):
            return Caller(Principal((token,)))
        if not self._is_local(request):
            _refuse(request, "the admin token (--admin-token), since it is not local", adminTokenSet=bool(token))
        credentials = NO_CREDENTIALS if self._settings.command else self._credentials(request)
        return Caller(Principal((), credentials.headers, credentials.query), credentials, local=True)

    def _allows(self, origin: str) -> bool:
        normal = _origin(origin)
        listed = "*" in self._origins or (normal or origin) in self._origins
        host = host_in(normal)
        return origin.isascii() and (listed or is_loopback(host) or host.endswith(".localhost"))

    def _is_local(self, request: web.Request) -> bool:
        headers = request.headers
        return self._may_be_local and hdrs.FORWARDED not in headers and hdrs.X_FORWARDED_FOR not in headers

    def _credentials(self, request: web.Request, claimed: Headers = ()) -> Credentials:
        headers = request.headers
        query = request.rel_url.raw_query_string if self._forwards_query else ""
        if query:
            pairs = [pair for pair in query.split("&") if urls.parameter_name(pair) not in self._own_parameters]
            query = urls.quoted("&".join(pairs))
        forwarded = claimed + _pick(headers, self._forwarded)
        trace: Headers = ()
        if _TRACEPARENT in headers:
            trace = _pick(headers, self._traced)
        elif _BAGGAGE in headers and "baggage" in self._traced:  # unlike tracestate, it has a meaning alone
            trace = _pick(headers, ["baggage"])
        return Credentials(forwarded, query, trace) if forwarded or query or trace else NO_CREDENTIALS


def _pick(headers: CIMultiDictProxy[str], names: Iterable[str]) -> Headers:
    picked: Headers = ()
    for name in names:
        for content in headers.getall(name, ()):
            if not content.isprintable():
                raise Failure("invalid_request", f"the {name} header holds characters that cannot be passed on")
            picked += ((name, content),)
    return picked


def bearer_token(request: web.Request) -> str:
    scheme, _, given = request.headers.get(hdrs.AUTHORIZATION, "").partition(" ")
    return given.strip() if scheme.lower() == "bearer" else ""


def _bearer(request: web.Request, tokens: Iterable[str]) -> str | None:
    presented = bearer_token(request).encode(errors="replace")
    matches = [token for token in tokens if hmac.compare_digest(token.encode(), presented)]
    return matches[0] if matches else None


def _refuse(request: web.Request, needed: str, **data: Any) -> NoReturn:
    challenge = oauth.CHALLENGE + (f", {oauth.INVALID_TOKEN}" if oauth.has_token(request) else "")
    text = f"this request needs `Authorization: Bearer` with {needed}."
    raise Failure("unauthorized", text, challenge=challenge, **data)


def _origin(text: str) -> str:
    try:
        return str(URL(text).origin())
    except (ValueError, IndexError):
        return ""


def host_in(text: str) -> str:
    try:
        return (URL(text if "://" in text else "//" + text).host or "").lower()
    except (ValueError, IndexError):
        return ""
