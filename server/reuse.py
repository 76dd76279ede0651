"""Why lookups miss, and what LRU would hit in a pool of another size. No I/O.

LRU holds a chunk for as long as what has been used since then fits in the pool. So one order of
use answers for every size. As in eviction/history.py, each key belongs to the last prompt that
named it, and a walk takes a step for each run of keys, not for each chunk.
"""

import bisect
import heapq
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from kvshm.server.cache import Cache, entry_bytes
from kvshm.server.config import Config
from kvshm.server.eviction.history import BASE_BYTES, BYTES_PER_ENTRY, shared_chunks
from kvshm.server.keys import entry_key, key_prefixes
from kvshm.transport.messages import KEY_BYTES, Lookup, Namespace, Store

MULTIPLES = 0.5, 1, 2, 4, 8  # of the pool
REASONS = "incomplete", "evicted", "cleared", "new"  # in their order along a prompt
_PAGE = 128  # uses that are summed, and forgotten, together
_MAX_PAGES = 1024
_MAX_CLEARED = 4096
_RUN_BYTES = 320  # beside its keys


@dataclass(slots=True, eq=False)
class _Run:
    number: int  # of its use
    key_prefix: bytes
    keys: bytes  # what no later use has taken
    chunk_bytes: int
    start: int = 0  # the chunk at which its keys start


_Path = list[tuple[_Run, int]]  # the runs that some keys pass through, and up to which chunk


class _Order:
    """Runs of keys, in their order of use."""

    def __init__(self) -> None:
        self.next_number = 0
        self.size_bytes = 0  # of this record itself
        self._by_first_key: dict[bytes, _Run] = {}
        self._runs: list[_Run | None] = []  # oldest first
        self._run_bytes: list[int] = []  # what each stands for in a pool
        self._page_bytes: list[int] = []

    def walk(self, key_prefix: bytes, keys: bytes) -> _Path:
        path, chunk = [], 0
        while run := self._by_first_key.get(entry_key(key_prefix, keys, chunk)):
            if run.start != chunk:
                break  # keys that are not a chain
            chunk += shared_chunks(run.keys, keys, chunk)
            path.append((run, chunk))
        return path

    def bytes_since(self, run: _Run) -> int:
        at = run.number - self.next_number + len(self._runs)
        page = at // _PAGE + 1
        return sum(self._run_bytes[at + 1 : page * _PAGE]) + sum(self._page_bytes[page:])

    def use(self, key_prefix: bytes, keys: bytes, path: _Path, chunk_bytes: int) -> None:
        """`path` may go further than `keys`."""
        chunks = len(keys) // KEY_BYTES
        for run, end in path:
            if run.start < chunks:
                self._cut(run, min(end, chunks) - run.start)
        if not len(self._runs) % _PAGE:
            self._page_bytes.append(0)
        run = _Run(self.next_number, key_prefix, keys, chunk_bytes)
        self.next_number += 1
        self._runs.append(run)
        self._run_bytes.append(chunks * chunk_bytes)
        self._page_bytes[-1] += chunks * chunk_bytes
        self._by_first_key[key_prefix + keys[:KEY_BYTES]] = run
        self.size_bytes += _RUN_BYTES + len(keys)

    def trim(self, most_bytes: int) -> None:
        if len(self._page_bytes) > _MAX_PAGES:
            self._forget_page()
        while self.size_bytes > most_bytes:
            self._forget_page()

    def _forget_page(self) -> None:
        for run in filter(None, self._runs[:_PAGE]):
            self._cut(run, len(run.keys) // KEY_BYTES)
        del self._runs[:_PAGE], self._run_bytes[:_PAGE], self._page_bytes[0]

    def _cut(self, run: _Run, chunks: int) -> None:
        """Take away the head of a run, or all of it."""
        at = run.number - self.next_number + len(self._runs)
        self._run_bytes[at] -= chunks * run.chunk_bytes
        self._page_bytes[at // _PAGE] -= chunks * run.chunk_bytes
        self._by_first_key.pop(run.key_prefix + run.keys[:KEY_BYTES], None)
        self.size_bytes -= chunks * KEY_BYTES
        run.keys, run.start = run.keys[chunks * KEY_BYTES :], run.start + chunks
        if run.keys:
            self._by_first_key[run.key_prefix + run.keys[:KEY_BYTES]] = run
        else:
            self._runs[at] = None
            self.size_bytes -= _RUN_BYTES


class Reuse:
    def __init__(self, config: Config, cache: Cache) -> None:
        self.sizes = [int(multiple * config.pool_bytes) for multiple in MULTIPLES]
        self.missed_tokens = dict.fromkeys(REASONS, 0)
        self._entries, self._has_l2 = cache.index.entries, config.l2_url is not None
        self._order = _Order()
        self._gained_tokens = [0] * (len(MULTIPLES) + 1)  # by the least size that would hit them
        self._cleared_at: dict[bytes, int] = {}  # by namespace, or b"" for all

    def hit_tokens(self) -> list[int]:
        """For each size."""
        return list(itertools.accumulate(self._gained_tokens[:-1]))

    def looked_up(self, lookup: Lookup, prefixes: tuple[bytes, ...], hit: int) -> None:
        path = self._order.walk(prefixes[0], lookup.keys)
        if not lookup.repeated:
            self._count(lookup, prefixes, path, hit)
        if hit:  # the rest counts as used once it is stored
            chunk_bytes = path[-1][0].chunk_bytes if path else _full_bytes(lookup.namespace)
            self._use(prefixes[0], lookup.keys[: hit * KEY_BYTES], path, chunk_bytes)

    def stored(self, store: Store) -> None:
        if store.keys:
            key_prefix = key_prefixes(store.namespace)[0]
            path = self._order.walk(key_prefix, store.keys)
            self._use(key_prefix, store.keys, path, _chunk_bytes(store, path))

    def cleared(self, namespaces: Sequence[bytes]) -> None:
        marks = self._cleared_at | dict.fromkeys(namespaces, self._order.next_number)
        self._cleared_at = dict(heapq.nlargest(_MAX_CLEARED, marks.items(), lambda item: item[1]))

    def _use(self, key_prefix: bytes, keys: bytes, path: _Path, chunk_bytes: int) -> None:
        self._order.use(key_prefix, keys, path, chunk_bytes)
        self._order.trim(BASE_BYTES + BYTES_PER_ENTRY * len(self._entries))

    def _count(self, lookup: Lookup, prefixes: tuple[bytes, ...], path: _Path, hit: int) -> None:
        tokens, asked = lookup.namespace.chunk_tokens, len(lookup.keys) // KEY_BYTES
        cleared_at = known = 0
        if marks := self._cleared_at:
            cleared_at = max(marks.get(b"", 0), marks.get(prefixes[0][:-1], 0))
        for run, end in path:
            if run.number >= cleared_at:
                self._count_hits(run, end - run.start, tokens)
                known = end
        if hit > known and not self._has_l2:  # from a kept pool, or too old for this record
            self._gained_tokens[MULTIPLES.index(1)] += (hit - known) * tokens
        if hit < asked:
            present = max(self._present(prefix, lookup.keys, hit) for prefix in prefixes)
            ends = present, known, path[-1][1] if path else 0, asked
            for reason, end in zip(REASONS, ends, strict=True):
                if end > hit:
                    self.missed_tokens[reason] += (end - hit) * tokens
                    hit = end

    def _count_hits(self, run: _Run, chunks: int, tokens: int) -> None:
        used_bytes = self._order.bytes_since(run)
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


def _chunk_bytes(store: Store, path: _Path) -> int:
    """On average: a window or a recurrent state may be stored for only some of the chunks."""
    first = min([path[-1][1] if path else 0, *(chunks[0] for chunks in store.chunks if chunks)])
    span = max(1, len(store.keys) // KEY_BYTES - first)
    sizes = (
        entry_bytes(group) * (len(chunks) if group.window_chunks else span)
        for group, chunks in zip(store.namespace.groups, store.chunks, strict=True)
    )
    return max(1, sum(sizes) // span)
