"""No tool call meets a blank connection before its client has been told."""

import pytest

from bridge.core.calls.server_state import LONGEST_REFUSAL_SECONDS, PAUSE_SECONDS
from tests.pure.core.world import Session, World, refusal, unreachable
from tests.support.client import META, is_state_lost, reason, request, tool

KINDS = {
    "session": lambda world: world.session(),
    "ID": lambda world: world.modern(client_id="own"),
    "pool": lambda world: world.modern(),
}
each_kind = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)


def tool_calls(peer):
    return peer.methods.count("tools/call")


def refused(client):
    return is_state_lost(client.post(tool("count")).last)


@each_kind
@pytest.mark.parametrize("cause", ["cut", "idle", "evicted"])
def test_calls_are_refused_until_the_client_pauses(make, cause):
    world = World(max_connections=1, idle_timeout=100)
    client = make(world)
    client.count()
    {"cut": world.peer.cut, "idle": lambda: world.advance(200), "evicted": lambda: world.session("other")}[cause]()
    world.advance(600)
    for _ in range(5):
        assert refused(client)
        world.advance(PAUSE_SECONDS - 0.1)
    assert sum(map(tool_calls, world.peers)) == 1
    world.advance(0.2)
    assert (client.count(), client.count()) == (1, 2)
    assert world.status.tally.outcomes["state_lost"] == 5


def test_a_client_that_never_pauses_gets_through_in_the_end():
    world = World()
    client = world.session()
    client.count()
    world.peer.cut()
    while refused(client):
        world.advance(0.5)
    assert world.clock.now == LONGEST_REFUSAL_SECONDS


def test_the_refusal_is_a_result_that_a_model_reads_and_needs_no_server():
    world = World()
    client = world.session()
    client.count()
    world.on_get = lambda peer: unreachable()
    world.peer.cut()
    result = client.post(tool("count")).last["result"]
    assert (result["isError"], result["content"][0]["text"][:9]) == (True, "Not run: ")
    assert reason(client.post(request("tools/call", {"name": "count", "task": {}})).last) == "state_lost"


@each_kind
def test_a_client_that_has_called_no_tool_notices_nothing(make):
    world = World()
    client = make(world)
    client.post(request("tools/list"))
    world.peer.reply(world.next()[1], {"tools": []})
    world.peer.cut()
    assert [message["result"]["count"] for message in client.post(tool("count")).messages] == [1]


def test_other_requests_do_not_use_up_the_refusal():
    world = World()
    client = world.session()
    client.count()
    world.peer.cut()
    warning, pong = client.post(request("ping")).messages
    world.advance(60)
    assert ("state" in warning["params"]["data"], pong["result"], refused(client)) == (True, {}, True)


@pytest.mark.parametrize("settings", [{"stateless_upstream": True}, {"sharing": "all"}])
def test_the_operator_can_say_that_there_is_nothing_to_lose(settings):
    world = World(**settings)
    client = world.session()
    client.count()
    world.peer.cut()
    assert (client.count(), client.session.record().called) == (1, 0)


@pytest.mark.parametrize(
    ("before", "after", "told"), [(False, False, False), (True, False, True), (False, True, False)]
)
def test_a_server_that_gives_no_session_id_has_nothing_to_lose(before, after, told):
    world = World()
    world.link = Session
    world.on_get = lambda peer: None if (before, after)[len(world.peers) - 1] else peer.connection.got_no_session()
    client = world.session()
    client.count()
    world.peer.cut()
    assert refused(client) is told


def test_a_call_in_flight_may_have_run_and_the_next_is_still_refused():
    world = World()
    client = world.session()
    response = client.post(tool("slow"))
    world.peer.cut()
    words = response.last["error"]["message"]
    assert "may or may not have run" in words
    assert "is gone" in words
    assert not any(word in words.lower() for word in ("not run", "repeat", "connection closed"))
    assert refused(client)


def test_calls_that_were_waiting_are_refused_however_late_their_turn_comes():
    world = World(max_parallel=1)
    client = world.session()
    responses = [client.post(tool("slow", id=number)) for number in range(3)]
    world.on_get = lambda peer: unreachable()
    world.peer.cut()
    assert refused(client)
    world.advance(5)
    del world.on_get
    world.advance(1)
    assert [is_state_lost(response.last) for response in responses] == [False, True, True]
    assert tool_calls(world.peer) == 0


def test_a_call_that_waits_for_its_log_level_is_refused_too():
    world = World()
    client = world.modern(client_id="own")
    client.count()
    world.peer.cut()
    world.on_get = lambda peer: world.HOLD
    slow = client.post(request("tools/call", {"name": "count", "_meta": {META + "logLevel": "info"}}))
    assert refused(client)
    world.advance(5)
    world.peer.accept()
    world.settle()
    assert is_state_lost(slow.last)


def test_under_single_sharing_each_client_is_told_for_itself():
    world = World(sharing="single")
    clients = [world.session("a"), world.session("b"), world.modern("c", client_id="own")]
    newcomer = world.session("d")
    assert [client.count() for client in clients] == [1, 2, 3]
    world.peer.cut()
    assert newcomer.count() == 1
    for client in clients:
        assert refused(client)
        world.advance(5)


@pytest.mark.parametrize("status", [400, 404, 410])
@pytest.mark.parametrize("has_called", [False, True])
def test_calls_follow_to_a_new_connection_if_a_ping_gets_the_same_refusal(status, has_called):
    world = World()
    client, forgotten = world.session(), world.peer
    assert not has_called or client.count() == 1
    world.on_post = lambda peer, _: world.HOLD if peer is forgotten else None
    responses = [client.post(tool("count", id=number)) for number in range(5)]
    while world.held:
        post = next(iter(world.held))
        del world.held[post]
        world.finish(post, refusal(status))
    assert [is_state_lost(response.last) for response in responses] == [has_called] * 5
    assert tool_calls(world.peer) == (0 if has_called else 5)


@pytest.mark.parametrize("ping", [None, 400, 500, 0])
def test_a_404_alone_proves_nothing(ping):
    world, posts = World(), []
    client = world.session()

    def on_post(peer, message):
        posts.append(message["method"])
        return refusal(404) if message["method"] == "tools/call" else (ping is not None and refusal(ping)) or None

    world.on_post = on_post
    response = client.post(tool("find_customer"))
    world.advance(30)
    assert (reason(response.last), posts.count("tools/call")) == ("upstream_refused", 1)


def test_the_record_says_that_a_tool_was_called_before_the_server_has_the_call():
    world = World()
    world.store_seconds = 0.5
    client = world.session()
    world.advance(1)
    responses = [client.post(tool("count", id=number)) for number in range(2)]
    assert (tool_calls(world.peer), world.records[client.session.key].called) == (0, 0)
    world.advance(0.5)
    assert ([each.last["result"]["count"] for each in responses], world.records[client.session.key].called) == (
        [1, 2],
        1,
    )
    assert client.count() == 3  # at once


@pytest.mark.parametrize("discovers", [False, True])
def test_discovery_clears_only_the_doubt_about_a_new_id(discovers):
    world = World()
    client = world.modern(client_id="own")
    client.count()
    client.session.evict()
    if discovers:
        client.discover()
    assert refused(client) is not discovers
    world.advance(5)
    client.count()
    world.peer.cut()
    client.discover()
    assert refused(client)


def test_a_call_that_comes_back_is_refused_without_waiting_for_the_server():
    """Its client might give up first, and would then never have been told."""
    world = World()
    client = world.session()
    client.count()
    world.on_post = lambda *_: refusal(404)
    world.on_get = lambda _: world.HOLD
    response = client.post(tool("count"))
    world.advance(3)
    assert is_state_lost(response.last)
