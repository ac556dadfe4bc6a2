"""Messages that do not say whose they are: answers without an id, and everything at a server that broadcasts."""

import pytest

from bridge.wire.message import Message
from tests.pure.core.world import World, decode
from tests.support.client import notification, reason, request, tool

FULL = {"code": -32603, "message": "disk is full"}


def start(world, client, count):
    responses = [client.post(tool("slow")) for _ in range(count)]
    return responses, [world.next()[1] for _ in responses]


@pytest.mark.parametrize("strays", [1, 2])
def test_an_error_without_an_id_ends_the_last_call_to_be_left_unanswered(strays):
    world = World()
    client = world.session()
    responses, calls = start(world, client, 3)
    for _ in range(strays):
        world.peer.send(id=None, error=FULL)
    (later,), _ = start(world, client, 1)
    world.advance(5)
    assert all(response.open for response in responses)
    for call in calls[strays:]:
        world.peer.reply(call)
    world.advance(0.2)
    assert [response.last.get("error") for response in responses] == [FULL] * strays + [None] * (3 - strays)
    assert later.open


def test_it_may_have_been_the_answer_to_a_call_that_was_then_cancelled():
    world = World()
    client = world.session()
    (_, other), _ = start(world, client, 2)
    world.peer.send(id=None, error=FULL)
    client.tell(notification("notifications/cancelled", requestId=1))
    world.advance(60)
    assert other.open


@pytest.mark.parametrize("reply", [{"result": {}}, {"error": {"code": -32600}}, {"error": {"code": -32601}}])
def test_a_notification_excuses_one_reply_without_an_id(reply):
    world = World()
    client = world.session()
    world.advance(60)
    (response,), _ = start(world, client, 1)
    client.tell(notification("x/note"))
    for still_open in (True, False):
        world.peer.send(id=None, **reply)
        world.advance(1)
        assert response.open == still_open


class Broadcaster(World):
    def _carry_out(self, order):
        super()._carry_out(order)
        for peer in self.peers:
            peer.emit = lambda **message: [type(each).emit(each, **message) for each in self.open_peers]


@pytest.mark.parametrize("asker", [0, 1])
def test_at_a_server_that_broadcasts_only_the_lone_caller_is_asked(asker):
    world = Broadcaster()
    clients = [world.session(who) for who in "ab"]
    listeners = [client.listen() for client in clients]
    (response,), _ = start(world, clients[asker], 1)
    for _ in range(2):
        world.peer.log("private")
    world.peer.send(id=0, method="sampling/createMessage", params={"messages": [], "maxTokens": 1})
    methods = ["notifications/message"] * 2 + ["sampling/createMessage"]
    assert [message["method"] for message in response.messages] == methods
    assert ([listener.messages for listener in listeners], world.inbox) == ([[], []], [])


@pytest.mark.parametrize("calling", [0, 2])
def test_a_question_that_cannot_be_attributed_is_refused_once(calling):
    world = Broadcaster()
    clients = [world.session(who) for who in "abc"]
    readers = [client.listen() for client in clients] + [start(world, client, 1)[0][0] for client in clients[:calling]]
    world.peer.send(id=0, method="roots/list")
    world.peer.log("whose?")
    assert [reason(message) for _, message in world.inbox] == ["client_unavailable"]
    assert not any(reader.messages for reader in readers)


def test_a_late_or_repeated_reply_on_its_own_stream_proves_nothing():
    world = World()
    world.session()
    _, (call,) = start(world, world.session(), 1)
    for _ in range(2):
        world.peer.reply(call)
    assert not world.broadcasts.proven


def test_max_parallel_keeps_calls_in_order_and_lets_pings_answers_and_cancels_by():
    world = World(max_parallel=1)
    client = world.session()
    responses = [client.post(tool("slow", {"n": number}, id=number)) for number in range(4)]
    peer, first = world.next()
    assert (client.post(request("ping", id=9)).last["result"], world.inbox) == ({}, [])
    listener = client.listen()
    peer.send(id="q", method="roots/list")
    client.answer(listener.last, {"roots": []})
    assert world.next()[1]["id"] == "q"
    client.tell(notification("notifications/cancelled", requestId=1))
    peer.reply(first)
    assert [message["params"]["arguments"] for _, message in world.inbox] == [{"n": 2}]
    client.tell(notification("notifications/cancelled", requestId=2))
    world.advance(9)
    assert [message["method"] for _, message in world.inbox[1:]] == ["notifications/cancelled"]
    world.advance(1)  # by now a server that has not replied is taken to have stopped the tool
    assert [message["method"] for _, message in world.inbox[1:]] == ["notifications/cancelled", "tools/call"]
    assert [response.open for response in responses] == [False, False, False, True]


def test_at_a_server_that_broadcasts_one_callers_notification_and_task_concern_no_other():
    world = Broadcaster()
    caller, other = world.session("a"), world.session("b")
    world.advance(60)
    listener, ((response,), _) = other.listen(), start(world, caller, 1)
    other.tell(notification("x/note"))
    world.peer.send(id=None, error={"code": -32601, "message": "Method not found"})
    world.peer.send(method="notifications/tasks/status", params={"taskId": "t", "status": "working"})
    world.advance(1)
    assert (response.open, listener.messages) == (True, [])


def test_at_a_server_that_broadcasts_an_update_reaches_only_its_subscriber():
    world = Broadcaster()
    subscriber, other = world.session("a"), world.session("b")
    listeners = [subscriber.listen(), other.listen()]
    subscriber.post(request("resources/subscribe", {"uri": "file:///a"}))
    other.post(request("resources/subscribe", {"uri": "file:///ab"}))
    world.peer.send(method="notifications/resources/updated", params={"uri": "file:///a/secret"})
    assert [len(listener.messages) for listener in listeners] == [1, 0]


def test_an_error_without_an_id_does_not_follow_a_read_to_its_next_connection():
    world = World()
    response = world.session().post(request("resources/read", {"uri": "a:b"}))
    world.peer.send(id=None, error=FULL)
    world.peer.cut()
    world.advance(1)
    world.peer.reply(world.inbox[-1][1], {"contents": []})
    assert response.last["result"] == {"contents": []}


@pytest.mark.parametrize("kind", ["session", "ID"])
def test_a_message_whose_call_the_link_knows_goes_to_that_call(kind):
    world = World()
    client = world.session() if kind == "session" else world.modern(client_id="own")
    if kind == "session":
        client.listen()
    (own, other), (call, _) = start(world, client, 2)
    world.peer.connection.received(Message.of("x/note"), about=call["id"])
    world.peer.connection.received(decode(request("roots/list", id="q")), about=call["id"])
    world.advance(0.1)
    note, question = own.messages
    assert (note["method"], "roots/list" in str(question), other.messages) == ("x/note", True, [])
