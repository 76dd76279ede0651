import math
from types import SimpleNamespace

import pytest

from kvshm import Error
from kvshm.server.cache.eviction import retention
from kvshm.server.optional.retentions import Retentions
from tests.unit.test_cache import FULL, HYBRID, cache_of, keys_of, lookup, retain, store


@pytest.fixture
def clock():
    return SimpleNamespace(now_s=0)


@pytest.fixture(params=["LRU", "adaptive"])
def cache(request, clock):
    return retaining_cache(16, request.param, lambda: clock.now_s)


def retaining_cache(units, policy, clock, share=1):
    cache = cache_of(units, policy)
    cache.retentions = Retentions(cache, None, clock, lambda: share * cache.index.arena.size_bytes)
    return cache


def keep(cache, text, seconds=10, name=None, namespace=FULL):
    store(cache, text, namespace)
    retain(cache.retentions, cache, namespace, keys_of(text), seconds, name or text)


def survivors(cache, *texts, namespace=FULL, others=80):
    """Their hits, after many other prompts: `adaptive` waits a while for a lookup's load."""
    for number in range(others):
        store(cache, f"{chr(0x100 + number)}xyz")
    return [lookup(cache, text, namespace) for text in texts]


@pytest.mark.parametrize("namespace", [FULL, HYBRID])
def test_a_retained_prompt_outlasts_the_rest_until_its_time_ends(cache, clock, namespace):
    keep(cache, "ab", namespace=namespace)
    clock.now_s = 9
    assert survivors(cache, "ab", namespace=namespace) == [2]
    clock.now_s = 10
    assert survivors(cache, "ab", namespace=namespace) == [0]


def test_a_shared_head_stays_for_the_other_retention(cache):
    keep(cache, "abc")
    keep(cache, "abd")
    cache.retentions.end("abc")
    cache.retentions.end("never retained")
    assert survivors(cache, "abc", "abd", others=5) == [2, 3]


def test_a_name_used_again_gains_entries_and_never_loses_time(cache, clock):
    keep(cache, "ab", 10, "chat")
    keep(cache, "cd", 1, "chat")
    clock.now_s = 9
    assert survivors(cache, "ab", "cd") == [2, 2]
    cache.retentions.end("chat")
    assert survivors(cache, "ab", "cd") == [0, 0]


def test_a_pool_of_retained_prompts_fails_no_store(cache):
    for letter in "abcd":
        keep(cache, letter * 4)
    lookup(cache, "aaaa")
    assert store(cache, "z" * 6) == 6
    assert [lookup(cache, letter * 4) for letter in "abcd"] == [4, 0, 2, 4]
    assert store(cache, "y" * 16) == 16


@pytest.mark.parametrize(("bound", "most"), [("MAX_RETENTIONS", 2), ("MAX_RETAINED_ENTRIES", 4)])
def test_past_a_bound_the_retention_with_the_least_time_ends(cache, monkeypatch, bound, most):
    monkeypatch.setattr(retention, bound, most)
    for text, seconds in ("ab", 30), ("cd", 10), ("ef", 20):
        keep(cache, text, seconds)
    assert survivors(cache, "ab", "cd", "ef") == [2, 0, 2]


def retained_units(cache):
    return cache.retentions.status()["retained_bytes"] * 16 / cache.index.arena.size_bytes


@pytest.mark.parametrize("policy", ["LRU", "adaptive"])
def test_past_the_share_the_retention_with_the_least_time_ends(policy):
    cache = retaining_cache(16, policy, lambda: 0, share=0.5)
    for text, seconds in ("abcd", 30), ("efg", 10), ("abhi", 20):
        keep(cache, text, seconds)
    assert retained_units(cache) == 6
    keep(cache, "jkl", 5)
    assert survivors(cache, "abcd", "efg", "abhi", "jkl") == [4, 0, 4, 0]


@pytest.mark.parametrize(("share", "units"), [(0.25, 4), (0, 0)])
def test_a_prompt_that_is_larger_than_the_share_is_retained_from_its_head(share, units):
    cache = retaining_cache(16, "LRU", lambda: 0, share)
    keep(cache, "abcdefgh")
    assert (retained_units(cache), survivors(cache, "abcdefgh")) == (units, [units])


def test_the_retained_bytes_follow_evictions_and_the_clock(cache, clock):
    keep(cache, "a" * 12)
    store(cache, "z" * 6)
    assert retained_units(cache) == 10
    clock.now_s = 10
    assert retained_units(cache) == 0


@pytest.mark.parametrize("seconds", [0, -1, 3601, math.inf, math.nan])
def test_a_bad_time_is_refused(cache, seconds):
    with pytest.raises(Error, match="give seconds above 0, up to 3600"):
        keep(cache, "ab", seconds)
    assert survivors(cache, "ab") == [0]


@pytest.mark.parametrize("policy", ["LRU", "adaptive"])
def test_evicting_retained_entries_does_not_search_the_others_for_each(policy):
    cache = retaining_cache(200, policy, lambda: 0)
    inner, searches = cache.index.policy, []
    search = inner.victim
    inner.victim = lambda: searches.append(None) or search()
    keep(cache, "a" * 100)
    store(cache, "z" * 100)
    assert (store(cache, "z" * 200), len(searches)) == (100, 1)


def test_the_policy_is_asked_again_once_it_has_something_to_evict(cache):
    keep(cache, "a" * 12)
    store(cache, "z" * 6)
    assert (store(cache, "y" * 6), lookup(cache, "a" * 12)) == (6, 10)
