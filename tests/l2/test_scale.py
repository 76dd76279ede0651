"""Long prompts. Work is counted, not timed: the test runs each task, and a read takes a second."""

import collections
import functools
import math
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
import pytest

from kvshm.server.cache.keys import entry_key, key_prefixes
from kvshm.server.l2 import reader, writer
from kvshm.server.l2.directory import Directory
from kvshm.server.l2.health import Health
from kvshm.server.l2.objects import HEADER_BYTES, name_of
from kvshm.transport.protocol.messages import Group, Namespace, Store
from tests.support import caches
from tests.unit.test_cache import at_once, cache_of

POOL_BYTES = 1 << 20
ATTENTION = Group(1, 0, (64,))
FULL = Namespace(b"full", 1, (ATTENTION,))
WINDOW = Namespace(b"window", 1, (ATTENTION, Group(1, 4, (64,))))
RECURRENT = Namespace(b"recurrent", 1, (ATTENTION, Group(1, 1, (64,)), Group(1, 1, (64,))))


class _AtOnce:
    def __init__(self, threads, name):
        pass

    def submit(self, work):
        (future := Future()).set_result(work())
        return future


class _Counting(Directory):
    touches = reads = 0

    def refresh(self, names):
        self.touches += len(names)
        super().refresh(names)

    def open(self, name):
        self.reads += 1
        return super().open(name)


class Rig:
    def __init__(self, folder, capacity_bytes=math.inf, deadline_s=100):
        self.cache, self.folder, self.now_s = cache_of(0), folder, 0
        self.cache.index.arena.grow(POOL_BYTES)
        self.l2, self._posted = _Counting(folder, capacity_bytes), collections.deque()
        pool = SimpleNamespace(array=np.zeros(POOL_BYTES, np.uint8))
        l1 = SimpleNamespace(pool=pool, capacity_bytes=POOL_BYTES)
        shared = self.l2, Health(), self.cache
        self.writer = writer.Writer(*shared, pool.array, self.clock)
        self.reader = reader.Reader(*shared, l1, self._posted.append, deadline_s, self.clock)

    def clock(self):
        return self.now_s + self.l2.reads

    def store(self, namespace, keys, piece=None, windows_every=1):
        chunks = len(keys) // 16
        for start in range(0, chunks, piece or chunks):
            end = start + (piece or chunks)
            offers = [
                [
                    c
                    for c in range(start, end)
                    if not g.window_chunks or (c + 1) % windows_every == 0
                ]
                for g in namespace.groups
            ]
            lease = at_once(self.cache.reserve(Store(namespace, keys[: end * 16], offers, end), 0))
            at_once(self.cache.commit(lease))
            fresh = dict(zip(lease.entries, (c for row in lease.chunks for c in row), strict=True))
            self.writer.offer(namespace, keys[: end * 16], fresh)

    def hits(self, namespace, *prompts):
        """Of lookups that begin together, with L1 empty."""
        found = {}

        def answer(keys, gained):
            found[keys] = self.cache.lookup(namespace, keys)

        caches.clear(self.cache)
        for keys in prompts:
            self.reader.fetch(namespace, keys, functools.partial(answer, keys))
        while self._posted:
            self._posted.popleft()()
        return [found[keys] for keys in prompts]


@pytest.fixture
def rig(tmp_path, monkeypatch):
    for module in reader, writer:
        monkeypatch.setattr(module, "Workers", _AtOnce)
    return functools.partial(Rig, tmp_path)


def prompt(seed, chunks):
    return np.random.default_rng(seed).bytes(16 * chunks)


@pytest.mark.parametrize("ending", ["period", "exit"])
def test_a_prompt_in_pieces_takes_linear_work_and_ends_up_tail_first(rig, ending):
    it, keys = rig(), prompt(0, 256)
    it.store(FULL, keys, piece=4)
    if ending == "period":
        it.now_s += writer.PASS_PERIOD_S
        it.writer.tick()
    it.writer.flush(10) if ending == "exit" else it.writer.collect()
    assert (it.writer.written, it.writer.dropped) == (256, 0)
    assert it.l2.touches < 4 * 256
    paths = [it.folder / name_of(entry_key(key_prefixes(FULL)[0], keys, c)) for c in range(256)]
    assert paths == sorted(paths, key=lambda path: -path.stat().st_mtime_ns)


def test_pieces_longer_than_l2_keep_their_head(rig):
    it, keys = rig(capacity_bytes=50 * (HEADER_BYTES + 64)), prompt(0, 80)
    it.store(FULL, keys, piece=4)
    assert it.hits(FULL, keys) == [50]


def test_a_short_fetch_does_not_wait_for_long_ones(rig):
    it, prompts = rig(), [prompt(0, 150), prompt(1, 150), prompt(2, 8)]
    for keys in prompts:
        it.store(FULL, keys)
    first, second, short = it.hits(FULL, *prompts)
    assert short == 8 and min(first, second) >= 35


@pytest.mark.parametrize(("namespace", "windows_every"), [(WINDOW, 1), (RECURRENT, 10)])
def test_a_fetch_that_meets_its_deadline_gives_a_hybrid_model_a_hit(rig, namespace, windows_every):
    it, keys = rig(), prompt(0, 200)
    it.store(namespace, keys, windows_every=windows_every)
    (hit,) = it.hits(namespace, keys)
    assert 60 <= hit < 100 and hit % windows_every == 0
