"""Why lookups miss, and what LRU would hit in a pool of another size. No I/O.

LRU holds a chunk for as long as what has been used since then fits in the pool. So one order of
use answers for every size. Messages are worked through in batches, which takes half the time.
"""

import bisect
import functools
import heapq
import itertools
from collections.abc import Callable, Sequence

from kvshm.server.cache.cache import Cache, entry_bytes
from kvshm.server.cache.keys import entry_key, key_prefixes
from kvshm.server.cache.runs import BASE_BYTES, BYTES_PER_ENTRY, Path, Run
from kvshm.server.config import Config
from kvshm.server.status.prefix_history import PrefixHistory
from kvshm.transport.protocol.messages import KEY_BYTES, Lookup, Namespace, Store

MULTIPLES = 0.5, 1, 2, 4, 8  # of the pool
REASONS = "incomplete", "evicted", "cleared", "new"  # in their order along a prompt
_MAX_CLEARED = 4096
_BACKLOG = 256  # messages, where a long one counts as several


class MissAnalysis:
    """Gives each missed token a reason, and each token the least pool size that would hit it."""

    def __init__(self, config: Config, cache: Cache) -> None:
        self.sizes = [int(multiple * config.pool_bytes) for multiple in MULTIPLES]
        self._missed_tokens = dict.fromkeys(REASONS, 0)
        self._entries, self._has_l2 = cache.index.entries, config.l2_url is not None
        self._history = PrefixHistory()
        self._most_entries = 0  # so far: a bound that shrank would have much to forget at once
        self._gained_tokens = [0] * (len(MULTIPLES) + 1)  # by the least size that would hit them
        self._cleared_at: dict[bytes, int] = {}  # by namespace, or b"" for all
        self._backlog: list[Callable[[], None]] = []
        self._backlog_weight = 0

    def hit_tokens(self) -> list[int]:
        """The tokens that LRU would have hit, for each of `sizes`."""
        self.catch_up()
        return list(itertools.accumulate(self._gained_tokens[:-1]))

    def missed_tokens(self) -> dict[str, int]:
        self.catch_up()
        return dict(self._missed_tokens)

    def looked_up(self, lookup: Lookup, prefixes: tuple[bytes, ...], hit: int) -> None:
        present = hit
        if hit * KEY_BYTES < len(lookup.keys):
            present = max(self._present(prefix, lookup.keys, hit) for prefix in prefixes)
        self._put_off(functools.partial(self._look_up, lookup, prefixes[0], hit, present), lookup)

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

    def _put_off(self, work: Callable[[], None], message: Lookup | Store) -> None:
        self._backlog.append(work)
        self._backlog_weight += 1 + len(message.keys) // 4096
        if self._backlog_weight >= _BACKLOG:
            self.catch_up()

    def _store(self, store: Store) -> None:
        key_prefix = key_prefixes(store.namespace)[0]
        path = self._history.runs.walk(key_prefix, store.keys)
        self._history.use(key_prefix, store.keys, path, _chunk_bytes(store, path))

    def _look_up(self, lookup: Lookup, key_prefix: bytes, hit: int, present: int) -> None:
        path = self._history.runs.walk(key_prefix, lookup.keys)
        if not lookup.repeated:
            self._count(lookup, path, hit, present)
        if hit:  # the rest counts as used once it is stored
            chunk_bytes = path[-1][0].chunk_bytes if path else _full_bytes(lookup.namespace)
            self._history.use(key_prefix, lookup.keys[: hit * KEY_BYTES], path, chunk_bytes)

    def _count(self, lookup: Lookup, path: Path[Run], hit: int, present: int) -> None:
        """Count one lookup. Its first `present` chunks have entries, and `hit` of them were hit."""
        tokens, asked = lookup.namespace.chunk_tokens, len(lookup.keys) // KEY_BYTES
        cleared_at = known = 0
        marks = self._cleared_at
        if path and marks:
            cleared_at = max(marks.get(b"", 0), marks.get(path[0][0].key_prefix[:-1], 0))
        for run, end in path:
            if run.number >= cleared_at:
                self._count_hits(run, end - run.start, tokens)
                known = end
        if hit > known and not self._has_l2:  # from a kept pool, or too old for this record
            self._gained_tokens[MULTIPLES.index(1)] += (hit - known) * tokens
        if hit < asked:
            ends = present, known, path[-1][1] if path else 0, asked
            for reason, end in zip(REASONS, ends, strict=True):
                if end > hit:
                    self._missed_tokens[reason] += (end - hit) * tokens
                    hit = end

    def _count_hits(self, run: Run, chunks: int, tokens: int) -> None:
        """Credit each of a run's first chunks to the smallest pool that would still hold it."""
        used_bytes = self._history.bytes_since(run)
        while chunks:
            size = bisect.bisect_left(self.sizes, used_bytes + run.chunk_bytes)
            fitting = chunks
            if size < len(self.sizes):
                fitting = min(chunks, (self.sizes[size] - used_bytes) // run.chunk_bytes)
            self._gained_tokens[size] += fitting * tokens
            used_bytes, chunks = used_bytes + fitting * run.chunk_bytes, chunks - fitting

    def _present(self, key_prefix: bytes, keys: bytes, chunk: int) -> int:
        """Up to which chunk a group has entries from this one on, whole or not."""
        while chunk * KEY_BYTES < len(keys) and entry_key(key_prefix, keys, chunk) in self._entries:
            chunk += 1
        return chunk


def _full_bytes(namespace: Namespace) -> int:
    return max(1, sum(map(entry_bytes, namespace.groups)))


def _chunk_bytes(store: Store, path: Path[Run]) -> int:
    """The mean size of a store's chunks, as a window or a state may be stored for only some."""
    first = min([path[-1][1] if path else 0, *(chunks[0] for chunks in store.chunks if chunks)])
    span = max(1, len(store.keys) // KEY_BYTES - first)
    sizes = (
        entry_bytes(group) * (len(chunks) if group.window_chunks else span)
        for group, chunks in zip(store.namespace.groups, store.chunks, strict=True)
    )
    return max(1, sum(sizes) // span)
