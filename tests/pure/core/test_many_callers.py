"""Each limit, with one caller, a hundred and a thousand."""

import pytest

from bridge.core.limits.intake import Verdict
from tests.pure.core.test_capacity import MIB, upload
from tests.pure.core.world import World, refusal, unreachable
from tests.support.client import notification, reason, tool

each_crowd = pytest.mark.parametrize("callers", [1, 100, 1000])


class Result:
    """Its server sends it as fast as the bridge will read."""

    def __init__(self, world, share, size):
        self.share, self.size, self.ready = share, size, True
        self.download = world.limits.download(share, self.wake)
        self.verdict = Verdict.READ_ON

    def wake(self):
        self.ready = True

    def read(self):
        more = self.download.piece if self.verdict is Verdict.READ_ON else 0
        self.verdict = self.download.holds(min(self.download.size + more, self.size))
        assert self.verdict is not Verdict.DROP
        self.ready = self.verdict is Verdict.READ_ON
        return self.download.size == self.size


@each_crowd
@pytest.mark.parametrize(("limit", "size"), [(1024 * MIB, 20 * MIB), (64 * MIB, MIB)])
@pytest.mark.long
def test_large_results_never_wait_for_a_timer_or_pass_the_limit(callers, limit, size):
    world = World(max_buffered=limit)
    budget = world.limits.budget
    arriving, writing = [Result(world, number % callers, size) for number in range(max(callers, 100))], []
    while arriving:
        ready = [result for result in arriving if result.ready]
        assert ready or writing, "all are waiting, and no time passes in this test"
        for result in writing:
            budget.release(result.share, size)
        writing = [result for result in ready if result.read()]
        for result in writing:
            arriving.remove(result)
            result.download.holds(0)
            budget.charge(result.share, size)
        body, ended = upload(world, "bystander", 100_000)
        assert (ended, budget.used <= limit) == ([], True)
        body.release()


def test_a_modest_result_does_not_wait_for_another_callers_slow_reader():
    world = World()
    world.limits.budget.charge("slow", 900 * MIB)
    stuck, modest = Result(world, "slow", 64 * MIB), Result(world, "quiet", 10 * MIB)
    while stuck.ready:
        assert not stuck.read()
    while not modest.read():
        assert modest.ready


@each_crowd
@pytest.mark.long
def test_uploads_are_refused_only_when_there_is_no_room(callers):
    world = World(max_buffered=64 * MIB)
    outcomes = [upload(world, number % callers, 100_000)[1] for number in range(1000)]
    assert 60 * MIB - 100_000 < world.limits.budget.used <= 64 * MIB
    assert {failure.reason for ended in outcomes for failure in ended} == {"buffer_full"}


@each_crowd
@pytest.mark.parametrize("limit", ["max_sessions", "max_connections"])
@pytest.mark.parametrize("have_called", [True, False])
@pytest.mark.long
def test_newcomers_displace_the_idlest_and_not_each_other(callers, limit, have_called):
    world = World(**{limit: 2 * callers})
    for number in range(2 * callers):
        settled = world.session(f"old {number}")
        assert not have_called or settled.count() == 1
    newcomers = [world.session(f"new {number}") for number in range(callers)]
    assert all(client.alive for client in newcomers)
    assert [client.count() for client in newcomers] == [1] * callers
    assert (len(world.peers), len(world.open_peers)) == (3 * callers, 2 * callers)


@each_crowd
@pytest.mark.long
def test_each_caller_has_its_own_calls_and_channels(callers):
    world = World(max_calls=3, max_channels_per_caller=2)
    responses = [[world.modern(f"{number}").post(tool("slow")) for _ in range(4)] for number in range(callers)]
    assert all([response.open for response in own] == [True, True, True, False] for own in responses)
    assert len(world.open_peers) == 2 * callers


@each_crowd
@pytest.mark.long
def test_refreshed_tokens_are_checked_once_each(callers):
    world = World()
    clients, outcomes = [world.session(f"{number}") for number in range(callers)], []
    assert [client.count() for client in clients] == [1] * callers
    for client in clients:
        refreshed = world.caller("", key=f"new {id(client)}")
        for _ in range(max(100 // callers, 2)):
            client.session.check_credentials(refreshed, [], lambda failure: outcomes.append(failure))
    world.settle()
    assert (set(outcomes), {peer.methods.count("ping") for peer in world.peers}) == ({None}, {1})
    assert [client.count() for client in clients] == [2] * callers


def test_a_check_goes_on_for_those_who_still_wait_and_ends_with_the_last():
    world = World()
    client, outcomes = world.session(), []
    world.on_post = lambda *_: world.HOLD
    new = world.caller("", key="new")
    first, second = (client.session.check_credentials(new, [], lambda failure: outcomes.append(failure)) for _ in "12")
    world.settle()
    first()
    world.settle()
    assert len(world.held) == 1
    second()
    world.settle()
    assert (world.held, outcomes) == ({}, [])


@each_crowd
@pytest.mark.parametrize("status", [401, 403, 404, 429, 500])
@pytest.mark.long
def test_any_answer_ends_an_outage(callers, status):
    world = World()
    world.session()
    world.on_get = lambda peer: unreachable()
    stale = [world.session(f"stale {number}") for number in range(callers)]
    world.advance(1)
    good = world.session("good")
    world.on_get = lambda peer: refusal(status) if "stale" in str(peer.connection.credentials.headers) else None
    world.advance(1)
    assert {client.greeting.data["status"] for client in stale} == {status}
    assert good.count() == 1


def test_under_max_parallel_a_calls_clock_starts_when_the_server_gets_it():
    world = World(max_parallel=1, request_timeout=4)
    client = world.session()
    responses = [client.post(tool("slow", id=number)) for number in range(8)]
    for _ in responses:
        world.advance(3)
        ((peer, call),) = world.inbox
        world.inbox.clear()
        peer.reply(call)
    assert [response.last["result"] for response in responses] == [{}] * 8


@pytest.mark.parametrize("end", ["cancelled", "upstream_timeout"])
def test_under_max_parallel_a_tool_that_ignores_its_cancel_keeps_its_turn(end):
    world = World(max_parallel=1, request_timeout=4)
    client = world.session()
    given_up, following = (client.post(tool("slow", id=number)) for number in range(2))
    peer, call = world.next()
    if end == "cancelled":
        client.tell(notification("notifications/cancelled", requestId=0))
    world.advance(8)
    assert (reason(given_up.last), peer.methods.count("tools/call")) == (end, 1)
    peer.reply(call)
    assert (following.open, peer.methods.count("tools/call")) == (True, 2)


def test_under_max_parallel_the_queue_waits_while_the_user_answers():
    world = World(max_parallel=1, request_timeout=4)
    client = world.session()
    listener, _, queued = client.listen(), client.post(tool("slow")), client.post(tool("count", id=2))
    peer, call = world.next()
    peer.send(id="q", method="roots/list")
    world.advance(300)
    client.answer(listener.last, {})
    peer.reply(call)
    assert queued.last["result"] == {"count": 1}


def test_old_copies_for_resumption_go_before_the_one_that_a_client_may_need():
    world = World(max_buffered=8 * MIB)

    def get_result(who, size):
        response = world.session(who).post(tool("work", token="t"))
        peer, call = world.next()
        peer.progress(call)
        peer.reply(call, {"text": "x" * size})
        assert len(response.last["result"]["text"]) == size

    for who in range(15):
        get_result(f"earlier {who}", MIB // 2)
    world.advance(20)
    get_result("latest", MIB - 1000)
    *earlier, latest = [session.audience.size for session in world.mount.clients.by_id.values()]
    assert latest > MIB - 1000
    assert sum(earlier) < 7 * MIB


@pytest.mark.parametrize(
    ("before", "sizes", "kept"),
    [(False, [12], True), (False, [15], True), (True, [16, 16], True), (False, [29], False)],
    ids=["little", "more than the common room", "one waits for its turn", "nearly all"],
)
def test_neighbours_downloads_take_a_fresh_copy_only_when_they_need_its_room(before, sizes, kept):
    world = World(max_buffered=32 * MIB)
    client = world.session()
    response = client.post(tool("work", token="t"))
    peer, call = world.next()
    peer.progress(call)
    last_id = response.last_id

    def download():
        results = [Result(world, share, size * MIB) for share, size in enumerate(sizes, 1)]
        for result in results:
            while result.ready and not result.read():
                pass
        assert [result.ready for result in results] == [True, False][: len(sizes)]

    def reply():
        peer.reply(call, {"text": "x" * 2 * MIB})

    for step in (download, reply) if before else (reply, download):
        step()
    assert ("result" in client.listen(last_id).last) is kept
