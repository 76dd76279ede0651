"""An entry of L1, and the table that finds one by its key."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from kvshm.transport.protocol.messages import KEY_BYTES


class Entry:
    # Entries are linked to each other: a container for each would double the index's size.
    __slots__ = (
        "extents",
        "first_child",
        "key",
        "leases",
        "missing_ranks",
        "newer",
        "next_sibling",
        "older",
        "parent",
        "place",
        "previous_sibling",
        "record",
        "seal",
        "used_at",
        "writing_ranks",
    )

    def __init__(self, key: bytes, extents: bytes, ranks: int) -> None:
        self.key = key  # empty once removed
        self.extents = extents
        self.leases = 0
        self.missing_ranks = (1 << ranks) - 1  # a bit each; whole when none is left
        self.writing_ranks = 0
        self.parent: Entry | None = None
        self.first_child: Entry | None = None
        self.next_sibling: Entry | None = None
        self.previous_sibling: Entry | None = None
        # The policies' own:
        self.place: Any = None
        self.older: Any = None  # an entry or None, like the next
        self.newer: Any = None
        self.record = self.seal = self.used_at = 0  # a kept pool's own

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
    """A dict for each last byte of a key: one of millions stops every thread while it grows."""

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
        """One group's entries for a prompt's chunk hashes."""
        parts, ends = self.parts, range(KEY_BYTES, len(keys) + 1, KEY_BYTES)
        return [parts[keys[end - 1]].get(prefix + keys[end - KEY_BYTES : end]) for end in ends]

    def add(self, entry: Entry) -> None:
        self.parts[entry.key[-1]][entry.key] = entry
        self._count += 1

    def remove(self, entry: Entry) -> None:
        del self.parts[entry.key[-1]][entry.key]
        self._count -= 1
