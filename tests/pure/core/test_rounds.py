"""Questions in the conversation of a client with an ID, where any of its calls may carry them."""

from bridge.core.delivery.outbox import UNDELIVERED_SECONDS
from tests.pure.core.world import Response, World, decode
from tests.support.client import reason, request, retry, tool


def start(world, client):
    return client.post(tool("work")), world.next()[1]


def ask(world, key):
    world.peer.send(id=key, method="roots/list")
    world.advance(0.1)


def test_a_question_rides_on_the_call_with_the_fewest_rounds():
    world = World()
    client = world.modern(client_id="own")
    responses, carried = [start(world, client)[0] for _ in range(3)], [0, 0, 0]
    for number in range(27):
        ask(world, f"q{number}")
        (index,) = [index for index, response in enumerate(responses) if not response.open]
        carried[index] += 1
        responses[index] = client.post(retry(tool("work"), responses[index].last, {f"q{number}": {}}))
    assert carried == [9, 9, 9]


def test_a_question_moves_on_if_its_call_ends_first():
    world = World()
    client = world.modern(client_id="own")
    (staying, _), (leaving, call) = start(world, client), start(world, client)
    world.peer.send(id="q", method="roots/list")
    world.peer.reply(call)
    world.advance(0.1)
    assert (leaving.last["result"]["resultType"], list(staying.last["result"]["inputRequests"])) == ("complete", ["q"])


def test_a_result_waits_for_the_retry_whose_answer_another_call_needs():
    world = World()
    client = world.modern(client_id="own")
    (asker, asking_call), (carrier, call) = start(world, client), start(world, client)
    ask(world, "q")
    world.peer.reply(call, {"mine": True})
    assert not world.inbox
    assert client.post(retry(tool("work"), carrier.last, {"q": {"roots": []}})).last["result"]["mine"]
    assert world.next()[1]["result"] == {"roots": []}
    world.peer.reply(asking_call)
    assert asker.last["result"]["resultType"] == "complete"


def test_a_question_between_calls_waits_a_moment_for_one():
    world = World()
    client = world.modern(client_id="own")
    client.count()
    ask(world, "late")
    world.advance(UNDELIVERED_SECONDS)
    assert reason(world.next()[1]) == "client_unavailable"
    ask(world, "early")
    response, _ = start(world, client)
    world.advance(0.1)
    assert list(response.last["result"]["inputRequests"]) == ["early"]


def test_a_question_that_a_list_waits_for_is_refused_at_once():
    world = World()
    world.modern(client_id="own").post(request("tools/list"))
    world.next()
    world.peer.send(id="q", method="roots/list")
    assert reason(world.next()[1]) == "client_unavailable"


def test_a_timeout_keeps_the_connection():
    world = World(request_timeout=10)
    client = world.modern(client_id="own")
    client.count()
    response, _ = start(world, client)
    world.advance(15)
    assert (reason(response.last), client.count()) == ("upstream_timeout", 2)


def test_a_result_that_waits_for_its_client_outlives_the_clients_release():
    world = World()
    client = world.modern(client_id="own")
    response, call = start(world, client)
    ask(world, "q")
    world.peer.send(method="notifications/cancelled", params={"requestId": "q"})
    world.peer.reply(call, {"content": []})
    world.mount.clients.release_idle()
    assert client.session.closed
    again = Response(world)
    message = decode(retry(tool("work"), response.last, {}))
    again.read(world.mount.resume(message, client.caller, client.session.id, "auto", again))
    assert again.last["result"]["content"] == []
