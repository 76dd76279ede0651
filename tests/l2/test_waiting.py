"""How long a lookup waits for a throttled L2, on a simulated clock."""

import contextlib
import functools
import math
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
import pytest

from kvshm.server.cache.cache import entry_bytes
from kvshm.server.l2 import reader
from kvshm.server.l2.health import Health
from kvshm.server.l2.reader import Prefill
from kvshm.transport.protocol.l2_waits import GRACE_S
from kvshm.transport.protocol.messages import Group, Namespace
from tests.unit.test_cache import cache_of

CHUNK_TOKENS, CHUNK_BYTES = 256, 1024
LONG = 391  # chunks: 100,096 tokens
ATTENTION = Group(1, 0, (CHUNK_BYTES,))
FULL = Namespace(b"full", CHUNK_TOKENS, (ATTENTION,))
WINDOW = Namespace(b"window", CHUNK_TOKENS, (ATTENTION, Group(1, 2, (CHUNK_BYTES,))))
STEP_S = 0.01


class Throttled:
    """A reader on an L2 that has everything. Its reads share one link, and so end in bursts."""

    def __init__(self, monkeypatch, tokens_per_s, pool_bytes=1 << 22):
        self.tokens_per_s, self.now = tokens_per_s, 100.0
        self.cache, self.health = cache_of(0), Health()
        self.cache.index.arena.grow(pool_bytes)
        self._reads, self._posted, self._lookups = [], [], []
        monkeypatch.setattr(reader, "Workers", lambda *_: self)
        monkeypatch.setattr(reader.Object, "unpack", self._start_read)
        backend = SimpleNamespace(has=bool, knows=bool, open=contextlib.nullcontext)
        l1 = SimpleNamespace(pool=SimpleNamespace(array=None), capacity_bytes=pool_bytes)
        post, clock = self._posted.append, lambda: self.now
        self._reader = reader.Reader(backend, self.health, self.cache, l1, post, GRACE_S, clock)

    def submit(self, work):
        self._future, reads = Future(), len(self._reads)
        result = work()
        if len(self._reads) == reads:
            self._future.set_result(result)
        return self._future

    def _start_read(self, source, pool, extents, note_bytes):
        self._reads.append(SimpleNamespace(left=CHUNK_BYTES, note=note_bytes, end=self._future))

    def look_up(self, chunks, seed=0, session=1, own_tokens=0, namespace=FULL, racing=True):
        keys, began_at = np.random.default_rng(seed).bytes(16 * chunks), self.now
        self._lookups.append(lookup := SimpleNamespace(chunks=None))

        def answer(_):
            lookup.chunks, lookup.waited_s = self.cache.lookup(namespace, keys), self.now - began_at
            rest_s = (chunks - lookup.chunks) * CHUNK_TOKENS / self.tokens_per_s
            lookup.first_token_s = lookup.waited_s + rest_s

        prefill = Prefill(session, self.tokens_per_s, own_tokens) if racing else None
        self._reader.fetch(namespace, keys, answer, prefill)
        return lookup

    def run(self, speedup, seconds=math.inf):
        """With L2 so many times as fast as the prefill, until every lookup has its answer."""
        step_bytes = speedup * STEP_S * self.tokens_per_s / CHUNK_TOKENS * CHUNK_BYTES
        until = self.now + seconds
        while self.now < until and any(it.chunks is None for it in self._lookups):
            while self._posted:
                self._posted.pop(0)()
            self.now += STEP_S
            for read in self._reads:
                read.note(arrived := min(read.left, step_bytes / len(self._reads)))
                read.left -= arrived
            for read in [read for read in self._reads if not read.left]:
                self._reads.remove(read)
                read.end.set_result(None)
            self._reader.advance()


@pytest.fixture
def throttled(monkeypatch):
    return functools.partial(Throttled, monkeypatch)


# At the lower speed, no chunk is whole within the first half second.
speeds = pytest.mark.parametrize("tokens_per_s", [1000, 10_000])


@speeds
@pytest.mark.parametrize("speedup", [1.2, 2])
def test_all_of_a_long_prompt_comes_from_an_l2_that_beats_the_prefill(
    throttled, tokens_per_s, speedup
):
    lookup = (l2 := throttled(tokens_per_s)).look_up(LONG)
    l2.run(speedup)
    assert lookup.chunks == LONG and not l2.health.errors


@speeds
@pytest.mark.parametrize("speedup", [0.1, 0.5, 0.8])
@pytest.mark.parametrize("namespace", [FULL, WINDOW], ids=["full", "window"])
def test_a_slower_l2_hardly_delays_the_first_token_and_is_not_called_failing(
    throttled, tokens_per_s, speedup, namespace
):
    lookup = (l2 := throttled(tokens_per_s)).look_up(LONG, namespace=namespace)
    l2.run(speedup)
    assert lookup.first_token_s < 1.2 * LONG * CHUNK_TOKENS / tokens_per_s
    assert not l2.health.errors


@pytest.mark.parametrize("well_for_s", [0, 2])
@pytest.mark.parametrize("namespace", [FULL, WINDOW], ids=["full", "window"])
def test_an_l2_that_stops_costs_one_request_half_a_second(throttled, well_for_s, namespace):
    first = (l2 := throttled(10_000)).look_up(LONG, namespace=namespace)
    l2.run(2, well_for_s)
    l2.run(0)
    assert first.waited_s == pytest.approx(well_for_s + 0.5, abs=3 * STEP_S)
    for seed in range(1, 4):
        assert l2.look_up(LONG, seed).waited_s == 0


def test_without_a_prefill_to_race_the_deadline_is_flat(throttled):
    lookup = (l2 := throttled(10_000)).look_up(LONG, racing=False)
    l2.run(2)
    assert lookup.waited_s == pytest.approx(0.5, abs=2 * STEP_S) and 0 < lookup.chunks < 40


def test_what_the_engine_has_itself_is_not_worth_waiting_for(throttled):
    lookup = (l2 := throttled(10_000)).look_up(LONG, own_tokens=90_000)
    l2.run(2)
    assert lookup.waited_s < 0.7


def test_a_short_lookup_does_not_wait_behind_a_long_one(throttled):
    long = (l2 := throttled(10_000)).look_up(LONG)
    l2.run(2, 1)
    short = l2.look_up(4, seed=1)
    l2.run(2)
    assert (long.chunks, short.chunks) == (LONG, 4) and short.waited_s < 0.3


@pytest.mark.parametrize(
    ("sessions", "seeds", "speedup", "all_arrive"),
    [
        pytest.param([1] * 4, range(4), 2, True, id="one engine would compute them in turn"),
        pytest.param(range(4), range(4), 2, False, id="four engines would compute them at once"),
        pytest.param([1] * 4, [0] * 4, 0.5, False, id="one prompt would be computed once"),
    ],
)
def test_lookups_at_once_race_the_prefills_that_they_stand_for(
    throttled, sessions, seeds, speedup, all_arrive
):
    l2 = throttled(10_000)
    lookups = [l2.look_up(200, *each) for each in zip(seeds, sessions, strict=True)]
    l2.run(speedup)
    assert all(each.chunks == 200 for each in lookups) == all_arrive


def test_a_hybrid_model_keeps_most_of_a_hit_whose_l2_slows_down(throttled):
    lookup = (l2 := throttled(10_000)).look_up(LONG, namespace=WINDOW)
    l2.run(2, 2)
    l2.run(0.5)
    assert 150 < lookup.chunks < LONG


@pytest.mark.parametrize(("namespace", "chunks"), [(FULL, 100), (WINDOW, 98)])
def test_a_hit_that_l1_cannot_hold_is_cut_short_and_says_so_once(
    throttled, caplog, namespace, chunks
):
    l2 = throttled(10_000, pool_bytes=100 * entry_bytes(ATTENTION))
    for _ in range(2):
        lookup = l2.look_up(LONG, namespace=namespace)
        l2.run(2)
        assert lookup.chunks == chunks
    (warning,) = caplog.messages
    assert f"{chunks * CHUNK_TOKENS} of 100096 tokens" in warning and "--l1-size-gb" in warning


def test_a_hit_that_others_leave_no_room_for_says_so(throttled, caplog):
    l2 = throttled(10_000, pool_bytes=100 * entry_bytes(ATTENTION))
    for number in range(70):
        l2.cache.admit(number.to_bytes(31), ATTENTION, None)  # which leases it
    lookup = l2.look_up(50)
    l2.run(2)
    assert lookup.chunks == 30 and "cut short at 7680 of 12800" in caplog.text
