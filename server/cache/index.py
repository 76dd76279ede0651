"""The index: which entries L1 holds, where their bytes are, and what keeps them there. No I/O.

An *entry* is one chunk of one cache group. It has a *shard* for each rank, or for each set of
ranks that hold the same KV, and is *whole* once every shard has been written.
Only whole entries can be hit.

    add --> unfinished --fill--> whole           Either kind is `use`d any number of times.
                |                  |
                +----> removed <---+             By `drop`, or to make room.

Full-attention entries form a tree, in which an entry's parent is the chunk before it. Only a leaf
can be evicted, so a prefix loses its tail before its head. An entry with a *lease* is not evicted,
since someone is reading or writing its bytes. If it is dropped all the same, as by a clear, it
loses its key at once and its bytes when the last lease ends.

The index tells its listeners of each publication, use and removal. The eviction policy is one.
"""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import NamedTuple, TypeVar

from kvshm.server.cache.entries import Entries
from kvshm.server.cache.entries import Entry as Entry
from kvshm.server.cache.keys import Prefixes
from kvshm.shm_layout import arena

T = TypeVar("T")
# Work that may be long. It yields after each entry that it deals with, and in the end returns a T.
# Its caller may serve other requests at a yield, so the index can be different afterwards.
Work = Generator[None, None, T]
Table = list[list[Entry | None]]  # a prompt's entries, by group and then by chunk


class Stage(enum.IntEnum):
    """The messages that an engine sends for one prompt, in their order. Any may be left out."""

    LOOKUP = enum.auto()
    LOAD = enum.auto()
    STORE = enum.auto()


class Use(NamedTuple):
    """Which message has used a prompt's entries, for a policy that learns from whole prompts."""

    stage: Stage
    repeated: bool  # a lookup that is asked again, or a transfer of a rank after the first
    key_prefix: bytes  # of the first group, which stands for the namespace
    keys: bytes
    prompt_chunks: int  # more than the keys name, where a prompt is stored in pieces
    table: Table

    def cached(self) -> tuple[int, int]:
        """How far into the prompt L1 has entries, in chunks, and the bytes of those entries."""
        chunks = size_bytes = 0
        for row in self.table:
            entries = list(filter(None, row))
            if entries:
                chunks = max(chunks, row.index(entries[-1], len(entries) - 1) + 1)
                size_bytes += len(entries) * arena.total_bytes(entries[0].extents)
        return chunks, size_bytes


class Listener:
    """Hears what happens to the index's entries. Append one to `Index.listeners`."""

    def reserved(self, entries: list[Entry]) -> None:
        """A client is writing these entries, which leaves time to prepare for their publication.

        This is only a hint: an entry may be published without it.
        """

    def published(self, entry: Entry) -> None:
        """The entry has become whole, and so visible."""

    def used(self, entries: list[Entry], use: Use | None) -> None:
        """These entries, tails first, were just used: by the server itself if `use` is None."""

    def removed(self, entry: Entry) -> None:
        """The entry is being removed, and still has its key. It may never have been published."""


class Policy(Listener, ABC):
    """Chooses what to evict. It first hears of an entry by `used`, before its first lease ends."""

    @abstractmethod
    def victim(self) -> Entry | None:
        """Return the entry to evict next, which has neither a lease nor a child, or else None."""


class Index:
    """The entries by key, the arena that has their bytes, and the listeners."""

    def __init__(self, make_policy: Callable[["Index"], Policy]) -> None:
        self.arena = arena.Arena()
        self.entries = Entries()
        self.policy = make_policy(self)
        self.listeners: list[Listener] = [self.policy]
        self.whole_entries = 0
        self.leased_entries = 0
        self.evicted_entries = 0

    def replace_policy(self, policy: Policy) -> None:
        self.listeners[self.listeners.index(self.policy)] = policy
        self.policy = policy

    def make_room(self, size_bytes: int) -> Work[bool]:
        """Evict just enough to have so many bytes free, and return whether that was possible."""
        if size_bytes > self.arena.size_bytes:
            return False
        while self.arena.free_bytes < size_bytes:
            victim = self.policy.victim()
            if not victim:
                return False
            if not victim.missing_shards:
                self.evicted_entries += 1
            self.drop(victim)
            yield
        return True

    def add(self, key: bytes, size_bytes: int, shards: int, parent: Entry | None) -> Entry:
        """Add an unfinished entry, for which the caller has made room."""
        entry = Entry(key, self.arena.allocate(size_bytes), shards)
        self.entries.add(entry)
        if parent:
            entry.hang_from(parent)
        return entry

    def fill(self, entry: Entry, shard_bits: int) -> bool:
        """Note that some shards are written, a bit for each. Return whether that published the
        entry.
        """
        entry.writing_shards &= ~shard_bits
        if not entry.key:
            return False
        entry.missing_shards &= ~shard_bits
        if entry.missing_shards:
            return False
        self.whole_entries += 1
        for listener in self.listeners:
            listener.published(entry)
        return True

    def note_reserved(self, entries: list[Entry]) -> None:
        for listener in self.listeners:
            listener.reserved(entries)

    def use(self, entries: list[Entry], use: Use | None = None) -> None:
        for listener in self.listeners:
            listener.used(entries, use)

    def lease(self, entry: Entry) -> None:
        if not entry.leases:
            self.leased_entries += 1
        entry.leases += 1

    def unlease(self, entry: Entry) -> None:
        """End one lease. If the entry has been dropped, its last lease frees its bytes."""
        entry.leases -= 1
        if not entry.leases:
            self.leased_entries -= 1
            if not entry.key:
                self.arena.free(entry.extents)

    def drop(self, entry: Entry) -> None:
        """Remove an entry and its descendants. The bytes of each stay until its last lease ends."""
        if not entry.key:
            return
        entry.leave_parent()
        doomed = [entry]
        while doomed:
            entry = doomed.pop()
            doomed += filter(None, (entry.first_child, entry.next_sibling))
            for listener in self.listeners:
                listener.removed(entry)
            self.entries.remove(entry)
            if not entry.missing_shards:
                self.whole_entries -= 1
            entry.key = b""
            entry.parent = entry.first_child = entry.next_sibling = entry.previous_sibling = None
            if not entry.leases:
                self.arena.free(entry.extents)

    def sweep(self, prefixes: Iterable[bytes]) -> Iterator[bool]:
        """Drop the entries whose keys start with one of `prefixes`, a leaf at a time.

        It yields after each entry that it looks at: True if it has dropped a whole one. Anything
        may happen at a yield, and an entry that is added then may stay.
        """
        doomed = Prefixes(prefixes)
        for part in self.entries.parts:
            entries = list(part.values())
            while entries:  # emptied on the way, or all their memory would be freed in one step
                entry = entries.pop()
                if entry.key and doomed.match(entry.key):
                    yield from self._drop_by_leaves(entry)
                yield False

    def _drop_by_leaves(self, top: Entry) -> Iterator[bool]:
        entry = top
        while top.key:
            if not entry.key:  # someone else has removed it meanwhile
                entry = top
            while entry.first_child:
                entry = entry.first_child
            leaf, entry = entry, entry.parent or top
            self.drop(leaf)
            yield not leaf.missing_shards
