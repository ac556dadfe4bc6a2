"""Connects as the bridge would, and says what it found or what is wrong."""

import json
import shlex
import time
from dataclasses import replace
from functools import partial
from typing import Any

from yarl import URL

from bridge import logs
from bridge.core.caller import NO_CREDENTIALS, Caller
from bridge.core.connection import Open
from bridge.core.handshake import Greeting
from bridge.core.mount import Mount
from bridge.core.pool import Loan
from bridge.errors import Failure
from bridge.service.bridge import Bridge, borrowed
from bridge.settings import Settings
from bridge.upstream import discovery
from bridge.upstream.client import UpstreamClient
from bridge.upstream.paging import list_all
from bridge.upstream.transport import Transport
from bridge.wire import rawjson, revisions, scrub, urls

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
    bridge = Bridge(replace(settings, upstreams={}, store=None, request_timeout=settings.connect_timeout))
    mount = bridge.mounts[""]
    client = bridge.executor.clients[mount.upstream]
    report: Report = {"url": mount.upstream.shown, "ok": False}
    transports = _watch_transports(bridge)
    await bridge.start()
    try:
        try:
            await _examine(bridge, mount, report)
        finally:
            for last in [each for each in transports if each.endpoint_form][-1:]:
                repairs = [text for name, text in _REPAIRS.items() if name in last.repairs]
                report["endpoint"] = {"form": last.endpoint_form, "repairs": repairs}
        report.update(ok=True, command=_command(client))
    except Failure as failure:
        report.update(await _diagnose(client, failure, connected="endpoint" in report))
    finally:
        await bridge.close()
    print(json.dumps(report, indent=2) if as_json else _checklist(report))
    return bool(report["ok"])


def _watch_transports(bridge: Bridge) -> list[Transport]:
    """The list grows with each connection that the bridge opens, so that a failed one can be described too."""
    transports, open_connection = list[Transport](), bridge.driver.handlers[Open]

    def watched(order: Open) -> None:
        open_connection(order)
        transports.append(bridge.executor.transports[order.connection])

    bridge.driver.handlers[Open] = watched
    return transports


async def _examine(bridge: Bridge, mount: Mount, report: Report) -> None:
    async with borrowed(bridge.driver, mount, Loan(Caller(local=True))) as lane:
        started = time.monotonic()
        greeting: Greeting = await bridge.driver.wait(partial(lane.conversation.greet, NO_CREDENTIALS))
        greeted = time.monotonic()
        opened = lane.conversation.connection.opened_at if lane.conversation.connection else greeted
        _describe(greeting, report)
        for kind in filter(greeting.declares, revisions.LIST_CHANGES):
            try:
                listed = await list_all(bridge.driver, lane.conversation, NO_CREDENTIALS, kind)
                report["counts"][kind] = len(json.loads(bytes(listed)))
            except Failure as failure:
                if failure.reason != "upstream_refused":
                    raise
                report["counts"][kind] = None
    seconds = {"connect": opened - started, "handshake": greeted - opened, "lists": time.monotonic() - greeted}
    report["milliseconds"] = {name: round(taken * 1000) for name, taken in seconds.items()}


def _describe(greeting: Greeting, report: Report) -> None:
    info = rawjson.members_or_none(greeting.server_info)
    report["revision"] = greeting.revision
    report["server"] = {key: rawjson.text(info.get(key)) for key in ("name", "version")}
    report["capabilities"] = sorted(rawjson.members_or_none(greeting.members.get("capabilities")))
    report["counts"] = {}


async def _diagnose(client: UpstreamClient, failure: Failure, *, connected: bool) -> Report:
    upstream, found = client.upstream, None
    base = upstream.url.raw_path.rstrip("/").removesuffix("/sse").removesuffix("/mcp")
    if failure.about_credentials:
        cause = "credentials"
    elif connected:
        cause = "wrong_endpoint" if failure.data.get("status") in (404, 405) else "handshake"
    elif failure.reason == "upstream_untrusted":
        cause = "untrusted_certificate"
    elif failure.reason == "upstream_unreachable" or not await discovery.reachable(client):
        cause = "unreachable"
    else:
        cause = "buffering_proxy" if failure.status == 504 else "wrong_path"
        candidates = [upstream.url]
        # A server that has moved may have left nothing at /sse.
        if cause == "wrong_path" and upstream.url.raw_path.rstrip("/").endswith("/sse"):
            candidates.append(urls.located(upstream.url, base + "/mcp", upstream.url.raw_query_string))
        for url in candidates:
            if await discovery.speaks_streamable_http(client, url):
                cause, found = "streamable_http", url.with_query(None)
                break
    guess = f"{upstream.url.origin()}{base if not upstream.shown.endswith('/sse') else ''}/sse"
    guess = guess if guess != upstream.shown else "printed by the server as it starts"
    said = str(failure).removesuffix(upstream.advice).strip()
    return {"cause": cause, "error": said, "fix": _FIXES[cause].format(found=found, guess=guess)}


def _command(client: UpstreamClient) -> str:
    upstream = client.upstream
    settings, defaults = upstream.settings, Settings()
    words = ["mcp-sse-bridge", upstream.shown + ("?YOUR_QUERY" if upstream.url.query_string else "")]
    for name in client.headers:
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
