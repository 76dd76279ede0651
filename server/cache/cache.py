"""What a hit is, and how stores and loads lease their entries. No I/O.

    store:  reserve -> (the copy) -> commit, or release to abandon
    load:   find    -> (the copy) -> release

The first rank to store an entry reserves room for every shard; the entry is visible once each
shard is committed. One that some rank never completes just ages out, or a later store finishes it.
"""

import functools
import heapq
import itertools
import time
from collections.abc import Callable, Iterable, Sequence, Sized
from dataclasses import dataclass, field

from msgspec.structs import astuple

from kvshm.server.cache.eviction import policy_named
from kvshm.server.cache.eviction.retention import Retaining
from kvshm.server.cache.index import Entry, Index, Stage, Table, Use
from kvshm.server.cache.keys import entry_key, key_prefixes
from kvshm.shm_layout import arena
from kvshm.shm_layout.errors import Error
from kvshm.transport.copy.plan import Direction
from kvshm.transport.protocol.messages import (
    KEY_BYTES,
    MAX_ENTRIES,
    Group,
    Namespace,
    Retention,
    Retrieve,
    Store,
)

_JOIN_PARTS = 4096


@dataclass(slots=True)
class Lease:
    direction: Direction
    shard: int
    chunk_tokens: int
    chunks: list[list[int]]  # by group
    entries: list[Entry] = field(default_factory=list)  # in the same order
    extents: bytes = b""  # of that shard of each, in the same order
    size_bytes: int = 0
    headless: bool = False  # of a store that got nothing, as no hit could reach what it offers

    @property
    def tokens(self) -> int:
        return len(set().union(*self.chunks)) * self.chunk_tokens


class Cache:
    def __init__(
        self, eviction_policy: str = "LRU", clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.index = Index(policy_named(eviction_policy))
        self._clock = clock
        self._retaining: Retaining | None = None  # until someone asks, it costs nothing
        self.on_retention: Callable[[str, float, list[Entry]], None] = lambda *_: None
        self.stored_entries = 0
        self.unfit_entries = 0
        self._admitted: set[Entry] = set()

    def lookup(self, namespace: Namespace, keys: bytes, repeated: bool = False) -> int:
        """The longest prefix, in chunks, at whose end every group can resume."""
        table = self.table(namespace, keys)
        self._use(Stage.LOOKUP, repeated, namespace, keys, table)
        return hit_chunks(namespace, table)

    def find(self, retrieve: Retrieve, rank: int) -> tuple[int, Lease]:
        namespace = retrieve.namespace
        _check_per_group(namespace, retrieve.skip_blocks)
        table = self.table(namespace, retrieve.keys)
        self._use(Stage.LOAD, rank > 0, namespace, retrieve.keys, table)
        hit = hit_chunks(namespace, table)
        lease = Lease(Direction.LOAD, rank // namespace.replicas, namespace.chunk_tokens, [])
        extents = []
        for group, row, skip in zip(namespace.groups, table, retrieve.skip_blocks, strict=True):
            skip_entries, skip_blocks = divmod(skip, group.entry_blocks)
            lease.chunks.append(list(group.needed_chunks(hit)[skip_entries:]))
            start, end = shard_span(group, lease.shard)
            if entries := [entry for chunk in lease.chunks[-1] if (entry := row[chunk])]:
                skip_bytes = skip_blocks * group.block_bytes[rank]
                shards = _shard_extents(group, lease.shard, entries)
                if skip_bytes:
                    shards[0] = arena.cut(shards[0], skip_bytes, end - start)
                extents += shards
                lease.entries += entries
                lease.size_bytes += (end - start) * len(entries) - skip_bytes
        for entry in lease.entries:
            self.index.lease(entry)
        lease.extents = _joined(extents)
        return hit, lease

    def reserve(self, store: Store, rank: int) -> tuple[Lease, int]:
        """Lease the offered shards that nobody has or is writing. Also: how many did not fit."""
        _check_store(store)
        namespace = store.namespace
        table = self.table(namespace, store.keys)
        if self._admitted:  # the client has these bytes now, and L2 may never deliver them
            for row, chunks in zip(table, store.chunks, strict=True):
                for entry in self._admitted.intersection(row[chunk] for chunk in chunks):
                    self.index.drop(entry)
            table = self.table(namespace, store.keys)
        lease = Lease(Direction.STORE, rank // namespace.replicas, namespace.chunk_tokens, [])
        lease.headless = _lacks_head(store, table)
        offers = [[] for _ in table] if lease.headless else store.chunks
        # Making room for a prefix must not cost it its own head.
        own = [entry for row in table for entry in row if entry]
        for entry in own:
            self.index.lease(entry)
        granted, unfit = self._claim(namespace, store.keys, offers, lease.shard, table)
        for entry in own:
            self.index.unlease(entry)
        self._use(Stage.STORE, rank > 0, namespace, store.keys, table, store.prompt_len)
        self.unfit_entries += unfit
        self.retain_all(namespace, store.keys, store.retentions)

        extents: list[bytes] = []
        for group, chunks, row in zip(namespace.groups, granted, table, strict=True):
            claimed = [new for chunk in chunks if (new := row[chunk])]
            start, end = shard_span(group, lease.shard)
            lease.chunks.append(chunks)
            lease.entries += claimed
            lease.size_bytes += (end - start) * len(claimed)
            extents += _shard_extents(group, lease.shard, claimed)
        lease.extents = _joined(extents)
        return lease, unfit

    def commit(self, lease: Lease) -> int:
        """Return the chunks written, less any that were cleared or orphaned during the copy."""
        written = set()
        for chunk, entry in zip(itertools.chain(*lease.chunks), lease.entries, strict=True):
            self.stored_entries += self.index.fill(entry, 1 << lease.shard)
            if entry.key:
                written.add(chunk)
            self.index.unlease(entry)
        return len(written)

    def release(self, lease: Lease) -> None:
        for entry in lease.entries:
            if lease.direction is Direction.STORE:
                self.index.drop(entry)
            self.index.unlease(entry)

    def retain(self, namespace: Namespace, keys: bytes, seconds: float, name: str) -> int:
        """Evict what L1 now has of a prefix last, for `seconds`. Returns how many entries that is.

        Under a name that is in use, this adds to that retention and never shortens it.
        """
        entries = _tail_first(self.table(namespace, keys))
        self.retain_entries(entries, seconds, name)
        return len(entries)

    def retain_entries(self, entries: list[Entry], seconds: float, name: str) -> None:
        if not self._retaining:
            self._retaining = Retaining(self.index.policy, self._clock)
            self._retaining.on_change = self.on_retention
            self.index.replace_policy(self._retaining)
        self._retaining.retain(entries, seconds, name)

    def retain_all(self, namespace: Namespace, keys: bytes, retentions: list[Retention]) -> None:
        for seconds, name in map(astuple, retentions if keys else ()):
            unnamed = key_prefixes(namespace)[0] + keys[-KEY_BYTES:]
            self.retain(namespace, keys, seconds, name or unnamed.hex())

    def release_retained(self, name: str) -> None:
        """A name that has ended, or never was, is no error."""
        if self._retaining:
            self._retaining.release(name)

    def admit(self, key: bytes, group: Group, parent_key: bytes | None) -> Entry | None:
        """Lease a new entry whose every shard the server itself will fill, and then `settle`."""
        parent = self.index.entries.get(parent_key) if parent_key else None
        if parent_key and not parent:
            return None
        if parent:
            self.index.lease(parent)
        if entry := self.index.add(key, entry_bytes(group), len(group.shard_block_bytes), parent):
            entry.writing_ranks = entry.missing_ranks
            self.index.lease(entry)
            self.index.use([entry])
            self._admitted.add(entry)
        if parent:
            self.index.unlease(parent)
        return entry

    def settle(self, entry: Entry, filled: bool) -> bool:
        """Return whether the entry has become visible."""
        self._admitted.remove(entry)
        if not filled:
            self.index.drop(entry)
        published = self.index.fill(entry, entry.missing_ranks)
        self.index.unlease(entry)
        return published

    def table(self, namespace: Namespace, keys: bytes) -> Table:
        """The entries of a prefix. To look at them is no use of them."""
        if len(keys) % KEY_BYTES:
            raise Error(f"keys must be {KEY_BYTES} bytes each")
        if len(keys) // KEY_BYTES * len(namespace.groups) > MAX_ENTRIES:
            raise Error(f"a request names over {MAX_ENTRIES} entries; raise --chunk-size")
        return [self.index.entries.row(prefix, keys) for prefix in key_prefixes(namespace)]

    def refreshed(self, namespace: Namespace, keys: bytes) -> Table:
        """The entries of a prefix, which the server is about to use itself."""
        table = self.table(namespace, keys)
        self.index.use(_tail_first(table))
        return table

    def _use(
        self,
        stage: Stage,
        repeated: bool,
        namespace: Namespace,
        keys: bytes,
        table: Table,
        prompt_tokens: int = 0,
    ) -> None:
        if keys:
            chunks = max(len(keys) // KEY_BYTES, prompt_tokens // namespace.chunk_tokens)
            use = Use(stage, repeated, key_prefixes(namespace)[0], keys, chunks, table)
            self.index.use(_tail_first(table), use)

    def _claim(
        self, namespace: Namespace, keys: bytes, offers: list[list[int]], shard: int, table: Table
    ) -> tuple[list[list[int]], int]:
        groups = namespace.groups
        prefixes, sizes = key_prefixes(namespace), [entry_bytes(group) for group in groups]
        granted: list[list[int]] = [[] for _ in groups]
        unfit = 0
        in_order = (zip(sorted(cs), itertools.repeat(n)) for n, cs in enumerate(offers))
        for chunk, number in heapq.merge(*in_order):
            group, row = groups[number], table[number]
            if not (entry := row[chunk]):
                if unfit:
                    unfit += 1
                    continue
                has_parent = chunk > 0 and not group.window_chunks
                if has_parent and not row[chunk - 1]:
                    continue  # nobody could ever hit it
                key = entry_key(prefixes[number], keys, chunk)
                if key in self.index.entries:
                    continue  # keys that are not a chain
                parent = row[chunk - 1] if has_parent else None
                entry = self.index.add(key, sizes[number], len(group.shard_block_bytes), parent)
                if not entry:
                    unfit = 1
                    continue
                row[chunk] = entry
            if (entry.missing_ranks & ~entry.writing_ranks) >> shard & 1:
                entry.writing_ranks |= 1 << shard
                self.index.lease(entry)
                granted[number].append(chunk)
        return granted, unfit


def _joined(parts: list[bytes]) -> bytes:
    """In steps: one join of a long request's would keep every other thread out for 60 ms."""
    if len(parts) > _JOIN_PARTS:
        parts = [b"".join(parts[at : at + _JOIN_PARTS]) for at in range(0, len(parts), _JOIN_PARTS)]
    return b"".join(parts)


def _tail_first(table: Table) -> list[Entry]:
    by_chunk = table[0] if len(table) == 1 else list(itertools.chain(*zip(*table, strict=True)))
    return list(filter(None, reversed(by_chunk)))


@functools.lru_cache(256)
def entry_bytes(group: Group) -> int:
    return sum(arena.aligned(size * group.entry_blocks) for size in group.shard_block_bytes)


@functools.lru_cache(256)
def shard_span(group: Group, shard: int) -> tuple[int, int]:
    sizes = [size * group.entry_blocks for size in group.shard_block_bytes]
    start = sum(map(arena.aligned, sizes[:shard]))
    return start, start + sizes[shard]


def _shard_extents(group: Group, shard: int, entries: Iterable[Entry]) -> list[bytes]:
    start, end = shard_span(group, shard)
    if end - start == entry_bytes(group):
        return [entry.extents for entry in entries]
    return [arena.cut(entry.extents, start, end) for entry in entries]


def resume_point(groups: Sequence[Group], limit: int, has: Callable[[int, int], bool]) -> int:
    """The longest hit, up to `limit`, that has the windows of all groups: `has(group, chunk)`."""
    windowed = [(number, group) for number, group in enumerate(groups) if group.window_chunks]
    while True:
        gaps = (c for n, g in windowed for c in g.needed_chunks(limit) if not has(n, c))
        if (gap := next(gaps, None)) is None:
            return limit
        limit = gap


def is_whole(entry: Entry | None) -> bool:
    return entry is not None and not entry.missing_ranks


def hit_chunks(namespace: Namespace, table: Table) -> int:
    hit = len(table[0])
    for group, row in zip(namespace.groups, table, strict=True):
        if not group.window_chunks:
            gaps = (chunk for chunk in range(hit) if not (e := row[chunk]) or e.missing_ranks)
            hit = next(gaps, hit)
    return resume_point(namespace.groups, hit, lambda number, chunk: is_whole(table[number][chunk]))


def _lacks_head(store: Store, table: Table) -> bool:
    """Whether a full-attention group lacks the chunk before the first that the store offers."""
    return any(
        chunks and not group.window_chunks and (first := min(chunks)) and not row[first - 1]
        for group, chunks, row in zip(store.namespace.groups, store.chunks, table, strict=True)
    )


def _check_per_group(namespace: Namespace, values: Sized) -> None:
    if len(values) != len(namespace.groups):
        raise Error(f"give a value for each of the {len(namespace.groups)} cache groups")


def _check_store(store: Store) -> None:
    _check_per_group(store.namespace, store.chunks)
    chunks = len(store.keys) // KEY_BYTES
    if any(chunk >= chunks for offered in store.chunks for chunk in offered):
        raise Error("a store offers a chunk that it has no key for")
    if not all(map(entry_bytes, store.namespace.groups)):
        raise Error("a cache group has no bytes on any rank; leave it out of the namespace")
    end = chunks * store.namespace.chunk_tokens
    if end > store.prompt_len and not store.save_decode_cache:
        raise Error(
            f"a store to token {end} goes past its prompt of {store.prompt_len} tokens; "
            "end it at the prompt, or set save_decode_cache"
        )
