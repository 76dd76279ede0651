"""The index and its leases, without sockets."""

import gc
import hashlib
import itertools
import math
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from kvshm import Error
from kvshm.server.cache.cache import Cache, tail_first
from kvshm.server.cache.eviction.policies import policy_named
from kvshm.server.cache.index import Listener
from kvshm.server.cache.keys import key_prefixes
from kvshm.server.optional.retentions import Retentions
from kvshm.shm_layout.arena import EXTENT
from kvshm.transport.protocol.messages import Group, Namespace, Retrieve, Store
from tests.support import caches

UNIT = 64
FULL = Namespace(b"full", 4, (Group(1, 0, (UNIT,)),))
SHARDED = Namespace(b"sharded", 4, (Group(1, 0, (UNIT, 2 * UNIT)),))
HYBRID = Namespace(b"hybrid", 4, (Group(2, 0, (UNIT,)), Group(2, 2, (UNIT,)), Group(1, 1, (UNIT,))))


def keys_of(text):
    """A chunk for each letter."""
    return b"".join(hashlib.md5(text[: n + 1].encode()).digest() for n in range(len(text)))


def at_once(work):
    while True:
        try:
            next(work)
        except StopIteration as end:
            return end.value


def cache_of(units, policy="LRU"):
    cache = Cache(policy_named(policy))
    cache.index.arena.grow(units * UNIT)
    return cache


def offer_of(text, namespace=FULL, chunks=None):
    chunks = chunks or [list(range(len(text)))] * len(namespace.groups)
    return Store(namespace, keys_of(text), chunks, 4 * len(text))


def reserve(cache, text, namespace=FULL, rank=0, chunks=None):
    return at_once(cache.reserve(offer_of(text, namespace, chunks), rank))


def write(cache, offer, rank=0):
    return at_once(cache.commit(at_once(cache.reserve(offer, rank))))


def store(cache, text, namespace=FULL, rank=0, chunks=None):
    return write(cache, offer_of(text, namespace, chunks), rank)


def retain(retentions, cache, namespace, keys, seconds, name):
    retentions.retain(tail_first(cache.table(namespace, keys)), seconds, name)


def lookup(cache, text, namespace=FULL):
    return cache.lookup(namespace, keys_of(text))


def order_of(cache):
    return [entry.key for entry in cache.index.policy.order]


def test_a_store_past_its_prompt_is_refused_unless_it_asks():
    cache = cache_of(8)
    with pytest.raises(Error, match="to token 8 goes past its prompt of 7"):
        write(cache, Store(FULL, keys_of("ab"), [[0]], 7))
    assert not cache.index.entries
    assert write(cache, Store(FULL, keys_of("ab"), [[0, 1]], 7, True)) == 2


def test_an_entry_is_visible_only_when_every_rank_has_committed():
    cache = cache_of(6)
    first = reserve(cache, "ab", SHARDED, rank=0)
    assert cache.index.arena.free_bytes == 0
    assert (at_once(cache.commit(first)), lookup(cache, "ab", SHARDED)) == (2, 0)
    assert (store(cache, "a", SHARDED, rank=1), lookup(cache, "ab", SHARDED)) == (1, 1)


def test_one_ranks_failure_abandons_the_entry_but_not_the_other_ranks_bytes():
    cache = cache_of(3)
    slow = reserve(cache, "a", SHARDED, rank=0)
    cache.release(reserve(cache, "a", SHARDED, rank=1))
    assert cache.index.arena.free_bytes == 0
    assert at_once(cache.commit(slow)) == 0
    assert [store(cache, "a", SHARDED, rank) for rank in (0, 1)] == [1, 1]
    assert lookup(cache, "a", SHARDED) == 1


def test_a_store_skips_what_another_has_reserved_and_falls_with_it():
    cache = cache_of(8)
    other = reserve(cache, "a")
    assert (store(cache, "abc"), store(cache, "ax"), lookup(cache, "abc")) == (2, 1, 0)
    cache.release(other)
    assert (len(cache.index.entries), cache.index.arena.free_bytes) == (0, 8 * UNIT)


def test_a_chunk_without_its_parent_is_not_stored():
    assert store(cache_of(8), "abc", chunks=[[1, 2]]) == 0


def test_a_hybrid_hit_ends_where_every_group_can_resume():
    cache = cache_of(64)
    store(cache, "abcdefg", HYBRID, chunks=[[0, 1, 2, 3, 4, 5], [1, 2, 4, 5, 6], [2, 3, 4, 6]])
    assert [lookup(cache, "abcdefg"[:n], HYBRID) for n in range(8)] == [0, 0, 0, 3, 3, 3, 3, 3]
    chunks, lease = cache.find(Retrieve(HYBRID, keys_of("abc"), [3, 1, 0]), 0)
    assert (chunks, lease.chunks, lease.size_bytes) == (3, [[1, 2], [1, 2], [2]], 7 * UNIT)


def test_listeners_hear_of_each_publication_use_and_removal():
    heard, letters = [], {keys_of(text)[-16:]: text[-1] for text in ("a", "ab", "x")}

    class Recorder(Listener):
        def published(self, entry):
            heard.append("+" + letters[entry.key[-16:]])

        def used(self, entries, use):
            heard.append(use.stage.name + ":" + "".join(letters[it.key[-16:]] for it in entries))

        def removed(self, entry):
            heard.append("-" + letters[entry.key[-16:]])

    cache = cache_of(6)
    cache.index.listeners.append(Recorder())
    for rank in 0, 1:
        store(cache, "ab", SHARDED, rank)
    lookup(cache, "ab", SHARDED)
    store(cache, "x", SHARDED)
    caches.clear(cache)
    assert " ".join(heard) == "STORE:ba STORE:ba +a +b LOOKUP:ba -b STORE:x -a -x"


texts = st.text("ab", min_size=1, max_size=7)


@given(st.integers(1, 12), st.lists(st.tuples(texts, st.integers(0, 3)), max_size=40))
def test_eviction_is_lru_tail_first_also_for_stores_in_pieces(capacity, operations):
    cache, model = cache_of(capacity), []  # the model's prefixes, oldest first
    for text, piece in operations:
        prefixes = [text[: n + 1] for n in range(len(text))]
        present = [prefix for prefix in prefixes if prefix in model]
        assert lookup(cache, text) == len(present)
        if piece:
            for start in range(0, len(text), piece):
                end = min(start + piece, len(text))
                store(cache, text[:end], chunks=[list(range(start, end))])
        kept = prefixes[:capacity] if piece else present
        model = ([prefix for prefix in model if prefix not in kept] + kept[::-1])[-capacity:]
        assert [key[-16:] for key in order_of(cache)] == [keys_of(p)[-16:] for p in model]


def cells(extents):
    spans = (range(at // UNIT, (at + size) // UNIT) for at, size in EXTENT.iter_unpack(extents))
    return list(itertools.chain(*spans))


class Overlapping(RuleBasedStateMachine):
    """Stores and loads in any order. Each cell of L1 records what was last written to it."""

    namespaces = st.sampled_from([FULL, SHARDED, HYBRID])
    policy = "LRU"

    def __init__(self):
        super().__init__()
        self.cache, self.memory = cache_of(24, self.policy), {}
        self.retentions = Retentions(self.cache, None, lambda: self.now_s, lambda: math.inf)
        self.now_s = 0
        self.stores, self.loads, self.fetches = [], [], []
        self.reserving = []  # stores that have not got all of their space yet

    @staticmethod
    def contents(namespace, text, lease):
        return [
            (namespace.identity, text[: chunk + 1], number, lease.shard, cell)
            for number, (group, chunks) in enumerate(
                zip(namespace.groups, lease.chunks, strict=True)
            )
            for chunk in chunks
            for cell in range(group.entry_blocks * group.block_bytes[lease.shard] // UNIT)
        ]

    def write(self, lease, contents):
        self.memory.update(zip(cells(lease.extents), contents, strict=True))

    @rule(namespace=namespaces, text=texts, rank=st.integers(0, 1), now=st.booleans())
    def start_store(self, namespace, text, rank, now):
        lease = reserve(self.cache, text, namespace, rank if namespace is SHARDED else 0)
        self.write(lease, ["torn"] * len(cells(lease.extents)))
        self.stores.append((lease, self.contents(namespace, text, lease)))
        if now:
            self.end_store(-1, commit=True)

    @rule(namespace=namespaces, text=texts, rank=st.integers(0, 1), steps=st.integers(1, 9))
    def start_store_in_steps(self, namespace, text, rank, steps):
        work = self.cache.reserve(offer_of(text, namespace), rank if namespace is SHARDED else 0)
        self.reserving.append((work, namespace, text))
        self.go_on_reserving(-1, steps)

    @precondition(lambda self: self.reserving)
    @rule(which=st.integers(), steps=st.integers(1, 9))
    def go_on_reserving(self, which, steps):
        work, namespace, text = self.reserving[which % len(self.reserving)]
        try:
            for _ in range(steps):
                next(work)
        except StopIteration as end:
            self.reserving.remove((work, namespace, text))
            self.write(end.value, ["torn"] * len(cells(end.value.extents)))
            self.stores.append((end.value, self.contents(namespace, text, end.value)))

    @precondition(lambda self: self.stores)
    @rule(which=st.integers(), commit=st.booleans())
    def end_store(self, which, commit):
        lease, contents = self.stores.pop(which % len(self.stores))
        self.write(lease, contents if commit else ["torn"] * len(contents))
        if commit:
            at_once(self.cache.commit(lease))
        else:
            self.cache.release(lease)

    @rule(namespace=namespaces, text=texts, rank=st.integers(0, 1))
    def start_load(self, namespace, text, rank):
        retrieve = Retrieve(namespace, keys_of(text), [0] * len(namespace.groups))
        _, lease = self.cache.find(retrieve, rank if namespace is SHARDED else 0)
        self.loads.append((lease, self.contents(namespace, text, lease)))

    @precondition(lambda self: self.loads)
    @rule(which=st.integers())
    def end_load(self, which):
        self.cache.release(self.loads.pop(which % len(self.loads))[0])

    @rule(namespace=namespaces, text=texts)
    def look_up(self, namespace, text):
        lookup(self.cache, text, namespace)

    @rule(text=texts)
    def start_fetch(self, text):
        (prefix,) = key_prefixes(FULL)
        key, parent = prefix + keys_of(text)[-16:], text[:-1] and prefix + keys_of(text)[-32:-16]
        is_new = key not in self.cache.index.entries
        if is_new and (entry := self.cache.admit(key, FULL.groups[0], parent or None)):
            self.memory[cells(entry.extents)[0]] = FULL.identity, text, 0, 0, 0
            self.fetches.append(entry)

    @precondition(lambda self: self.fetches)
    @rule(filled=st.booleans())
    def end_fetch(self, filled):
        self.cache.settle(self.fetches.pop(0), filled)

    @rule(namespace=namespaces, text=texts, seconds=st.integers(1, 3), name=st.sampled_from("pq"))
    def retain(self, namespace, text, seconds, name):
        retain(self.retentions, self.cache, namespace, keys_of(text), seconds, name)

    @rule(name=st.sampled_from("pqrs"))
    def release_and_wait(self, name):
        self.retentions.end(name)
        self.now_s += 1

    @rule(text=texts, retained=st.booleans())
    def store_keys_that_are_no_chain(self, text, retained):
        keys = b"".join(map(keys_of, text.replace("a", "x").replace("b", "y")))
        offer = Store(FULL, keys, [list(range(len(text)))], 4 * len(text))
        write(self.cache, offer)
        if retained:
            retain(self.retentions, self.cache, FULL, keys[-16:], 2, "r")

    @rule()
    def clear(self):
        caches.clear(self.cache)

    @invariant()
    def loads_read_what_was_stored_and_every_byte_has_one_owner(self):
        for lease, contents in self.loads:
            assert [self.memory[cell] for cell in cells(lease.extents)] == contents
        index = self.cache.index
        assert all(entry.parent.key for entry in index.entries.values() if entry.parent)
        if self.reserving:  # whose leases are not known yet
            return
        leased = {entry for lease, _ in self.stores + self.loads for entry in lease.entries}
        leased.update(self.fetches)
        owned = [cell for e in leased | set(index.entries.values()) for cell in cells(e.extents)]
        assert len(set(owned)) == len(owned) == 24 - index.arena.free_bytes // UNIT
        assert index.leased_entries == len(leased)
        assert index.whole_entries == sum(not e.missing_shards for e in index.entries.values())

    def teardown(self):
        while self.reserving:
            self.go_on_reserving(0, 100)
        self.loads_read_what_was_stored_and_every_byte_has_one_owner()
        for lease, _ in self.stores + self.loads:
            self.cache.release(lease)
        for entry in self.fetches:
            self.cache.settle(entry, filled=False)
        assert store(self.cache, "z" * 24) == 24


class OverlappingAdaptive(Overlapping):
    policy = "adaptive"


TestOverlapping, TestOverlappingAdaptive = Overlapping.TestCase, OverlappingAdaptive.TestCase
TestOverlapping.settings = settings(max_examples=100, stateful_step_count=40)
TestOverlappingAdaptive.settings = TestOverlapping.settings


def test_a_sweep_drops_one_entry_at_a_step_and_only_those_of_its_prefixes():
    cache = cache_of(100)
    for text in ("abcd", "abxy", "ap", "q"):
        store(cache, text)
    store(cache, "ab", HYBRID)
    others, counts = len(cache.index.entries) - 8, [len(cache.index.entries)]
    for whole in cache.index.sweep(key_prefixes(FULL)):
        counts.append(len(cache.index.entries))
        assert counts[-2] - counts[-1] == whole
    assert (counts[-1], lookup(cache, "abcd"), lookup(cache, "ab", HYBRID)) == (others, 0, 2)


def test_a_sweep_gives_memory_back_as_it_goes():
    cache, chunks = cache_of(1000), list(range(1000))
    keys = b"".join(chunk.to_bytes(16, "little") for chunk in chunks)  # all in one part
    write(cache, Store(FULL, keys, [chunks], 4 * len(chunks)))
    gc.collect()  # or what other tests left could go in the middle
    blocks = [sys.getallocatedblocks() for _ in itertools.chain(cache.index.sweep((b"",)), [0])]
    assert max(before - after for before, after in itertools.pairwise(blocks)) < 100


@pytest.mark.parametrize("policy", ["LRU", "adaptive"])
def test_a_sweep_ends_and_misses_nothing_while_stores_and_evictions_go_on(policy):
    cache = cache_of(12, policy)
    for text in ("abcdef", "abcxyz", "pqr"):
        store(cache, text)
    old = list(cache.index.entries.values())
    texts = iter(["abcdefg", "mn", "abk", "pqrstu", "abcx"])
    for whole in cache.index.sweep((b"",)):
        if whole and (text := next(texts, "")):
            store(cache, text)
    assert not any(entry.key for entry in old)
    caches.clear(cache)
    assert cache.index.arena.free_bytes == 12 * UNIT


def test_a_sweep_looks_at_its_prefixes_once_and_not_for_each_entry():
    class Counted(bytes):
        def __len__(self):
            looks.append(None)
            return super().__len__()

    cache, looks = cache_of(100), []
    store(cache, "a" * 100)
    prefixes = (Counted(it) for it in (*key_prefixes(HYBRID), *key_prefixes(FULL)))
    assert (sum(cache.index.sweep(prefixes)), len(looks)) == (100, 4)


def test_an_entry_from_l2_evicts_only_so_many_at_a_time(monkeypatch):
    monkeypatch.setattr("kvshm.server.cache.cache.MAX_ADMISSION_EVICTIONS", 6)
    cache, large = cache_of(10), Group(1, 0, (10 * UNIT,))
    store(cache, "a" * 10)
    assert (cache.admit(b"large", large, None), len(cache.index.entries)) == (None, 4)
    assert cache.admit(b"large", large, None)
