"""Connects as the bridge would, and says what it found or what is wrong."""

import asyncio
import json
import shlex
import time
from typing import Any

from yarl import URL

from bridge import logs
from bridge.errors import Failure
from bridge.limits import Budget, Roster
from bridge.settings import Settings
from bridge.upstream import discovery
from bridge.upstream.connection import Connection
from bridge.upstream.credentials import NO_CREDENTIALS
from bridge.upstream.handshake import OWN_HELLO, shake_hands
from bridge.upstream.paging import list_all
from bridge.upstream.server import Upstream
from bridge.wire import rawjson, revisions, scrub, urls
from bridge.wire.message import Message

Report = dict[str, Any]

_FIXES = {
    "unreachable": "Start the server, or correct the URL's scheme, host and port.",
    "untrusted_certificate": "Give the CA that signed it with --upstream-ca FILE, or --upstream-insecure for a trial.",
    "credentials": "Check again with --upstream-header 'Authorization: Bearer TOKEN'. "
    "The bridge needs that flag only if clients do not send their own.",
    "streamable_http": "It already speaks Streamable HTTP and needs no bridge. Point clients at {found}.",
    "wrong_path": "Give the URL of the server's event stream, which is often {guess}.",
    "buffering_proxy": "Turn off buffering and compression for this path in the proxy before the server "
    "(nginx: proxy_buffering off; gzip off).",
    "wrong_endpoint": "The POST URL that the server names does not work. Give the right one with --messages-url.",
    "handshake": "See the server's own log. If it is only slow, raise --connect-timeout.",
}
_REPAIRS = {
    "origin": "used the configured origin in place of the one named",
    "prefix": "added the prefix of the SSE URL's path",
    "query": "carried over the SSE URL's query",
    "redirect": "followed a redirect",
}
# Flags that the printed command repeats. A header's value may be a secret, so it is not among them.
_REPEATED = ("upstream_ca", "upstream_insecure", "connect_timeout")


async def check(settings: Settings, as_json: bool) -> bool:
    logs.configure("error", "text")
    upstream = Upstream("", settings, Budget(settings.max_buffered), Roster(1))
    report: Report = {"url": upstream.shown, "ok": False}
    connections: list[Connection] = []
    await upstream.start()
    try:
        await _examine(upstream, connections, report)
        report.update(ok=True, command=_command(upstream))
    except Failure as failure:
        report.update(await _diagnose(upstream, failure, connected=any(each.endpoint_form for each in connections)))
    finally:
        await upstream.close()
    print(json.dumps(report, indent=2) if as_json else _checklist(report))
    return bool(report["ok"])


async def _examine(upstream: Upstream, connections: list[Connection], report: Report) -> None:
    def connect() -> Connection:
        connections.append(Connection(upstream, None, NO_CREDENTIALS))
        return connections[-1]

    async def request(method: str, params: object) -> Message:
        try:
            async with asyncio.timeout(upstream.settings.connect_timeout):
                return await connection.exchange(method, params, NO_CREDENTIALS)
        except TimeoutError:
            raise upstream.failure("upstream_timeout", f"did not answer {method} in time.") from None

    started = time.monotonic()
    try:
        connection, greeting = await shake_hands(connect, OWN_HELLO)
    finally:
        if connections[-1].endpoint_form:
            repairs = [text for name, text in _REPAIRS.items() if name in connections[-1].repairs]
            report["endpoint"] = {"form": connections[-1].endpoint_form, "repairs": repairs}
    greeted = time.monotonic()
    info = rawjson.members_or_none(greeting.server_info)
    report["revision"] = greeting.revision
    report["server"] = {key: rawjson.text(info.get(key)) for key in ("name", "version")}
    report["capabilities"] = sorted(rawjson.members_or_none(greeting.members.get("capabilities")))
    report["counts"] = {}
    for kind in filter(greeting.declares, revisions.LIST_CHANGES):
        try:
            report["counts"][kind] = len(rawjson.value(await list_all(upstream, request, kind)) or ())
        except Failure as failure:
            if failure.reason != "upstream_refused":
                raise
            report["counts"][kind] = None
    moments = {"connect": (started, connection.opened_at), "handshake": (connection.opened_at, greeted)}
    moments["lists"] = greeted, time.monotonic()
    report["milliseconds"] = {name: round((end - start) * 1000) for name, (start, end) in moments.items()}


async def _diagnose(upstream: Upstream, failure: Failure, *, connected: bool) -> Report:
    found = None
    base = upstream.url.raw_path.rstrip("/").removesuffix("/sse").removesuffix("/mcp")
    if failure.about_credentials:
        cause = "credentials"
    elif connected:
        cause = "wrong_endpoint" if failure.data.get("status") in (404, 405) else "handshake"
    elif failure.reason == "upstream_untrusted":
        cause = "untrusted_certificate"
    elif failure.reason == "upstream_unreachable" or not await discovery.reachable(upstream):
        cause = "unreachable"
    else:
        cause = "buffering_proxy" if failure.status == 504 else "wrong_path"
        candidates = [upstream.url]
        # A server that has moved may have left nothing at /sse.
        if cause == "wrong_path" and upstream.url.raw_path.rstrip("/").endswith("/sse"):
            candidates.append(urls.located(upstream.url, base + "/mcp", upstream.url.raw_query_string))
        for url in candidates:
            if await discovery.speaks_streamable_http(upstream, url):
                cause, found = "streamable_http", url.with_query(None)
                break
    guess = f"{upstream.url.origin()}{base if not upstream.shown.endswith('/sse') else ''}/sse"
    guess = guess if guess != upstream.shown else "printed by the server as it starts"
    said = str(failure).removesuffix(upstream.advice).strip()
    return {"cause": cause, "error": said, "fix": _FIXES[cause].format(found=found, guess=guess)}


def _command(upstream: Upstream) -> str:
    settings, defaults = upstream.settings, Settings()
    words = ["mcp-sse-bridge", upstream.shown + ("?YOUR_QUERY" if upstream.url.query_string else "")]
    for name in upstream.headers:
        words += "--upstream-header", f"{name}: YOUR_VALUE"
    if settings.messages_url:
        words += "--messages-url", str(URL(settings.messages_url).with_user(None).with_query(None))
    for name in _REPEATED:
        if (content := getattr(settings, name)) != getattr(defaults, name):
            words += ["--" + name.replace("_", "-"), *([] if content is True else [str(content)])]
    return shlex.join(words)


def _checklist(report: Report) -> str:
    rows = []
    if endpoint := report.get("endpoint"):
        rows += [("reachable", report["url"]), ("endpoint", "; ".join([endpoint["form"], *endpoint["repairs"]]))]
    if "revision" in report:
        rows += [("revision", report["revision"]), ("server", " ".join(report["server"].values()))]
        rows += [("capabilities", ", ".join(report["capabilities"]) or "none")]
        rows += [
            (kind, "declared, but not listed" if count is None else count) for kind, count in report["counts"].items()
        ]
    if "milliseconds" in report:
        rows += [("timings", ", ".join(f"{name} {taken} ms" for name, taken in report["milliseconds"].items()))]
    lines = [f"ok    {name:<13} {text}" for name, text in rows]
    if report["ok"]:
        lines += ["", "Run:", "    " + report["command"]]
    else:
        lines += [f"FAIL  {report['cause'].replace('_', ' ')}: {report['error']}", "", report["fix"]]
    return "\n".join(map(scrub.printable, lines))
