"""The adaptive policy and its history."""

import contextlib
import gc
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.trace import CHUNK_TOKENS, Replay, Request, lru_hits
from benchmarks.workloads import WORKLOADS, Traffic
from kvshm.server.cache.eviction import history
from kvshm.server.cache.index import Listener
from kvshm.transport.protocol.messages import Retrieve, Store
from tests.support import caches
from tests.unit.test_cache import FULL, HYBRID, SHARDED, cache_of, lookup, store, texts, write

UNITS = {FULL: 1, SHARDED: 3, HYBRID: 5}  # of a chunk


def keys_for(ids):
    return np.array(ids).repeat(2).tobytes()


def load(cache, ids, namespace=FULL):
    for rank in range(len(namespace.groups[0].block_bytes)):
        retrieve = Retrieve(namespace, keys_for(ids), [0] * len(namespace.groups))
        hit, lease = cache.find(retrieve, rank)
        cache.release(lease)
    return hit


def put(cache, ids, namespace=FULL, start=0, end=None):
    end = min(end or len(ids), len(ids))
    offers = [list(range(start, end))] * len(namespace.groups)
    for rank in range(len(namespace.groups[0].block_bytes)):
        offer = Store(namespace, keys_for(ids[:end]), offers, 4 * len(ids))
        write(cache, offer, rank)


def like_the_library(cache, ids, namespace=FULL):
    hit = load(cache, ids, namespace)
    put(cache, ids, namespace)
    return hit


def like_vllm(cache, ids, namespace=FULL):
    cache.lookup(namespace, keys_for(ids))
    if hit := cache.lookup(namespace, keys_for(ids), repeated=True):
        assert load(cache, ids[:hit], namespace) == hit
    for start in range(hit, len(ids), 3):
        put(cache, ids, namespace, start, start + 3)
    return hit


def like_a_producer(cache, ids, namespace=FULL):
    for start in range(0, len(ids), 3):
        put(cache, ids, namespace, start, start + 3)


def hit_rate(cache, prompts, client=like_the_library, namespace=FULL):
    return sum(client(cache, ids, namespace) for ids in prompts) / sum(map(len, prompts))


def lru_rate(prompts, capacity):
    return lru_hits(prompts, capacity) / sum(map(len, prompts))


def trained(capacity=300):
    """It has learned that the newest prompt is the one to evict."""
    cache, traffic = cache_of(capacity, "adaptive"), Traffic()
    hit_rate(cache, traffic.loop(600))
    return cache, traffic


@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize(
    "capacity", [500, *(pytest.param(n, marks=pytest.mark.full) for n in (100, 1000, 5000))]
)
def test_it_is_nowhere_much_worse_than_lru(workload, capacity):
    prompts = getattr(Traffic(), workload)(3000)
    assert hit_rate(cache_of(capacity, "adaptive"), prompts) >= lru_rate(prompts, capacity) - 0.01


@pytest.mark.parametrize(("workload", "gain"), [("loop", 0.3), ("conversations", 0.05)])
@pytest.mark.parametrize("namespace", UNITS, ids=lambda it: it.identity.decode())
def test_it_learns_what_returns_from_an_engines_messages(workload, gain, namespace):
    prompts = getattr(Traffic(), workload)(1500)
    cache = cache_of(600 * UNITS[namespace], "adaptive")
    assert hit_rate(cache, prompts, like_vllm, namespace) >= lru_rate(prompts, 600) + gain


def test_a_popular_head_outlives_the_tails_that_never_return():
    prompts = Traffic().documents(1500)
    assert hit_rate(cache_of(500, "adaptive"), prompts) >= lru_rate(prompts, 500) + 0.03


def test_the_server_hits_exactly_as_the_bare_cache_does():
    prompts = Traffic().loop(450)
    with contextlib.closing(Replay(300, "adaptive")) as replay:
        hits = replay.play([Request(len(ids) * CHUNK_TOKENS, 0, ids) for ids in prompts])["hits"]
    assert hits / (450 * 8) == hit_rate(cache_of(300, "adaptive"), prompts) > 0


def test_it_acts_as_lru_once_its_lessons_fail_and_tries_again_later():
    cache, traffic = cache_of(300, "adaptive"), Traffic()
    hit_rate(cache, traffic.loop(2000))
    assert not cache.index.policy.guard.is_behind
    prompts = iter(traffic.recent(1500))
    while not cache.index.policy.guard.is_behind:
        like_the_library(cache, next(prompts))
    later = traffic.recent(500)
    assert hit_rate(cache, later) == lru_rate(later, 300)
    hit_rate(cache, traffic.loop(3500))
    assert hit_rate(cache, traffic.loop(1000)) > 0.1  # LRU gets none


def test_a_clear_is_not_taken_for_a_failure():
    cache, prompts = cache_of(2000, "adaptive"), Traffic().loop(300)
    hit_rate(cache, prompts)
    caches.clear(cache)
    assert hit_rate(cache, prompts) == 0.5 and not cache.index.policy.guard.is_behind


@pytest.mark.parametrize("client", [like_the_library, like_vllm, like_a_producer])
@pytest.mark.parametrize("namespace", UNITS, ids=lambda it: it.identity.decode())
def test_a_request_counts_once_however_many_messages_it_takes(client, namespace):
    cache = cache_of(1000, "adaptive")
    prompts = [range(10), range(20), [0, 1, *range(100, 110)]]
    for ids in prompts:
        client(cache, list(ids), namespace)
    assert cache.index.policy.history.now == len(prompts)


def test_requests_that_overlap_count_once_each():
    cache, prompts = cache_of(100, "adaptive"), [[0, 1, 2, *range(n, n + 6)] for n in (10, 20, 30)]
    for ids in prompts:
        cache.lookup(FULL, keys_for(ids[:-1]))  # as where the prompt ends at a chunk's edge
    for start in 0, 3, 6:
        for ids in prompts:
            put(cache, ids, start=start, end=start + 3)
    assert cache.index.policy.history.now == len(prompts)


def test_a_hit_waits_for_its_load_and_a_piece_for_the_next():
    cache, traffic = trained()
    (found, growing), others = traffic.loop(2), traffic.loop(20)
    put(cache, found)
    assert cache.lookup(FULL, keys_for(found)) == 8
    put(cache, growing, end=4)
    hit_rate(cache, others)
    put(cache, growing, start=4)
    assert [load(cache, ids) for ids in (found, growing, others[0])] == [8, 8, 0]


@given(st.integers(1, 12), st.lists(st.tuples(texts, st.booleans()), max_size=40))
def test_the_history_knows_what_lru_would_hit(capacity, operations):
    cache, predicted = cache_of(capacity), []
    past = history.History(cache.index)

    class Watcher(Listener):
        def used(self, entries, use):
            _, arrival = past.record(use, *use.cached())
            predicted.append(arrival and arrival.lru_chunks)

    cache.index.listeners.append(Watcher())
    for text, is_stored in operations:
        assert lookup(cache, text) == predicted[-1]
        if is_stored:
            store(cache, text)


@pytest.mark.parametrize("chunks", [1, 200])
def test_the_historys_memory_is_bounded_and_needs_no_collector(monkeypatch, chunks):
    monkeypatch.setattr(history, "BASE_BYTES", 200_000)
    cache = cache_of(10, "adaptive")
    gc.collect()  # or the list of what other tests left would be counted below
    gc.disable()
    tracemalloc.start()
    try:
        for number in range(1500 if chunks == 1 else 200):
            like_the_library(cache, list(range(number * chunks, (number + 1) * chunks)))
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()  # which now frees no cycle, but empties Python's lists of spare objects
        held = tracemalloc.take_snapshot()
    finally:
        tracemalloc.stop()
        gc.set_debug(0)
        gc.garbage.clear()
        gc.enable()
    held = held.filter_traces([tracemalloc.Filter(False, "*/return_model.py")])  # of a fixed size
    assert 100_000 < sum(trace.size for trace in held.traces) < 250_000
