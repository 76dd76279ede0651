"""The entries of L1, in order of last use, and their eviction. No I/O.

An entry is one chunk of one cache group, with a shard per rank. Full-attention entries form a
tree, and only a leaf without a lease can be evicted, so a prefix loses its tail before its head.
"""

from collections import OrderedDict
from collections.abc import Iterable

from kvshm.shm_layout import arena


class Entry:
    # Children are linked through their siblings: a container each would double the index's size.
    __slots__ = (
        "extents",
        "first_child",
        "key",
        "leases",
        "missing_ranks",
        "next_sibling",
        "parent",
        "previous_sibling",
        "writing_ranks",
    )

    def __init__(self, key: bytes, extents: bytes, ranks: int) -> None:
        self.key = key  # empty once dropped
        self.extents = extents
        self.leases = 0
        self.missing_ranks = (1 << ranks) - 1  # a bit each; visible when none is left
        self.writing_ranks = 0
        self.parent: Entry | None = None
        self.first_child: Entry | None = None
        self.next_sibling: Entry | None = None
        self.previous_sibling: Entry | None = None


class Index:
    def __init__(self) -> None:
        self.arena = arena.Arena()
        self.entries: OrderedDict[bytes, Entry] = OrderedDict()  # least recently used first
        self.whole_entries = 0
        self.leased_entries = 0
        self.evicted_entries = 0

    def add(self, key: bytes, size_bytes: int, ranks: int, parent: Entry | None) -> Entry | None:
        """Evict just enough for a new entry, though never its parent."""
        if not self._make_room(size_bytes, parent):
            return None
        entry = self.entries[key] = Entry(key, self.arena.allocate(size_bytes), ranks)
        if parent:
            entry.parent, entry.next_sibling = parent, parent.first_child
            if parent.first_child:
                parent.first_child.previous_sibling = entry
            parent.first_child = entry
        return entry

    def refresh(self, entries: Iterable[Entry]) -> None:
        """The last one given will be the last to go."""
        move_to_end = self.entries.move_to_end
        for entry in entries:
            move_to_end(entry.key)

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
        """Forget an entry and its descendants. The bytes of each stay until its last lease ends."""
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
            del self.entries[entry.key]
            self.whole_entries -= not entry.missing_ranks
            entry.key = b""
            entry.parent = entry.first_child = entry.next_sibling = entry.previous_sibling = None
            if not entry.leases:
                self.arena.free(entry.extents)

    def _make_room(self, size_bytes: int, spared: Entry | None) -> bool:
        if size_bytes > self.arena.size_bytes:
            return False
        passed_over = 0
        while self.arena.free_bytes < size_bytes:
            if passed_over >= len(self.entries):
                return False
            oldest = next(iter(self.entries.values()))
            if oldest.leases or oldest.first_child or oldest is spared:
                self.entries.move_to_end(oldest.key)  # in use, so recently used
                passed_over += 1
            else:
                self.evicted_entries += not oldest.missing_ranks
                self.drop(oldest)
                passed_over = 0
        return True
