"""Who gives way when something runs short."""

import pytest

from bridge.core.delivery.buffer import MAX_REPLAY
from bridge.core.delivery.stream import MAX_QUEUED
from bridge.core.limits.intake import PAUSE_SECONDS, Verdict
from bridge.core.limits.roster import Roster
from bridge.core.limits.upload import UPLOAD_STALL_SECONDS, Upload
from bridge.core.link.connection import MAX_OWN_REPLIES
from bridge.errors import Failure
from tests.pure.core.world import World, refusal
from tests.support.client import reason, tool

MIB = 1 << 20


def test_an_evicted_connection_stays_closed_until_its_next_request():
    world = World(max_connections=2)
    used, unused = world.session(), world.session()
    used.count()
    unused.listen()
    world.session().count()
    world.advance(600)
    assert [peer.closed for peer in world.peers] == [False, True, False]
    assert (used.count(), unused.count()) == (2, 1)


def test_one_connection_gives_way_for_one():
    world = World(max_connections=100)
    for who in ["heavy"] * 90 + [f"light {number}" for number in range(5)] + ["heavy"]:
        world.session(who).count()
    assert len(world.open_peers) == 95


def test_whoever_holds_most_gives_way_least_recently_used_first():
    class Member:
        busy = precious = False

        def __init__(self, name):
            self.name, self.share = name, name[0]
            assert roster.admit(self)
            roster.touch(self)

        def evict(self):
            evicted.append(self.name)
            roster.remove(self)

    roster, evicted = Roster(5), []
    _, b1, b2, _, _ = map(Member, ["a1", "b1", "b2", "b3", "b4"])
    roster.touch(b1)
    b2.busy = True
    Member("c1")
    Member("d1")
    assert evicted == ["b3", "b4"]


@pytest.mark.parametrize("limit", ["max_sessions", "max_connections"])
@pytest.mark.long
def test_a_hoard_of_idle_sessions_costs_newcomers_nothing(limit):
    world = World(**{limit: 200})
    for _ in range(200):
        world.session("hoarder").count()
    assert len(world.open_peers) >= 180
    newcomers = [world.session(f"new {number}") for number in range(100)]
    assert [client.count() for client in newcomers] == [1] * 100
    assert (all(client.alive for client in newcomers), len(world.peers)) == (True, 300)


def test_a_flood_of_newcomers_displaces_only_itself():
    world = World(max_sessions=20)
    settled = [world.session(f"settled {number}") for number in range(10)]
    assert [client.count() for client in settled] == [1] * 10
    for number in range(100):
        world.session(f"new {number}")
    assert all(client.alive for client in settled)


def test_one_callers_slow_calls_cannot_take_the_last_connections():
    world = World(max_connections=100, max_channels_per_caller=100)
    quiet = world.session("quiet")
    responses = [world.modern("greedy").post(tool("slow")) for _ in range(100)]
    assert (all(response.open for response in responses), len(world.inbox)) == (True, 89)
    assert [quiet.count(), world.session("other").count(), world.modern("third").count()] == [1, 1, 1]
    assert not any(peer.closed for peer in world.peers)


@pytest.mark.parametrize("limit", ["max_sessions", "max_connections"])
def test_a_listening_client_that_has_called_a_tool_is_the_last_to_give_way(limit):
    world = World(**{limit: 3})
    listening = world.session()
    listening.count()
    listening.listen()
    for _ in range(30):
        world.session().count()
    assert listening.count() == 2
    others = [world.session() for _ in range(2)]
    for other in others:
        other.count()
        other.listen()
    assert world.session().count() == 1  # but a newcomer does get in


def test_requests_without_a_session_queue_and_cost_no_listening_client_its_connection():
    world = World(url=None, command=("server",), max_processes=8)
    listening = [world.session() for _ in range(3)]
    for client in listening:
        client.count()
        client.listen()
    responses = [world.modern("another").post(tool("slow")) for _ in range(40)]
    for _ in responses:
        assert len(world.open_peers) <= 8
        peer, call = world.next()
        peer.reply(call)
    assert [response.last["result"]["resultType"] for response in responses] == ["complete"] * 40
    assert [client.count() for client in listening] == [2] * 3


def test_a_request_without_a_session_is_refused_where_only_such_clients_could_give_way():
    world = World(max_connections=1)
    listening = world.session()
    listening.count()
    listening.listen()
    assert (reason(world.modern().post(tool("count")).last), listening.count()) == ("at_capacity", 2)


def upload(world, share, size):
    """The list gets the failure that ends it."""
    ended = []
    body = Upload(world.limits.budget, world.clock, share, world.settings.request_timeout, ended.append)
    try:
        body.grew(size)
    except Failure as failure:
        body.release()
        ended.append(failure)
    return body, ended


def test_stalled_uploads_leave_room_for_others_and_end():
    world = World(max_buffered=128 * MIB)
    stalled = [upload(world, 1, 42 * MIB)[1] for _ in range(3)]
    assert [[failure.reason for failure in ended] for ended in stalled] == [[], [], ["buffer_full"]]
    other, ended = upload(world, 2, 50 * MIB)
    assert (ended, [len(ended) for ended in stalled]) == ([], [1, 0, 1])
    other.release()
    world.advance(UPLOAD_STALL_SECONDS)
    assert (stalled[1][0].status, world.limits.budget.used) == (408, 0)


def test_an_upload_that_trickles_ends_too():
    world = World(request_timeout=100)
    body, ended = upload(world, 1, 1)
    while not ended:
        body.grew(1)
        world.advance(10)
    assert world.clock.now == 100


def test_large_handshakes_are_counted_and_their_caller_gives_way():
    world = World(max_buffered=4 * MIB)
    large = {"experimental": {"x": "y" * 250_000}}
    modest = world.session("modest", capabilities=large)
    for _ in range(100):
        body, ended = upload(world, world.session("greedy", capabilities=large).caller.share, 250_000)
        body.release()
        assert (ended, world.limits.budget.used <= 4 * MIB) == ([], True)
    assert (modest.alive, 10 < len(world.mount.clients.by_id) < 17) == (True, True)


class Arriving:
    """A result that its server sends in pieces, as fast as the bridge reads them."""

    def __init__(self, world, share, size):
        self.share, self.size, self.verdict = share, size, Verdict.READ_ON
        self.download = world.limits.download(share, self.wake)

    def wake(self):
        self.verdict = None

    def step(self):
        """True once it has come whole."""
        if self.verdict is None:
            self.verdict = self.download.holds(self.download.size)
        elif self.verdict is Verdict.READ_ON:
            self.verdict = self.download.holds(self.download.size + MIB // 4)
        assert self.verdict is not Verdict.DROP
        return self.download.size >= self.size


def test_large_results_wait_for_room_and_another_callers_comes_early():
    world = World()
    budget, arriving, writing, order = world.limits.budget, [Arriving(world, 1, 50 * MIB) for _ in range(40)], [], []
    for tick in range(20_000):
        if tick == 120:
            arriving.append(Arriving(world, 2, 50 * MIB))
        for result in [result for result in arriving if result.step()]:
            arriving.remove(result)
            result.download.holds(0)
            budget.charge(result.share, result.size)
            writing.append((tick + 300, result))
            order.append(result.share)
        while writing and writing[0][0] <= tick:
            budget.release(writing[0][1].share, writing.pop(0)[1].size)
        assert budget.used <= budget.limit
    assert (len(order), order.index(2) < 3, budget.used) == (41, True, 0)


def test_the_wait_for_room_has_an_end():
    world = World(max_buffered=16 * MIB)
    world.limits.budget.charge(1, 12 * MIB)  # for a client that never finishes reading
    result = Arriving(world, 1, 10 * MIB)
    while result.verdict is Verdict.READ_ON:
        result.step()
    world.advance(PAUSE_SECONDS - 1)
    result.step()
    assert result.verdict is Verdict.WAIT
    world.advance(1)
    with pytest.raises(AssertionError, match="DROP"):
        while not result.step():
            pass


def test_a_flood_of_pings_takes_a_few_sockets_and_a_bounded_queue():
    world = World()
    client = world.session()
    world.on_post = lambda _, message: None if "method" in message else world.HOLD
    for number in range(5000):
        world.peer.emit(id=number, method="ping")
    world.settle()
    assert (len(world.held), client.count()) == (4, 1)
    del world.on_post
    for post in list(world.held):
        world.finish(post, None)
    world.settle()
    assert (len(world.inbox), world.status.tally.drops["reply"]) == (MAX_OWN_REPLIES, 4996 - MAX_OWN_REPLIES)


@pytest.mark.long
def test_a_flood_of_notifications_keeps_the_newest():
    world = World()
    client = world.session()
    for number in range(50_000):
        world.peer.emit(method="x/note", params={"n": number})
    assert MAX_QUEUED // 2 < world.limits.budget.used <= MAX_QUEUED
    numbers = [message["params"]["n"] for message in client.listen().messages]
    assert numbers == list(range(world.status.tally.drops["notification"], 50_000))


def test_replay_keeps_as_many_bytes_as_the_manual_says():
    world = World()
    client = world.session()
    listener = client.listen()
    world.peer.log("first")
    seen = listener.last_id
    count = MAX_REPLAY // 1000
    for _ in range(count):
        world.peer.log("x" * 900)
    listener.cut()
    assert len(client.listen(seen).messages) == count


def test_a_result_whose_server_has_stalled_holds_up_no_other():
    world = World(max_buffered=128 * MIB)
    stalled, other = Arriving(world, 1, 60 * MIB), Arriving(world, 2, 5 * MIB)
    while not stalled.step():
        pass
    for _ in range(50):
        world.advance(0.1)
        other.step()
    assert other.download.size >= 5 * MIB


def test_a_result_does_not_wait_for_the_room_that_its_own_request_takes():
    world = World(max_buffered=128 * MIB)
    upload(world, 1, 110 * MIB)[0].came_whole()
    result = Arriving(world, 1, 15 * MIB)
    while not result.step():
        assert result.verdict is Verdict.READ_ON


def test_large_results_cost_a_quiet_client_neither_its_session_nor_its_notifications():
    world = World(max_buffered=128 * MIB)
    quiet = world.session()
    world.peer.send(method="notifications/tools/list_changed")
    results = [Arriving(world, 1, 30 * MIB) for _ in range(8)]
    while not sum(result.step() for result in results):
        pass
    assert quiet.listen().last["method"] == "notifications/tools/list_changed"


def test_ids_that_the_upstream_refuses_displace_nobody():
    world = World(max_sessions=10)
    settled = world.session()
    settled.count()
    world.on_get = lambda peer: refusal(401)
    for number in range(30):
        assert reason(world.modern(f"junk {number}", client_id="x").post(tool("count")).last) == "unauthorized"
    assert list(world.mount.clients.by_id.values()) == [settled.session]
