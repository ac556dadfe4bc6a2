"""Asks servers which transport they speak, by a handshake through the bridge's own code."""

import asyncio
import os
import re
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from yarl import URL

from bridge import logs
from bridge.core.base.caller import AUTH_HEADERS, NO_CREDENTIALS
from bridge.core.link.setup import Greeting
from bridge.core.status import health
from bridge.errors import Failure, UsageError
from bridge.migrate.entries import OAUTH, Target
from bridge.runtime.bridge import Bridge, borrowed
from bridge.settings import Settings
from bridge.upstream import discovery
from bridge.values import NEVER_FORWARDED
from bridge.wire import urls

_AT_ONCE = 16
_STEP_SECONDS = 5.0
_HANDSHAKE_SECONDS = 60.0
_SERVER_SECONDS = 75.0
NOT_SSE = "its server does not speak SSE at that URL"
DOWN = "its server does not answer. Start it, and run this again."
_REASONS = {
    "unreachable": DOWN,
    "credentials": "its server refuses the entry's credentials, or wants some that the entry lacks",
    "untrusted_certificate": "the bridge does not trust its server's certificate",
    "client_certificate": "its server wants a client certificate",
    "wrong_path": NOT_SSE,
    "buffering_proxy": NOT_SSE,
}
_OTHER_REASON = "its server did not finish a handshake. `mcp-sse-bridge check URL` says more."


@dataclass(frozen=True)
class Question:
    """What an entry would send, as far as that is known here. It goes only to the entry's own server."""

    address: str
    query: str = ""
    headers: tuple[str, ...] = ()
    incomplete: bool = False  # a value was held back, since only the client can fill it in
    has_login: bool = False
    says: str = "sse"
    names_sse: bool = True


@dataclass(frozen=True)
class Answer:
    obstacle: str = ""
    remark: str = ""
    offers_oauth: bool = False  # and that is the obstacle
    address: str = ""  # where a handshake has worked
    server_name: str = ""


def question_for(target: Target, *, trusted: bool) -> Question:
    """A project's file may be a stranger's, so only a `trusted` one gets variables from the environment."""

    def value(match: re.Match[str]) -> str:
        found = os.environ.get(match["name"] or "", match.groupdict().get("default")) if trusted else None
        return "\0" if found is None else found

    def known(texts: list[str]) -> list[str]:
        filled = [target.variable.sub(value, text) if target.variable else text for text in texts]
        return [text for text in filled if "\0" not in text and "${" not in text]

    lines = [f"{name}: {content}" for name, content in target.headers.items() if not NEVER_FORWARDED.fullmatch(name)]
    pairs = target.query.split("&")
    headers = known(lines)
    query = known(pairs)
    has_login = any(name.lower() == login.lower() for name in target.headers for login in AUTH_HEADERS)
    incomplete = len(headers) + len(query) < len(lines) + len(pairs)
    return Question(
        target.address, "&".join(query), tuple(headers), incomplete, has_login, target.says, target.names_sse
    )


async def ask_all(
    ask: Callable[[Question], Awaitable[Answer]], questions: Iterable[Question]
) -> dict[Question, Answer]:
    logs.configure("error", "text")
    room = asyncio.Semaphore(_AT_ONCE)
    turns = defaultdict[str, asyncio.Lock](asyncio.Lock)  # some servers take one connection at a time

    async def in_turn(question: Question) -> tuple[Question, Answer]:
        async with turns[question.address], room:
            try:
                async with asyncio.timeout(_SERVER_SECONDS):
                    return question, await ask(question)
            except UsageError as error:
                return question, Answer(f"the bridge could not ask its server: {error}")
            except TimeoutError:
                return question, Answer(_OTHER_REASON)

    return dict(await asyncio.gather(*map(in_turn, set(questions))))


async def needs_bridge(question: Question) -> Answer:
    """There is no obstacle if it does, and can have it. Unless an entry names SSE, clients try Streamable HTTP."""
    if not question.names_sse:
        answer = await _handshake(question, "http")
        if answer.obstacle == DOWN:
            return answer
        if answer.address or (question.says == "http" and answer.obstacle not in (NOT_SSE, _OTHER_REASON)):
            return Answer(answer.obstacle or "its server speaks Streamable HTTP, and needs no bridge")
    return await on_sse(question)


def on_sse(question: Question) -> Awaitable[Answer]:
    return _handshake(question, "sse")


async def on_streamable_http(question: Question) -> Answer:
    """At the question's address, or at the /mcp beside its /sse. A success has an `address`."""
    answer = await _handshake(question, "http")
    beside = urls.mcp_beside(URL(question.address, encoded=True))
    if beside and not answer.address and answer.obstacle != DOWN:
        return await _handshake(replace(question, address=str(beside)), "http")
    return answer


async def _handshake(question: Question, transport: Literal["sse", "http"]) -> Answer:
    bridge = Bridge(
        Settings(
            url=f"{question.address}?{question.query}" if question.query else question.address,
            upstream_header=question.headers,
            connect_timeout=_STEP_SECONDS,
            handshake_timeout=_HANDSHAKE_SECONDS,
            upstream_transport=transport,
            store="memory",
        )
    )
    await bridge.start()
    try:
        return await _examine(bridge, question, transport)
    finally:
        await bridge.close()


async def _examine(bridge: Bridge, question: Question, transport: str) -> Answer:
    mount = bridge.mounts[""]
    client = bridge.client_of(mount)
    assert client is not None
    cause = ""
    try:
        with borrowed(bridge.driver, mount) as pooled:
            greeting: Greeting = await bridge.driver.wait(partial(pooled.conversation.greet, NO_CREDENTIALS))
        remark = "the bridge needs this shell's proxy variables" if client.proxy else ""
        answer = Answer(remark=remark, address=question.address, server_name=greeting.name)
    except Failure as failure:
        cause = mount.status.health.cause or health.cause_of(failure, opened=False)
        cause = "wrong_path" if failure.reason == "upstream_not_sse" else cause
        answer = Answer(_REASONS.get(cause, _OTHER_REASON))
    # Also when it lets a stranger in: the client may have a stored login, and would lose what that gives.
    if (cause == "credentials" or (not cause and transport == "sse")) and not question.has_login:
        with suppress(Failure):
            if await discovery.protected_resource(client):
                offered = "its server offers OAuth, and a stored login is tied to its URL"
                return replace(answer, obstacle=OAUTH if cause else offered, offers_oauth=True)
    if cause == "credentials" and question.incomplete:
        untested = "not tested: its server wants a credential that only the client can fill in"
        return (
            Answer(remark=untested) if question.says == transport == "sse" else Answer(f"{untested}. Move it by hand.")
        )
    return answer
