"""Why lookups miss, and what LRU would hit in a pool of another size. No I/O.

LRU holds a chunk for as long as what has been used since then fits in the pool. So one order of
use answers for every size. Messages are worked through in batches, which takes half the time.

A token that an engine's own cache serves is loaded from no pool, and to miss it costs nothing. So
those two counts wait until the engine has told of its own hit (`own_hits.py`).
"""

import bisect
import collections
import functools
import heapq
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kvshm.server.cache.cache import Cache, entry_bytes
from kvshm.server.cache.keys import entry_key, key_prefixes
from kvshm.server.cache.runs import BASE_BYTES, BYTES_PER_ENTRY, Path, Run
from kvshm.server.config import Config
from kvshm.server.status.own_hits import OwnHits
from kvshm.server.status.prefix_history import PrefixHistory
from kvshm.transport.protocol.messages import KEY_BYTES, Lookup, Namespace, Store

MULTIPLES = 0.5, 1, 2, 4, 8  # of the pool
REASONS = "own", "incomplete", "evicted", "cleared", "held", "new"  # in their order along a prompt
_ALWAYS_SHOWN = "incomplete", "evicted", "cleared", "new"  # the others arise only with some engines
_MAX_CLEARED = 4096
_BACKLOG = 256  # messages, where a long one counts as several


class _Verdict(NamedTuple):
    """What the server alone can say of a lookup, in tokens from the start of its prompt."""

    hit: int
    hit_by_size: list[int]
    reason_ends: list[int]  # how far each reason but `own` reaches. The last is the lookup's end


class MissAnalysis:
    """Gives each missed token a reason, and each token the least pool size that would hit it."""

    def __init__(self, config: Config, cache: Cache) -> None:
        self.sizes = [int(multiple * config.pool_bytes) for multiple in MULTIPLES]
        self._missed_tokens = collections.Counter(dict.fromkeys(_ALWAYS_SHOWN, 0))
        self.own_hits = OwnHits(self._settle)
        self._entries, self._has_l2 = cache.index.entries, config.l2_url is not None
        self._history = PrefixHistory()
        self._held = PrefixHistory()  # the prompts of engines that store late
        self._most_entries = 0  # so far: a bound that shrank would have much to forget at once
        self._hit_tokens, self._loaded_tokens = [0] * len(MULTIPLES), [0] * len(MULTIPLES)
        self._cleared_at: dict[bytes, int] = {}  # by namespace, or b"" for all
        self._backlog: list[Callable[[], None]] = []
        self._backlog_weight = 0

    def hit_tokens(self) -> list[int]:
        """The tokens that LRU would have hit, for each of `sizes`."""
        self.catch_up()
        return list(self._hit_tokens)

    def loaded_tokens(self) -> list[int]:
        """The part of `hit_tokens` that lay beyond the engines' own hits."""
        self.catch_up()
        return list(self._loaded_tokens)

    def missed_tokens(self) -> dict[str, int]:
        self.catch_up()
        return {it: self._missed_tokens[it] for it in REASONS if it in self._missed_tokens}

    def misses_of(self, lookup: Lookup, hit: int) -> list[tuple[str, int]]:
        """Each reason after a hit, and the chunk before which it ends. Ask before `looked_up`."""
        self.catch_up()
        prefixes = key_prefixes(lookup.namespace)
        path = self._history.runs.walk(prefixes[0], lookup.keys)
        present = max(self._present(prefix, lookup.keys, hit) for prefix in prefixes)
        verdict = self._judge(lookup, prefixes[0], path, hit, present)
        misses = []
        for reason, end_tokens in zip(REASONS[1:], verdict.reason_ends, strict=True):
            if (end := end_tokens // lookup.namespace.chunk_tokens) > hit:
                misses.append((reason, end))
                hit = end
        return misses

    def looked_up(
        self, lookup: Lookup, prefixes: tuple[bytes, ...], hit: int, session: int = 0
    ) -> None:
        present = hit
        if hit * KEY_BYTES < len(lookup.keys):
            present = max(self._present(prefix, lookup.keys, hit) for prefix in prefixes)
        work = functools.partial(self._look_up, session, lookup, prefixes[0], hit, present)
        self._put_off(work, lookup)

    def stored(self, store: Store) -> None:
        if store.keys:
            self._put_off(functools.partial(self._store, store), store)

    def cleared(self, namespaces: Sequence[bytes]) -> None:
        """Note that these namespaces' earlier prompts now miss for a clear, not for eviction."""
        self.catch_up()
        marks = self._cleared_at | dict.fromkeys(namespaces, self._history.next_number)
        self._cleared_at = dict(heapq.nlargest(_MAX_CLEARED, marks.items(), lambda item: item[1]))

    def catch_up(self) -> None:
        """Work through the messages that have been put off."""
        backlog, self._backlog, self._backlog_weight = self._backlog, [], 0
        for work in backlog:
            work()
        self._most_entries = max(self._most_entries, len(self._entries))
        self._history.trim(BASE_BYTES + BYTES_PER_ENTRY * self._most_entries)
        self._held.trim(BASE_BYTES)

    def _put_off(self, work: Callable[[], None], message: Lookup | Store) -> None:
        self._backlog.append(work)
        self._backlog_weight += 1 + len(message.keys) // 4096
        if self._backlog_weight >= _BACKLOG:
            self.catch_up()

    def _store(self, store: Store) -> None:
        key_prefix = key_prefixes(store.namespace)[0]
        path = self._history.runs.walk(key_prefix, store.keys)
        self._history.use(key_prefix, store.keys, path, _chunk_bytes(store, path))

    def _look_up(
        self, session: int, lookup: Lookup, key_prefix: bytes, hit: int, present: int
    ) -> None:
        path = self._history.runs.walk(key_prefix, lookup.keys)
        if not lookup.repeated:
            verdict = self._judge(lookup, key_prefix, path, hit, present)
            self._hit_tokens = list(map(operator.add, self._hit_tokens, verdict.hit_by_size))
            self.own_hits.looked_up(session, lookup.ticket, verdict)
            if lookup.is_held and lookup.keys:
                self._held.use(
                    key_prefix, lookup.keys, self._held.runs.walk(key_prefix, lookup.keys), 0
                )
        if hit:  # the rest counts as used once it is stored
            chunk_bytes = path[-1][0].chunk_bytes if path else _full_bytes(lookup.namespace)
            self._history.use(key_prefix, lookup.keys[: hit * KEY_BYTES], path, chunk_bytes)

    def _judge(
        self, lookup: Lookup, key_prefix: bytes, path: Path[Run], hit: int, present: int
    ) -> _Verdict:
        """A lookup's first `present` chunks have entries, and `hit` of them were hit."""
        tokens, asked = lookup.namespace.chunk_tokens, len(lookup.keys) // KEY_BYTES
        cleared_at = known = 0
        marks = self._cleared_at
        if path and marks:
            cleared_at = max(marks.get(b"", 0), marks.get(key_prefix[:-1], 0))
        gained = [0] * (len(MULTIPLES) + 1)  # chunks, by the least size that would hit them
        for run, end in path:
            if run.number >= cleared_at:
                self._credit(gained, run, end - run.start)
                known = end
        if hit > known and not self._has_l2:  # from a kept pool, or too old for this record
            gained[MULTIPLES.index(1)] += hit - known
        held = self._held.runs.walk(key_prefix, lookup.keys) if hit < asked else []
        ends = present, known, _end_of(path), _end_of(held), asked
        return _Verdict(
            hit * tokens,
            [chunks * tokens for chunks in itertools.accumulate(gained[:-1])],
            [chunks * tokens for chunks in ends],
        )

    def _credit(self, gained: list[int], run: Run, chunks: int) -> None:
        """Credit each of a run's first chunks to the smallest pool that would still hold it."""
        used_bytes = self._history.bytes_since(run)
        while chunks:
            size = bisect.bisect_left(self.sizes, used_bytes + run.chunk_bytes)
            fitting = chunks
            if size < len(self.sizes):
                fitting = min(chunks, (self.sizes[size] - used_bytes) // run.chunk_bytes)
            gained[size] += fitting
            used_bytes, chunks = used_bytes + fitting * run.chunk_bytes, chunks - fitting

    def _settle(self, verdict: _Verdict, own_tokens: int) -> None:
        """Count what depends on the engine's own hit."""
        for size, hit_tokens in enumerate(verdict.hit_by_size):
            self._loaded_tokens[size] += max(0, hit_tokens - own_tokens)
        counted, asked = verdict.hit, verdict.reason_ends[-1]
        for reason, end in zip(
            REASONS, (min(own_tokens, asked), *verdict.reason_ends), strict=True
        ):
            if end > counted:
                self._missed_tokens[reason] += end - counted
                counted = end

    def _present(self, key_prefix: bytes, keys: bytes, chunk: int) -> int:
        """Up to which chunk a group has entries from this one on, whole or not."""
        while chunk * KEY_BYTES < len(keys) and entry_key(key_prefix, keys, chunk) in self._entries:
            chunk += 1
        return chunk


def _end_of(path: Path[Run]) -> int:
    return path[-1][1] if path else 0


def _full_bytes(namespace: Namespace) -> int:
    return max(1, sum(map(entry_bytes, namespace.groups)))


def _chunk_bytes(store: Store, path: Path[Run]) -> int:
    """The mean size of a store's chunks, as a window or a state may be stored for only some."""
    first = min([_end_of(path), *(chunks[0] for chunks in store.chunks if chunks)])
    span = max(1, len(store.keys) // KEY_BYTES - first)
    sizes = (
        entry_bytes(group) * (len(chunks) if group.window_chunks else span)
        for group, chunks in zip(store.namespace.groups, store.chunks, strict=True)
    )
    return max(1, sum(sizes) // span)
