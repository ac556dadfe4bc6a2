"""However a connection is lost, no tool call runs on its successor before the client has been told.

Each test puts one bridge before one server, and has a client in each role on every front that can meet that loss.
"""

import asyncio
import json
import signal
import sys

import aiohttp
import psutil
import pytest

from tests.command import projects
from tests.command.front.stdio import modern, stdio
from tests.support.client import (
    Client,
    Modern,
    after_the_refusals,
    hello,
    is_state_lost,
    notification,
    open_old,
    request,
    tool,
    until,
)
from tests.support.redis import store
from tests.support.scripted import Scripted
from tests.support.streamable import Streamable

__all__ = ["stdio", "store"]

# At the loss, a client has selected a project, has a call in flight, or has called no tool.
SELECTED, WAITING, FRESH = ROLES = "selected", "waiting", "fresh"
# What a call may get in place of a response: its session has ended, or its socket was cut without a word.
ENDED, CUT = "ended", "cut"


# The server, on each transport.


class Server:
    def __init__(self, journal):
        self.journal = journal
        journal.touch()

    @property
    def entries(self):
        return [json.loads(line) for line in self.journal.read_text().split("\n")[:-1]]

    def calls_of(self, user):
        own = [each for each in self.entries if each["client"] == user.name]
        return [(each["action"], each["project"]) for each in own if each["action"] != "initialize"]

    def first_connection_of(self, user):
        return next(each["connection"] for each in self.entries if each["client"] == user.name)

    async def has_lost(self, users):
        keys = [self.first_connection_of(user) for user in users]
        await until(lambda: not any(map(self.is_open, keys)))


class OnHttp(Server):
    def __init__(self, journal, listener):
        super().__init__(journal)
        self.listener, self.connections = listener, {}

    def answer(self, key, message):
        return self.connections.setdefault(key, projects.Connection(self.journal, key)).answer(message)

    @property
    def arguments(self):
        return [self.url]

    def setting(self, version):
        return f'url = "{self.url}?version={version}"'


class OnSse(OnHttp):
    def __init__(self, journal):
        super().__init__(journal, Scripted())
        self.url, self.listener.handle = self.listener.url, self.handle

    async def handle(self, peer, message):
        if (result := self.answer(peer.key, message)) is not None:
            await peer.reply(message, result)

    def is_open(self, key):
        return key in [peer.key for peer in self.listener.open_peers]

    async def restart(self):
        await self.listener.stop()
        await self.listener.start()


class OnStreamableHttp(OnHttp):
    def __init__(self, journal):
        super().__init__(journal, Streamable())
        self.url, self.listener.on_request = self.listener.base + "/mcp", self.on_request

    async def on_request(self, request, message):
        listener, key = self.listener, request.headers.get("Mcp-Session-Id")
        if message.get("method") == "initialize":
            listener.sessions[key := f"session-{next(listener.numbers)}"] = 0
        if key in listener.sessions and (result := self.answer(key, message)) is not None:
            return listener.result(message, result, {"Mcp-Session-Id": key})
        return None

    def is_open(self, key):
        return key in self.listener.sessions

    async def restart(self):
        await self.listener.stop()
        self.listener.sessions.clear()
        await self.listener.start()


class AsCommand(Server):
    listener = None

    @property
    def arguments(self):
        return ["--", sys.executable, "-IS", projects.__file__, str(self.journal)]

    def setting(self, version):
        return f"command = {json.dumps([*self.arguments[1:], str(version)])}"

    def is_open(self, pid):
        return psutil.pid_exists(pid)

    async def restart(self):
        """The bridge starts it again."""
        for pid in {each["connection"] for each in self.entries}:
            psutil.Process(pid).kill()


@pytest.fixture(params=[OnSse, OnStreamableHttp, AsCommand], ids=["sse", "streamable-http", "command"])
async def server(request, tmp_path):
    server = request.param(tmp_path / "journal")
    if server.listener:
        await server.listener.start()
    yield server
    if server.listener:
        await server.listener.stop()


# A client, on each front. `send` takes requests that go out together, and gives what each got.


class User:
    def __init__(self, role, number=""):
        self.role, self.name = role, f"{type(self).__name__}-{role}{number}"

    async def call(self, name, times=1, **arguments):
        return await self.send([tool(name, arguments, id) for id in range(times)])

    async def select(self):
        (response,) = await self.call("select", project=self.name)
        assert text_of(response) == self.name


class OverHttp(User):
    def go_to(self, process):
        self.client.url = process.base + "/" + self.client.url.split("/", 3)[3]

    async def send(self, messages):
        return await asyncio.gather(*map(self.ask, messages))

    async def ask(self, message):
        try:
            reply = await self.client.post(message)
            *_, response = await reply.all()
        except aiohttp.ClientError:
            return CUT
        return ENDED if reply.status == 404 else response


class InSession(OverHttp):
    async def open(self, http, process):
        self.client = await Client(http, process.url).initialize(name=self.name)


class AtOwnUrl(OverHttp):
    async def open(self, http, process):
        self.client = Modern(http, process.url, name=self.name)
        assert "result" in await self.client.ask(request("prompts/list"))


class AtSse(OverHttp):
    async def open(self, http, process):
        self.stream, self.client = await open_old(http, process.base)
        assert "result" in (await self.send([hello(name=self.name)]))[0]
        await self.client.post(notification("notifications/initialized"))

    async def send(self, messages):
        replies = await asyncio.gather(*map(self.client.post, messages))
        await asyncio.gather(*(reply.all() for reply in replies if reply.status != 202))
        if {reply.status for reply in replies} == {404}:
            assert await self.next() in (ENDED, CUT)
            return [ENDED] * len(messages)
        return [await self.next() for _ in messages]

    async def next(self):
        try:
            while (message := await self.stream.next()) and "id" not in message:
                pass
        except aiohttp.ClientError:
            return CUT
        return message or ENDED


class OnStdio(User):
    async def open(self, stdio, arguments):
        self.client = await stdio(*arguments)
        assert "result" in (await self.send([self.first_request()]))[0]

    def first_request(self):
        return hello(name=self.name)

    async def send(self, messages):
        self.client.send(*messages)
        return [await self.client.response() for _ in messages]


class OnStdio2026(OnStdio):
    def first_request(self):
        return request("prompts/list")

    async def send(self, messages):
        return await super().send([modern(message, name=self.name) for message in messages])


HTTP_FRONTS = InSession, AtOwnUrl, AtSse


def text_of(response):
    assert isinstance(response, dict) and "result" in response, response
    return response["result"]["content"][0]["text"]


async def opened(fronts, roles, *where):
    users = [front(role) for front in fronts for role in roles]
    await asyncio.gather(*(user.open(*where) for user in users))
    return users


async def take_roles(server, users):
    """It returns as soon as the last `select` has its reply."""
    waiting = [user for user in users if user.role == WAITING]
    for user in waiting:
        user.in_flight = asyncio.create_task(user.call("hang"))
    await until(lambda: all(map(server.calls_of, waiting)))
    await asyncio.gather(*(user.select() for user in users if user.role == SELECTED))


async def assert_outcomes_are_unknown(users, *, cut=()):
    """On the fronts in `cut`, no process is left that could say anything."""
    for user in users:
        if user.role == WAITING:
            (response,) = await user.in_flight
            if isinstance(user, cut):
                assert response == CUT, user.name
                continue
            words = response["error"]["message"].lower()
            assert "may or may not have run" in words, (user.name, words)
            assert "what earlier calls set up at the server is gone" in words, (user.name, words)
            assert "not run" not in words and "repeat" not in words, (user.name, words)


async def assert_nothing_runs_untold(server, users, *, ended=(), reopen_at=()):
    """On the fronts in `ended` the session itself is over, so its client opens another."""

    async def go_on(user):
        before = server.calls_of(user)
        assert before == {SELECTED: [("select", user.name)], WAITING: [("hang", "default")], FRESH: []}[user.role]
        if isinstance(user, ended):
            assert await user.call("delete_all", 5) == [ENDED] * 5, user.name
            await user.open(*reopen_at)
        elif user.role != FRESH:
            for response in await user.call("delete_all", 5):
                assert text_of(response).startswith("Not run: "), (user.name, response)
                assert is_state_lost(response) and response["result"]["isError"]
            await after_the_refusals()
        await user.select()
        assert [text_of(response) for response in await user.call("delete_all", 5)] == [user.name] * 5
        assert server.calls_of(user) == [*before, ("select", user.name), *[("delete_all", user.name)] * 5]

    async with asyncio.TaskGroup() as group:
        for user in users:
            group.create_task(go_on(user))


async def test_the_server_restarts(server, bridge, stdio, http):
    users = await opened(HTTP_FRONTS, ROLES, http, bridge(*server.arguments))
    users += await opened([OnStdio, OnStdio2026], ROLES, stdio, server.arguments)
    await take_roles(server, users)
    await server.restart()
    await server.has_lost(users)
    await assert_outcomes_are_unknown(users)
    await assert_nothing_runs_untold(server, users)


async def test_the_bridge_is_stopped_and_started(server, bridge, http):
    process = bridge("--drain-timeout", 0.1, *server.arguments)
    users = await opened(HTTP_FRONTS, ROLES, http, process)
    await take_roles(server, users)
    assert await asyncio.to_thread(process.stop) == 0
    await assert_outcomes_are_unknown(users)
    await asyncio.to_thread(process.start)
    await assert_nothing_runs_untold(server, users, ended=AtSse, reopen_at=(http, process))


async def test_the_bridge_is_killed_right_after_a_first_reply(server, bridge, http):
    process = bridge(*server.arguments)
    users = await opened(HTTP_FRONTS, ROLES, http, process)
    await take_roles(server, users)
    process.kill()
    await assert_outcomes_are_unknown(users, cut=HTTP_FRONTS)
    await asyncio.to_thread(process.start)
    await assert_nothing_runs_untold(server, users, ended=AtSse, reopen_at=(http, process))


async def test_a_reload_replaces_the_upstream(server, bridge, http, tmp_path):
    file = tmp_path / "bridge.toml"
    file.write_text(f"drain_timeout = 0.1\n{server.setting(1)}")
    process = bridge("--config", file)
    users = await opened(HTTP_FRONTS, ROLES, http, process)
    await take_roles(server, users)
    file.write_text(f"drain_timeout = 0.1\n{server.setting(2)}")
    process.signal(signal.SIGHUP)
    await until(lambda: "upstream drained" in process.output)
    await assert_outcomes_are_unknown(users)
    await assert_nothing_runs_untold(server, users, ended=AtSse, reopen_at=(http, process))


async def test_a_replica_dies(server, bridge, store, http):
    owner, other = (bridge("--store", store.url, *server.arguments) for _ in range(2))
    users = await opened(HTTP_FRONTS, ROLES, http, owner)
    for user in users:
        user.go_to(other)
    await take_roles(server, users)
    owner.kill()
    await assert_outcomes_are_unknown(users, cut=AtSse)
    await assert_nothing_runs_untold(server, users, ended=AtSse, reopen_at=(http, other))


async def test_the_idle_timeout_passes(server, bridge, http):
    """A client that waits for a call is not idle, nor is one that listens, as on /sse. stdio lacks the flag."""
    process = bridge("--idle-timeout", 3, *server.arguments)
    users = await opened([InSession, AtOwnUrl], [SELECTED, FRESH], http, process)
    await take_roles(server, users)
    await server.has_lost(users)
    await assert_nothing_runs_untold(server, users)


async def test_others_take_every_place(server, bridge, http):
    """A connection with a call in flight never gives way, and on stdio there are no others."""
    process = bridge("--max-processes" if isinstance(server, AsCommand) else "--max-connections", 6, *server.arguments)
    users = await opened(HTTP_FRONTS, [SELECTED, FRESH], http, process)
    await take_roles(server, users)
    others = [InSession(WAITING, number) for number in range(6)]
    for other in others:
        await other.open(http, process)
        await take_roles(server, [other])
    await server.has_lost(users)
    for other in others:
        await other.client.send("DELETE")
        await other.in_flight
    await assert_nothing_runs_untold(server, users)
