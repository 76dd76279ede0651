"""The cache: what a hit is, and how stores and loads lease their entries. No I/O.

    store:  reserve -> (the copy) -> commit, or release to abandon
    load:   find    -> (the copy) -> release

A request names a prompt by a *namespace* and a chained hash for each chunk. The namespace has one
or more cache groups, and each chunk has an entry in each group. A hit needs all of a full-attention
group's entries from the start, but of a group with a window only the last few.

The first rank to store an entry reserves room for every shard, and the entry is visible once each
shard is committed. One that some rank never completes just ages out, or a later store finishes it.

A store may add or evict a million entries, so `reserve` and `commit` are `Work`, which their caller
runs a part at a time.
"""

import contextlib
import functools
import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, field

from kvshm.server.cache.index import Entry, Index, Policy, Stage, Table, Use, Work
from kvshm.server.cache.keys import entry_key, key_prefixes
from kvshm.shm_layout import arena
from kvshm.shm_layout.errors import Error
from kvshm.transport.copy.plan import Direction
from kvshm.transport.protocol.messages import (
    KEY_BYTES,
    MAX_ENTRIES,
    Group,
    Lookup,
    Namespace,
    Retrieve,
    Store,
)

MAX_ADMISSION_EVICTIONS = 1 << 14  # for one entry from L2, which gets its room in a single step


@dataclass(slots=True)
class Lease:
    """One rank's right to read or write its shard of some entries. Their bytes stay meanwhile."""

    direction: Direction
    shard: int
    chunk_tokens: int
    chunks: list[list[int]]  # by group
    entries: list[Entry] = field(default_factory=list)  # in the same order
    extents: bytes = b""  # of that shard of each, in the same order
    size_bytes: int = 0
    unfit: int = 0  # how many entries of a store found no room
    headless: bool = False  # a store got nothing, as the chunks before those on offer are missing


class Cache:
    """Turns requests, which name whole prompts, into operations on the index's single entries."""

    def __init__(self, make_policy: Callable[[Index], Policy]) -> None:
        self.index = Index(make_policy)
        self.stored_entries = 0
        self.unfit_entries = 0
        self._admitted: set[Entry] = set()  # those that the server itself is filling, from L2

    def lookup(self, namespace: Namespace, keys: bytes, repeated: bool = False) -> int:
        """The longest prefix, in chunks, at whose end every group can resume."""
        table = self.table(namespace, keys)
        self._use(Stage.LOOKUP, repeated, namespace, keys, table)
        return hit_chunks(namespace, table)

    def branch_chunks(self, lookup: Lookup, hit: int) -> int:
        """Where a prompt leaves those that are cached, if a window or a state ends its hit sooner.

        An engine that then stores its state there gives later prompts a longer hit. Else it is 0.
        """
        namespace = lookup.namespace
        if len({bool(group.window_chunks) for group in namespace.groups}) == 1:
            return 0
        after_hit = self.table(namespace, lookup.keys[hit * KEY_BYTES :])
        further = _full_attention_chunks(namespace, after_hit)
        return hit + further if further else 0

    def find(self, retrieve: Retrieve, rank: int) -> tuple[int, Lease]:
        """Return the length of the hit in chunks, and a lease on what a rank must read of it."""
        namespace = retrieve.namespace
        position = namespace.position_of(rank)
        _check_per_group(namespace, retrieve.skip_blocks)
        table = self.table(namespace, retrieve.keys)
        self._use(Stage.LOAD, position > 0, namespace, retrieve.keys, table)
        hit = hit_chunks(namespace, table)
        lease = Lease(Direction.LOAD, position // namespace.replicas, namespace.chunk_tokens, [])
        extents = []
        for group, row, skip in zip(namespace.groups, table, retrieve.skip_blocks, strict=True):
            # The client has the first blocks already, and they may end inside an entry.
            skip_entries, skip_blocks = divmod(skip, group.entry_blocks)
            chunks = list(group.needed_chunks(hit)[skip_entries:])
            lease.chunks.append(chunks)
            entries = list(filter(None, (row[chunk] for chunk in chunks)))
            if not entries:
                continue
            start, end = shard_span(group, lease.shard)
            skip_bytes = skip_blocks * group.block_bytes[position]
            shards = _shard_extents(group, lease.shard, entries)
            if skip_bytes:
                shards[0] = arena.cut(shards[0], skip_bytes, end - start)
            extents += shards
            lease.entries += entries
            lease.size_bytes += (end - start) * len(entries) - skip_bytes
        for entry in lease.entries:
            self.index.lease(entry)
        lease.extents = b"".join(extents)
        return hit, lease

    def reserve(self, store: Store, rank: int) -> Work[Lease]:
        """Lease a rank's shards of the offered chunks, if nobody has written or is writing them.

        Missing entries are added, and others are evicted to make room for them.
        """
        _check_store(store)
        namespace = store.namespace
        position = namespace.position_of(rank)
        if self._admitted:
            self._drop_admitted(store)
        table = self.table(namespace, store.keys)
        lease = Lease(Direction.STORE, position // namespace.replicas, namespace.chunk_tokens, [])
        lease.headless = _lacks_head(store, table)
        if lease.headless:
            lease.chunks = [[] for _ in namespace.groups]
        else:
            with self._leased(tail_first(table)):  # room for a prefix must not cost its own head
                yield from self._claim(store, lease)
            table = self.table(namespace, store.keys)
        self._use(Stage.STORE, position > 0, namespace, store.keys, table, store.prompt_len)
        self.unfit_entries += lease.unfit
        return lease

    def commit(self, lease: Lease) -> Work[int]:
        """End a store's lease, and publish each entry for which it wrote the last shard.

        Returns the number of chunks written, less any that were removed during the copy.
        """
        written = set()
        for chunk, entry in zip(itertools.chain(*lease.chunks), lease.entries, strict=True):
            if self.index.fill(entry, 1 << lease.shard):
                self.stored_entries += 1
            if entry.key:
                written.add(chunk)
            self.index.unlease(entry)
            yield
        return len(written)

    def release(self, lease: Lease) -> None:
        """End a load's lease, or abandon a store, whose entries may be half written and so go."""
        for entry in lease.entries:
            if lease.direction is Direction.STORE:
                self.index.drop(entry)
            self.index.unlease(entry)

    def admit(self, key: bytes, group: Group, parent_key: bytes | None) -> Entry | None:
        """Add and lease an entry whose every shard the server itself will fill, and then `settle`.

        Returns None if its parent is missing, or if there is no room. After too many evictions it
        gives up too, and the next try finds the room that this one has made.
        """
        parent = self.index.entries.find(parent_key) if parent_key else None
        if parent_key and not parent:
            return None
        size_bytes = entry_bytes(group)
        with self._leased([parent] if parent else []):
            for _ in itertools.islice(self.index.make_room(size_bytes), MAX_ADMISSION_EVICTIONS):
                pass
        if self.index.arena.free_bytes < size_bytes:
            return None
        entry = self.index.add(key, size_bytes, len(group.shard_block_bytes), parent)
        entry.writing_shards = entry.missing_shards
        self.index.lease(entry)
        self.index.use([entry])
        self._admitted.add(entry)
        return entry

    def settle(self, entry: Entry, filled: bool) -> bool:
        """End the lease that `admit` gave, and return whether the entry has become visible."""
        self._admitted.remove(entry)
        if not filled:
            self.index.drop(entry)
        published = self.index.fill(entry, entry.missing_shards)
        self.index.unlease(entry)
        return published

    def table(self, namespace: Namespace, keys: bytes) -> Table:
        """Find a prefix's entries, with None for each that is missing. This does not count as a
        use.
        """
        check_keys(namespace, keys)
        return [self.index.entries.row(prefix, keys) for prefix in key_prefixes(namespace)]

    def refreshed(self, namespace: Namespace, keys: bytes) -> Table:
        """Like `table`, but the entries count as just used, so that they are not evicted next."""
        table = self.table(namespace, keys)
        self.index.use(tail_first(table))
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
        """Tell the index's listeners that a request has used a prefix's entries."""
        if keys:
            chunks = max(len(keys) // KEY_BYTES, prompt_tokens // namespace.chunk_tokens)
            use = Use(stage, repeated, key_prefixes(namespace)[0], keys, chunks, table)
            self.index.use(tail_first(table), use)

    @contextlib.contextmanager
    def _leased(self, entries: list[Entry]) -> Iterator[None]:
        for entry in entries:
            self.index.lease(entry)
        try:
            yield
        finally:
            for entry in entries:
                self.index.unlease(entry)

    def _drop_admitted(self, store: Store) -> None:
        """Let a store replace entries that are on their way from L2, which may never arrive."""
        table = self.table(store.namespace, store.keys)
        for row, chunks in zip(table, store.chunks, strict=True):
            for entry in self._admitted.intersection(row[chunk] for chunk in chunks):
                self.index.drop(entry)

    def _claim(self, store: Store, lease: Lease) -> Work[None]:
        """Fill in a store's lease. Heads go first, so what does not fit is the prompt's tail."""
        groups, prefixes = store.namespace.groups, key_prefixes(store.namespace)
        claimed: list[dict[int, Entry]] = [{} for _ in groups]  # by chunk
        shard_bit = 1 << lease.shard
        for chunk, number in _heads_first(store.chunks):
            yield
            key = entry_key(prefixes[number], store.keys, chunk)
            entry = self.index.entries.find(key)
            if not entry and lease.unfit:
                lease.unfit += 1
            elif not entry:
                has_parent = chunk > 0 and not groups[number].window_chunks
                parent_key = (
                    entry_key(prefixes[number], store.keys, chunk - 1) if has_parent else None
                )
                entry = yield from self._add(key, groups[number], parent_key, lease)
            if entry and entry.missing_shards & shard_bit and not entry.writing_shards & shard_bit:
                entry.writing_shards |= shard_bit
                self.index.lease(entry)
                claimed[number][chunk] = entry

        extents: list[bytes] = []
        for group, by_chunk in zip(groups, claimed, strict=True):
            start, end = shard_span(group, lease.shard)
            lease.chunks.append(list(by_chunk))
            lease.entries += by_chunk.values()
            lease.size_bytes += (end - start) * len(by_chunk)
            extents += _shard_extents(group, lease.shard, by_chunk.values())
        lease.extents = b"".join(extents)

    def _add(
        self, key: bytes, group: Group, parent_key: bytes | None, lease: Lease
    ) -> Work[Entry | None]:
        """Make room for a store's missing entry, and add it. A lack of room goes in the lease."""
        index, size_bytes = self.index, entry_bytes(group)
        parent = index.entries.find(parent_key) if parent_key else None
        if parent_key and not parent:
            return None  # nobody could ever hit it
        if index.arena.free_bytes < size_bytes:
            with self._leased([parent] if parent else []):
                has_room = yield from index.make_room(size_bytes)
            if not has_room:
                lease.unfit += 1
                return None
            # Other requests may have been served meanwhile.
            if key in index.entries or (parent and not parent.key):
                return index.entries.find(key)
        return index.add(key, size_bytes, len(group.shard_block_bytes), parent)


def _heads_first(offers: list[list[int]]) -> Iterable[tuple[int, int]]:
    """The chunks that the groups offer, each with its group's number, in the prompt's order."""
    by_group = (zip(sorted(chunks), itertools.repeat(n)) for n, chunks in enumerate(offers))
    return heapq.merge(*by_group)


def tail_first(table: Table) -> list[Entry]:
    """The entries that a table has, from its last chunk to its first."""
    by_chunk = table[0] if len(table) == 1 else list(itertools.chain(*zip(*table, strict=True)))
    return list(filter(None, reversed(by_chunk)))


@functools.lru_cache(256)
def entry_bytes(group: Group) -> int:
    """The size in L1 of one entry of a group, with all of its shards.

    A host's pipeline stages may have no layer of a group. Its entries then only mark what the other
    hosts were given, and take the least room that there is.
    """
    sizes = (arena.aligned(size * group.entry_blocks) for size in group.shard_block_bytes)
    return sum(sizes) or arena.ALIGNMENT_BYTES


@functools.lru_cache(256)
def shard_span(group: Group, shard: int) -> tuple[int, int]:
    """Where a shard starts and ends, in bytes from the start of its entry."""
    sizes = [size * group.entry_blocks for size in group.shard_block_bytes]
    start = sum(map(arena.aligned, sizes[:shard]))
    return start, start + sizes[shard]


def _shard_extents(group: Group, shard: int, entries: Iterable[Entry]) -> list[bytes]:
    start, end = shard_span(group, shard)
    if end - start == entry_bytes(group):
        return [entry.extents for entry in entries]
    return [arena.cut(entry.extents, start, end) for entry in entries]


def resume_point(groups: Sequence[Group], limit: int, has: Callable[[int, int], bool]) -> int:
    """The longest hit, up to `limit` chunks, at whose end each group has its window, if any.

    `has(number, chunk)` says whether the group of that number has that chunk.
    """
    windowed = [(number, group) for number, group in enumerate(groups) if group.window_chunks]
    while True:
        gaps = (
            chunk
            for number, group in windowed
            for chunk in group.needed_chunks(limit)
            if not has(number, chunk)
        )
        gap = next(gaps, None)
        if gap is None:
            return limit
        limit = gap


def is_whole(entry: Entry | None) -> bool:
    return entry is not None and not entry.missing_shards


def hit_chunks(namespace: Namespace, table: Table) -> int:
    """The length of the hit that a prompt's entries give."""
    hit = _full_attention_chunks(namespace, table)
    return resume_point(namespace.groups, hit, lambda number, chunk: is_whole(table[number][chunk]))


def _full_attention_chunks(namespace: Namespace, table: Table) -> int:
    hit = len(table[0])
    for group, row in zip(namespace.groups, table, strict=True):
        if not group.window_chunks:
            gaps = (chunk for chunk in range(hit) if not is_whole(row[chunk]))
            hit = next(gaps, hit)
    return hit


def check_keys(namespace: Namespace, keys: bytes, offers: Iterable[Sized] = ()) -> None:
    """Refuse a request that is past the limit on entries. Call this before any loop over them."""
    if len(keys) % KEY_BYTES:
        raise Error(f"keys must be {KEY_BYTES} bytes each")
    if max(len(keys) // KEY_BYTES * len(namespace.groups), sum(map(len, offers))) > MAX_ENTRIES:
        raise Error(f"a request names over {MAX_ENTRIES} entries; raise --chunk-size")


def _lacks_head(store: Store, table: Table) -> bool:
    """Whether a full-attention group lacks the chunk before the first that the store offers."""
    for group, chunks, row in zip(store.namespace.groups, store.chunks, table, strict=True):
        first = min(chunks, default=0)
        if first > 0 and not group.window_chunks and not row[first - 1]:
            return True
    return False


def _check_per_group(namespace: Namespace, values: Sized) -> None:
    if len(values) != len(namespace.groups):
        raise Error(f"give a value for each of the {len(namespace.groups)} cache groups")


def _check_store(store: Store) -> None:
    _check_per_group(store.namespace, store.chunks)
    check_keys(store.namespace, store.keys, store.chunks)
    chunks = len(store.keys) // KEY_BYTES
    if any(chunk >= chunks for offered in store.chunks for chunk in offered):
        raise Error("a store offers a chunk that it has no key for")
    groups = store.namespace.groups
    if not (store.namespace.ranks or all(any(group.block_bytes) for group in groups)):
        raise Error("a cache group has no bytes on any rank; leave it out of the namespace")
    end = chunks * store.namespace.chunk_tokens
    if end > store.prompt_len and not store.save_decode_cache:
        raise Error(
            f"a store to token {end} goes past its prompt of {store.prompt_len} tokens; "
            "end it at the prompt, or set save_decode_cache"
        )
