"""Who gives way when something runs short."""

from bridge.core.capacity import Roster
from tests.core.world import World


def test_an_evicted_connection_stays_closed_until_its_next_request():
    world = World(max_connections=2)
    used, unused = world.session(), world.session()
    used.count()
    unused.listen()
    world.session().count()
    world.advance(600)
    assert [peer.closed for peer in world.peers] == [False, True, False]
    assert (used.count(), unused.count()) == (2, 1)


def test_whoever_holds_most_gives_way_least_recently_used_first():
    class Member:
        busy = False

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
