"""The records behind the status and the feed of removals: exact, and bounded."""

import random
from types import SimpleNamespace

import pytest

from benchmarks.trace import lru_hits
from kvshm.server.cache.keys import key_prefixes
from kvshm.server.optional import removals
from kvshm.server.status import metrics, miss_analysis, models, own_hits, prefix_history
from kvshm.transport.protocol import messages as m
from tests.unit.test_cache import UNIT, cache_of, write

ENTRY_BYTES = UNIT


def namespace(name=b"", window=False):
    return m.Namespace(name, 1, (m.Group(1, 0, (ENTRY_BYTES,)), *[m.Group(1, 1, (192,))] * window))


def keys(ids):
    return b"".join(number.to_bytes(m.KEY_BYTES) for number in ids)


class Pool:
    def __init__(self, entries, policy="LRU"):
        self.cache, self.models = cache_of(entries, policy), models.Models()
        self.cache.index.listeners.append(self.models)
        config = SimpleNamespace(pool_bytes=entries * ENTRY_BYTES, l2_url=None)
        self.misses = miss_analysis.MissAnalysis(config, self.cache)

    def look_up(self, ids, space=None):
        lookup = m.Lookup(space or namespace(), keys(ids))
        hit = self.cache.lookup(lookup.namespace, lookup.keys)
        self.misses.looked_up(lookup, key_prefixes(lookup.namespace), hit)
        return hit

    def store(self, ids, space=None, windows=()):
        store = m.Store(space or namespace(), keys(ids), [[*range(len(ids))], *windows], len(ids))
        write(self.cache, store)
        self.misses.stored(store)


def conversations(seed, count):
    """Each prompt goes on from some point of an earlier one."""
    rng, prompts = random.Random(seed), [[0]]
    for number in range(1, count):
        earlier = rng.choice(prompts[-rng.choice([5, 50, 500]) :])[:40]
        fresh = range(100 * number, 100 * number + rng.randrange(8))
        prompts.append([*earlier[: rng.randint(1, len(earlier) + 20)], *fresh])
    return prompts


@pytest.mark.parametrize("policy", ["LRU", "adaptive"])
@pytest.mark.parametrize("capacity", [30, 200])
def test_the_curve_is_lrus_own_at_every_size_and_each_missed_chunk_has_a_reason(capacity, policy):
    pool, prompts, hits = Pool(capacity, policy), conversations(capacity, 1500), 0
    for prompt in prompts:
        hits += pool.look_up(prompt)
        for end in len(prompt) // 2, len(prompt):
            pool.store(prompt[:end])
    sizes = [int(multiple * capacity) for multiple in miss_analysis.MULTIPLES]
    assert pool.misses.hit_tokens() == [lru_hits(prompts, size) for size in sizes]
    new = len({chunk for prompt in prompts for chunk in prompt})
    evicted = sum(map(len, prompts)) - hits - new
    assert evicted
    assert pool.misses.missed_tokens() == {
        "new": new,
        "evicted": evicted,
        "cleared": 0,
        "incomplete": 0,
    }


def test_what_is_only_looked_up_would_hit_in_no_pool():
    pool = Pool(8)
    assert [pool.look_up([1, 2]), pool.look_up([1, 2])] == [0, 0]
    assert (pool.misses.hit_tokens(), pool.misses.missed_tokens()["new"]) == ([0] * 5, 4)


def test_a_prefix_without_its_state_is_incomplete_and_states_count_by_how_many_there_are():
    pool, hybrid = Pool(14), namespace(window=True)
    pool.store([1, 2, 3, 4], hybrid, windows=[[3]])  # half of the pool
    assert [pool.look_up(ids, hybrid) for ids in ([1, 2, 3, 4], [1, 2, 3, 9])] == [4, 0]
    assert pool.misses.missed_tokens() == {"new": 1, "evicted": 0, "cleared": 0, "incomplete": 3}
    assert pool.misses.hit_tokens()[0] >= 4


def test_each_lookup_is_settled_once_whether_its_own_hit_comes_early_late_or_never(monkeypatch):
    monkeypatch.setattr(own_hits, "MAX_WAITING", 2)
    settled = []
    pairs = own_hits.OwnHits(lambda *pair: settled.append(pair))
    pairs.told(1, 7, 16)
    pairs.looked_up(2, 7, "of another session")
    for ticket, name in (7, "early"), (0, "plain"), (8, "replaced"), (8, "old"), (9, "late"):
        pairs.looked_up(1, ticket, name)
    pairs.looked_up(1, 10, "waiting")
    pairs.told(1, 9, 32)
    pairs.keep_only({1})
    assert settled == [
        *(("early", 16), ("plain", 0), ("replaced", 0), ("old", 0)),
        *(("late", 32), ("of another session", 0)),
    ]


def test_the_reason_why_a_hit_ends_counts_nothing():
    pool = Pool(2)
    pool.store([1, 2])
    pool.store([3])
    lookups = [m.Lookup(namespace(), keys(ids)) for ids in ([1, 2], [3, 4], [3])]
    assert [pool.misses.misses_of(it, 1) for it in lookups] == [[("evicted", 2)], [("new", 2)], []]
    assert not any(pool.misses.missed_tokens().values())


def test_the_record_of_prompts_is_bounded_and_what_it_forgets_is_new(monkeypatch):
    monkeypatch.setattr(miss_analysis, "BASE_BYTES", 100_000)
    monkeypatch.setattr(prefix_history, "_MAX_PAGES", 4)
    pool = Pool(4)
    order = pool.misses._history
    for number in range(2000):
        pool.store([number])
        assert order.runs.size_bytes <= 100_000 + 4 * miss_analysis.BYTES_PER_ENTRY
    pool.look_up([0])
    pool.look_up([1990])
    assert pool.misses.missed_tokens() == {"new": 1, "evicted": 1, "cleared": 0, "incomplete": 0}
    for _ in range(2000):
        pool.look_up([1999])
    pool.misses.catch_up()
    assert len(order._in_order) <= 4 * prefix_history._PAGE and len(order.runs) == 1


def test_any_number_of_namespaces_gives_bounded_rows_and_labels_that_add_up(monkeypatch):
    monkeypatch.setattr(models, "MAX_EMPTY", 50)
    pool = Pool(400)
    for number in range(1000):
        space = namespace(number.to_bytes(2))
        pool.models.name(key_prefixes(space)[0][:-1], f"model {number}", "engine")
        pool.store([1], space)
    rows = pool.models.rows({"engine"})
    assert len(rows) == models.MAX_ROWS + 1 and rows[-1]["label"] == models.OTHERS
    assert 400 < len(pool.models.by_label()) <= 450
    for family, total in zip(metrics._models(rows), (400, 400 * ENTRY_BYTES), strict=True):
        assert len(family.samples) <= metrics.MAX_MODEL_LABELS + 1
        assert sum(sample.value for sample in family.samples) == total


def test_the_namespaces_past_the_last_row_are_summed_up_in_one_more():
    pool = Pool(1000)
    for number in range(600):
        pool.store([1], space := namespace(number.to_bytes(2)))
        pool.models.name(key_prefixes(space)[0][:-1], "ab"[not number % 3])
    chunks, _ = metrics._models(pool.models.rows(()))
    shares = {it.labels["model"]: it.value for it in chunks.samples}
    assert shares == {"a": 171, "b": 85, models.OTHERS: 600 - models.MAX_ROWS}


def test_the_feed_tells_what_is_gone_until_it_no_longer_reaches_back(monkeypatch):
    monkeypatch.setattr(removals, "MAX_REMOVALS", 4)
    pool = Pool(2)
    feed, key = removals.Removals(pool.cache, None), key_prefixes(namespace())[0].__add__
    pool.store([1, 2])
    first = feed.changes(m.Follow(None, 0, [(namespace(), keys([1, 3]))]))
    assert (first.removed, first.present) == ([], [key(keys([1]))])
    pool.store([3, 4])
    pool.store([1])  # so it has left and come back
    assert feed.changes(m.Follow(first.position, 0, [])).removed == [key(keys([n])) for n in (4, 2)]
    pool.store([5, 6])
    assert feed.changes(m.Follow(first.position, 0, [])) == m.Changes(5, None, [])
    assert feed.changes(m.Follow(6, 0, [])).removed is None
