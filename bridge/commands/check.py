"""Connects as the bridge would, and says what it found or what is wrong."""

import json
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Literal

from yarl import URL

from bridge import logs
from bridge.commands import checklist, guard_checks, second_stream
from bridge.commands.checklist import Report
from bridge.commands.diagnosis import diagnose, streamable_url
from bridge.core.base.caller import NO_CREDENTIALS
from bridge.core.calls.conversation import Conversation
from bridge.core.calls.paging import list_all
from bridge.core.link.setup import Greeting
from bridge.core.status import health
from bridge.errors import Failure
from bridge.runtime.bridge import Bridge, borrowed
from bridge.settings import Settings
from bridge.shell import command_line
from bridge.upstream import discovery
from bridge.upstream.client import UpstreamClient
from bridge.upstream.server import HttpServer, Server
from bridge.upstream.sse.link import SseServer
from bridge.wire import rawjson, revisions

_NEEDS_LOGIN = (
    "The server wants OAuth. If it is someone else's, run `mcp-sse-bridge login` with its URL, "
    "and add --upstream-login. If it is yours, clients can log in through the bridge: "
    "to check the rest, add --upstream-header 'Authorization: Bearer TOKEN', which the bridge itself does not need."
)
_WRONG_ISSUER = "Give --jwt-issuer exactly what its tokens have as `iss`. Its metadata and keys must be within reach."
_REPAIRS = {
    "origin": "used the configured origin in place of the one named",
    "prefix": "added the prefix of the SSE URL's path",
    "query": "carried over the SSE URL's query",
    "redirect": "followed a redirect",
}
# Flags that the printed command repeats. A header's value may be a secret, so it is not among them.
_REPEATED = (
    "upstream_ca",
    "upstream_cert",
    "upstream_key",
    "upstream_insecure",
    "connect_timeout",
    "handshake_timeout",
    *("upstream_login", "upstream_client_id", "upstream_scope"),
    *("jwt_issuer", "jwt_audience", "jwt_scope", "claim_header", "allow_tool", "deny_tool"),
)


async def check(settings: Settings, as_json: bool) -> bool:
    """Of the one upstream at the top level."""
    logs.configure("error", "text")
    report = await _check(settings, quiet=as_json)
    if as_json:
        print(json.dumps(report, indent=2))
    return bool(report["ok"])


async def check_all(settings: Settings, as_json: bool) -> bool:
    """Of each upstream of a file, in turn, since two may be the same server."""
    logs.configure("error", "text")
    reports: dict[str, Report] = {}
    for name, own in settings.by_upstream().items():
        label = settings.label_of(name)
        if not as_json:
            print(f"\n[{label}]" if reports else f"[{label}]", flush=True)
        reports[label] = await _check(own, name, quiet=as_json, with_command=False)
    failed = [label for label, report in reports.items() if not report["ok"]]
    summary = f"\n{len(reports) - len(failed)} of {len(reports)} work."
    if failed:
        summary += f" Failed: {', '.join(failed)}."
    print(json.dumps({"ok": not failed, "upstreams": reports}, indent=2) if as_json else summary)
    return not failed


async def _check(settings: Settings, name: str = "", *, quiet: bool, with_command: bool = True) -> Report:
    # The question is whether the server needs a bridge, so one that has left HTTP+SSE fails unless that is expected.
    transport: Literal["sse", "http"] = "http" if settings.upstream_transport == "http" else "sse"
    own = replace(settings, upstreams={}, store="memory", upstream_transport=transport, allow_anyone=True)
    bridge = Bridge(replace(own, request_timeout=settings.connect_timeout, allow_tool=(), deny_tool=()))
    mount = bridge.mounts[""]
    server = bridge.servers[mount.upstream]
    report: Report = {"url": mount.upstream.address, "ok": False}
    await bridge.start()
    try:
        with borrowed(bridge.driver, mount) as pooled:
            await _examine(bridge, pooled.conversation, server, report)
            await _examine_guard(settings, name, report)
            if not quiet:  # before the second stream, which some servers do not survive
                print(checklist.findings(report), end="", flush=True)
            if report["ok"] and isinstance(server, HttpServer) and transport == "sse":
                report["streams"] = await _examine_streams(bridge, server.sse, pooled.conversation)
                if url := await streamable_url(server.client, beside=True, name=report["server"]["name"]):
                    report["streamableHttp"] = str(url)
            if report["ok"] and with_command and server.client:
                single = "fix" in report.get("streams", ()) or settings.sharing == "single"
                report["command"] = _command(server.client, settings, single=single)
    finally:
        await bridge.close()
    if not quiet:
        print(checklist.conclusion(report), end="")
    return report


async def _examine(bridge: Bridge, conversation: Conversation, server: Server, report: Report) -> None:
    client = server.client
    try:
        try:
            await _greet_and_list(bridge, conversation, report)
        finally:
            if isinstance(server, HttpServer) and server.sse.endpoint_form:
                repairs = [text for name, text in _REPAIRS.items() if name in server.sse.repairs]
                report["endpoint"] = {"form": server.sse.endpoint_form, "repairs": repairs}
        report["ok"] = True
    except Failure as failure:
        cause = health.cause_of(failure, opened="endpoint" in report or "revision" in report)
        known = server.transport != "sse" and server.dialer.status.health.cause
        report.update(await diagnose(server, failure, known or cause, whole=True))
    if client and client.tokens and report["ok"]:
        report["login"] = "as a person" if client.upstream.settings.upstream_login else "as a machine"
    elif client is None or client.tokens or client.upstream.settings.jwt_issuer:
        pass  # it gets no client's token
    elif report.get("cause") == "credentials" or (report["ok"] and "Authorization" in client.operator.names):
        with suppress(Failure):
            await _examine_oauth(client, report)


async def _examine_guard(settings: Settings, name: str, report: Report) -> None:
    tools = report.pop("toolNames", None)
    if tools is not None and (settings.allow_tool or settings.deny_tool):
        report["filter"] = guard_checks.examine_filter(settings, tools)
    if settings.jwt_issuer:
        report["jwt"] = found = await guard_checks.examine_issuer(settings, f"/{name}/mcp" if name else "/mcp")
        if "error" in found and report["ok"]:
            report.update(ok=False, cause="issuer", error=found["error"], fix=_WRONG_ISSUER)


async def _greet_and_list(bridge: Bridge, conversation: Conversation, report: Report) -> None:
    started = time.monotonic()
    greeting: Greeting = await bridge.driver.wait(partial(conversation.greet, NO_CREDENTIALS))
    greeted = time.monotonic()
    opened = (conversation.line.connection and conversation.line.connection.opened_at) or greeted
    _describe(greeting, report)
    for kind in filter(greeting.declares, revisions.LIST_CHANGES):
        try:
            listed: bytes = await bridge.driver.wait(partial(list_all, kind, conversation, NO_CREDENTIALS))
            items = json.loads(listed)
            report["counts"][kind] = len(items)
            if kind == "tools":
                report["toolNames"] = [str(item.get("name")) for item in items if isinstance(item, dict)]
        except Failure as failure:
            if failure.reason != "upstream_refused":
                raise
            report["counts"][kind] = None
    seconds = {"connect": opened - started, "handshake": greeted - opened, "lists": time.monotonic() - greeted}
    report["milliseconds"] = {name: round(taken * 1000) for name, taken in seconds.items()}


async def _examine_oauth(client: UpstreamClient, report: Report) -> None:
    await discovery.learn_challenge(client)
    document = await discovery.protected_resource(client)
    settings = client.upstream.settings
    if not document:
        return
    host = "127.0.0.1" if settings.host in ("0.0.0.0", "::") else settings.host
    own = URL.build(scheme="https" if settings.tls_cert else "http", host=host, port=settings.port)
    audience = f"{settings.public_base or own}/mcp"
    advice = "Clients will ask for it. "
    if document.get("resource") == audience:
        advice += "The server's metadata names it too."
    else:
        advice += "Make the issuer grant it and the server accept it. It follows --public-url."
    report["oauth"] = {"issuers": discovery.issuers(document), "audience": audience, "advice": advice}
    if not report["ok"] and "Authorization" not in client.operator.names:
        report["fix"] = _NEEDS_LOGIN


async def _examine_streams(bridge: Bridge, server: SseServer, conversation: Conversation) -> Report:
    finding, detail = await second_stream.examine(bridge.driver, server, conversation.line.connection)
    needs_flag = finding in (second_stream.BROADCAST, second_stream.SINGLE)
    needs_flag = needs_flag and conversation.upstream.settings.sharing != "single"
    fix = {"fix": "Run the bridge with --sharing single."} if needs_flag else {}
    return {"finding": finding, "detail": detail.rstrip("."), **fix}


def _describe(greeting: Greeting, report: Report) -> None:
    info = rawjson.members_or_none(greeting.server_info)
    report["revision"] = greeting.revision
    report["server"] = {key: rawjson.text(info.get(key)) for key in ("name", "version")}
    report["capabilities"] = sorted(rawjson.members_or_none(greeting.members.get("capabilities")))
    report["counts"] = {}


def _command(client: UpstreamClient, settings: Settings, *, single: bool) -> str:
    upstream = client.upstream
    defaults = Settings()
    words = ["mcp-sse-bridge", upstream.address + ("?YOUR_QUERY" if upstream.url.query_string else "")]
    for name, _ in client.operator.headers:
        words += "--upstream-header", f"{name}: YOUR_VALUE"
    if settings.upstream_token_url:
        token_url = str(URL(settings.upstream_token_url).with_user(None).with_query(None))
        words += "--upstream-token-url", token_url, "--upstream-client-secret", "YOUR_SECRET"
    if settings.upstream_transport == "http":
        words += "--upstream-transport", "http"
    if settings.messages_url:
        words += "--messages-url", str(URL(settings.messages_url).with_user(None).with_query(None))
    if settings.public_base:
        words += "--public-url", settings.public_base
    if settings.public_base and settings.lends and not settings.guarded:
        words += "--token", "YOUR_TOKEN"
    for name in _REPEATED:
        if (content := getattr(settings, name)) != getattr(defaults, name):
            for each in content if isinstance(content, tuple) else [content]:
                words += ["--" + name.replace("_", "-"), *([] if each is True else [str(each)])]
    return command_line(*words, *["--sharing", "single"] * single)
