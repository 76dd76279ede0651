"""An entry of L1, and the table that finds one by its key."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from kvshm.transport.protocol.messages import KEY_BYTES


class Entry:
    """One chunk of one cache group: where its bytes are, and its place in the tree of prefixes."""

    # Entries are linked to each other: a container for each would double the index's size.
    __slots__ = (
        "extents",
        "first_child",
        "key",
        "leases",
        "missing_shards",
        "newer",
        "next_sibling",
        "older",
        "parent",
        "place",
        "previous_sibling",
        "record",
        "seal",
        "used_at",
        "writing_shards",
    )

    def __init__(self, key: bytes, extents: bytes, shards: int) -> None:
        self.key = key  # empty once removed
        self.extents = extents  # where its bytes are in the pool
        self.leases = 0
        self.missing_shards = (1 << shards) - 1  # a bit for each shard that is not written yet
        self.writing_shards = 0  # a bit for each shard that someone is writing
        self.parent: Entry | None = None
        self.first_child: Entry | None = None
        self.next_sibling: Entry | None = None
        self.previous_sibling: Entry | None = None
        # These three belong to the eviction policy.
        self.place: Any = None
        self.older: Any = None  # an entry or None, like the next
        self.newer: Any = None
        # These belong to a kept pool's `EntryRecorder`.
        self.record = self.seal = self.used_at = 0

    def hang_from(self, parent: "Entry") -> None:
        self.parent, self.next_sibling = parent, parent.first_child
        if parent.first_child:
            parent.first_child.previous_sibling = self
        parent.first_child = self

    def leave_parent(self) -> None:
        """Take this entry out of its parent's list of children."""
        if self.previous_sibling:
            self.previous_sibling.next_sibling = self.next_sibling
        elif self.parent:
            self.parent.first_child = self.next_sibling
        if self.next_sibling:
            self.next_sibling.previous_sibling = self.previous_sibling
        self.next_sibling = self.previous_sibling = None


class Entries(Mapping[bytes, Entry]):
    """The entries by key.

    They are spread over 256 dicts by a key's last byte, since one dict of millions would stop the
    server whenever it grew.
    """

    def __init__(self) -> None:
        self.parts: list[dict[bytes, Entry]] = [{} for _ in range(256)]
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[bytes]:
        return itertools.chain(*self.parts)

    def __getitem__(self, key: bytes) -> Entry:
        return self.parts[key[-1]][key]

    def __contains__(self, key: Any) -> bool:
        return key in self.parts[key[-1]]

    def find(self, key: bytes) -> Entry | None:
        return self.parts[key[-1]].get(key)

    def row(self, prefix: bytes, keys: bytes) -> list[Entry | None]:
        """Find one group's entry, or None, for each of a prompt's chunk hashes."""
        parts, ends = self.parts, range(KEY_BYTES, len(keys) + 1, KEY_BYTES)
        return [parts[keys[end - 1]].get(prefix + keys[end - KEY_BYTES : end]) for end in ends]

    def add(self, entry: Entry) -> None:
        self.parts[entry.key[-1]][entry.key] = entry
        self._count += 1

    def remove(self, entry: Entry) -> None:
        del self.parts[entry.key[-1]][entry.key]
        self._count -= 1
