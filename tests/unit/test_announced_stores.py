"""A lookup waits for announced entries only if it asks to, and only for so long."""

import pytest

from kvshm import Error
from kvshm.server.optional.announced_stores import ANNOUNCED_S, AnnouncedStores
from kvshm.transport.protocol.messages import (
    KEY_BYTES,
    MAX_ENTRIES,
    Group,
    Lookup,
    Namespace,
    Store,
)
from tests.support import caches
from tests.unit.test_cache import at_once, cache_of

NAMESPACE = Namespace(b"two ranks", 4, (Group(1, 0, (64, 64)),))
KEYS = b"".join(number.to_bytes(KEY_BYTES) for number in range(3))
STORE = Store(NAMESPACE, KEYS, [[0, 1, 2]], 12)


class Rig:
    def __init__(self):
        self.now, self.answers, self.cache = 0.0, [], cache_of(64)
        self.announced = AnnouncedStores(self.cache, None, lambda: self.now)
        self.announced.announce(STORE)

    def look_up(self, keys=KEYS, wait_s=0.5):
        lookup = Lookup(NAMESPACE, keys, wait_s=wait_s)
        self.announced.wait(lookup, lambda: self.answers.append(self.cache.lookup(NAMESPACE, keys)))

    def store(self, rank):
        lease = at_once(self.cache.reserve(STORE, rank))
        self.announced.store_committed(STORE, lease, at_once(self.cache.commit(lease)))

    def pass_time(self, seconds):
        self.now += seconds
        self.announced.tick()


@pytest.mark.parametrize("chunks", [2, 3])
def test_a_lookup_is_answered_when_the_last_rank_commits(chunks):
    rig = Rig()
    rig.look_up(KEYS[: chunks * KEY_BYTES])
    rig.store(0)
    assert rig.answers == []
    rig.store(1)
    assert rig.answers == [chunks]


def test_no_other_lookup_waits():
    rig = Rig()
    rig.look_up(wait_s=0)
    rig.look_up(bytes(reversed(KEYS))[:KEY_BYTES])
    assert rig.answers == [0, 0]


def test_a_store_that_never_comes_delays_one_lookup_and_only_to_its_deadline():
    rig = Rig()
    rig.look_up()
    rig.pass_time(0.4)
    assert rig.answers == []
    rig.pass_time(0.1)
    rig.look_up()
    assert rig.answers == [0, 0]


def test_an_announcement_expires():
    rig = Rig()
    rig.pass_time(ANNOUNCED_S)
    rig.look_up()
    assert rig.answers == [0]


def test_what_was_stored_and_then_lost_is_not_waited_for():
    rig = Rig()
    rig.store(0)
    rig.store(1)
    rig.announced.announce(STORE)
    caches.clear(rig.cache)
    rig.look_up()
    assert rig.answers == [0]


def test_what_is_past_the_limit_on_entries_is_refused_before_any_is_looked_at():
    rig, wide = Rig(), Namespace(b"wide", 4, NAMESPACE.groups * 8)
    keys, offers = bytes(KEY_BYTES * (MAX_ENTRIES // 8 + 1)), [[0] * (MAX_ENTRIES // 8 + 1)] * 8
    for past_the_limit in (
        lambda: rig.announced.announce(Store(wide, keys, [[0]] * 8, 1 << 30)),
        lambda: rig.announced.announce(Store(wide, KEYS, offers, 12)),
        lambda: rig.announced.wait(Lookup(wide, keys, wait_s=1), lambda: None),
        lambda: next(rig.cache.reserve(Store(wide, KEYS, offers, 12), 0)),
    ):
        with pytest.raises(Error, match=f"names over {MAX_ENTRIES} entries"):
            past_the_limit()
