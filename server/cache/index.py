"""The entries of L1, and what happens to them. No I/O.

An entry is one chunk of one cache group, with a shard per rank. Full-attention entries form a
tree, and only a leaf without a lease can be evicted, so a prefix loses its tail before its head.

    add --> unfinished --publish--> whole        Either kind is `use`d any number of times.
                |                     |
                +------> removed <----+          By `drop`, or to make room.

The index tells its listeners of each publication, use and removal. The eviction policy is one.
"""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple

from kvshm.server.cache.entries import Entries
from kvshm.server.cache.entries import Entry as Entry
from kvshm.shm_layout import arena

Table = list[list[Entry | None]]  # a prompt's entries, by group and then by chunk


class Stage(enum.IntEnum):
    """The messages of one request, in their order. Any of them may be left out."""

    LOOKUP = enum.auto()
    LOAD = enum.auto()
    STORE = enum.auto()


class Use(NamedTuple):
    """The message that a prompt's entries are used for."""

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
            if entries := list(filter(None, row)):
                chunks = max(chunks, row.index(entries[-1], len(entries) - 1) + 1)
                size_bytes += len(entries) * arena.total_bytes(entries[0].extents)
        return chunks, size_bytes


class Listener:
    def reserved(self, entries: list[Entry]) -> None:
        """A client is writing them, which leaves time to prepare. Not told of every entry."""

    def published(self, entry: Entry) -> None:
        """It has become whole, and so visible."""

    def used(self, entries: list[Entry], use: Use | None) -> None:
        """Tails come before heads. Without a `use`, it is the server's own, as for L2."""

    def removed(self, entry: Entry) -> None:
        """It still has its key. It may never have been published."""


class Policy(Listener, ABC):
    """It first hears of an entry when that is used, which is before its first lease ends."""

    @abstractmethod
    def victim(self) -> Entry | None:
        """The entry to evict next, which has neither a lease nor a child."""


class Index:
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

    def add(self, key: bytes, size_bytes: int, ranks: int, parent: Entry | None) -> Entry | None:
        """Evict just enough for a new entry. The caller holds a lease on the parent."""
        if not self._make_room(size_bytes):
            return None
        self.entries.add(entry := Entry(key, self.arena.allocate(size_bytes), ranks))
        if parent:
            entry.hang_from(parent)
        return entry

    def fill(self, entry: Entry, ranks: int) -> bool:
        """These ranks, a bit each, have written their shards. The last one publishes the entry."""
        entry.writing_ranks &= ~ranks
        if not entry.key:
            return False
        entry.missing_ranks &= ~ranks
        if entry.missing_ranks:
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
        self.leased_entries += not entry.leases
        entry.leases += 1

    def unlease(self, entry: Entry) -> None:
        entry.leases -= 1
        if not entry.leases:
            self.leased_entries -= 1
            if not entry.key:
                self.arena.free(entry.extents)

    def drop(self, entry: Entry) -> None:
        """Remove an entry and its descendants. The bytes of each stay until its last lease ends."""
        if not entry.key:
            return
        if entry.previous_sibling:
            entry.previous_sibling.next_sibling = entry.next_sibling
        elif entry.parent:
            entry.parent.first_child = entry.next_sibling
        if entry.next_sibling:
            entry.next_sibling.previous_sibling = entry.previous_sibling
        entry.next_sibling = None
        doomed = [entry]
        while doomed:
            entry = doomed.pop()
            doomed += filter(None, (entry.first_child, entry.next_sibling))
            for listener in self.listeners:
                listener.removed(entry)
            self.entries.remove(entry)
            self.whole_entries -= not entry.missing_ranks
            entry.key = b""
            entry.parent = entry.first_child = entry.next_sibling = entry.previous_sibling = None
            if not entry.leases:
                self.arena.free(entry.extents)

    def sweep(self, prefixes: tuple[bytes, ...]) -> Iterator[int]:
        """Drop the entries whose keys start so, a leaf at a time. Yields how many were whole.

        Anything may happen between two steps, and an entry that is added then may stay.
        """
        for part in filter(None, self.entries.parts):
            tops = list(part.values())
            while tops:  # if kept to the end, they pin the heap, which is then unmapped in one step
                entry = top = tops.pop()
                while top.key and top.key.startswith(prefixes):
                    entry = entry if entry.key else top
                    while entry.first_child:
                        entry = entry.first_child
                    leaf, entry = entry, entry.parent or top
                    self.drop(leaf)
                    yield not leaf.missing_ranks
                yield 0

    def _make_room(self, size_bytes: int) -> bool:
        if size_bytes > self.arena.size_bytes:
            return False
        while self.arena.free_bytes < size_bytes:
            if not (victim := self.policy.victim()):
                return False
            self.evicted_entries += not victim.missing_ranks
            self.drop(victim)
        return True
