"""The L1 segment.

    64            72              80      4096
    | ready_bytes | id, if kept   | ...   | slice 0 | slice 1 | ...

The server reserves the payload a slice at a time and advances `ready_bytes`. Nobody touches a page
past it. Only the server knows which bytes belong to which entry.
"""

import os
from pathlib import Path

from kvshm.shm_layout import segment
from kvshm.shm_layout.mapping import HUGE_PAGE_BYTES, Mapping

SLICE_BYTES = 64 << 20


class Pool:
    """A mapping of L1's payload, in the server or in a client."""

    def __init__(self, fd: int, size_bytes: int) -> None:
        self.size_bytes = size_bytes
        self._mapping = Mapping(segment.HEADER_BYTES + size_bytes, fd)
        self.address = self._mapping.address + segment.HEADER_BYTES
        self.array = self._mapping.array[segment.HEADER_BYTES :]
        self._ready = self._mapping.array[segment.FIELDS_OFFSET :][:8].view("<u8")

    @classmethod
    def open(cls, epoch: int) -> "Pool":
        fd, size = segment.open_checked(segment.name_of(epoch, "l1"), segment.Kind.POOL, epoch)
        try:
            return cls(fd, size)
        finally:
            os.close(fd)

    @property
    def ready_bytes(self) -> int:
        return min(int(self._ready[0]), self.size_bytes)

    def fault_in(self, offset: int, size_bytes: int) -> None:
        self._mapping.fault_in(segment.HEADER_BYTES + offset, size_bytes)


class OwnedPool(Pool):
    """The server's side, which makes the pool ready."""

    def __init__(
        self, epoch: int, size_bytes: int, gid: int | None = None, kept: Path | None = None
    ) -> None:
        settings = segment.name_of(epoch, "l1"), segment.Kind.POOL, epoch, size_bytes, gid
        self._fd = segment.take_over(kept, *settings) if kept else segment.create(*settings)
        super().__init__(self._fd, size_bytes)

    def prepare_slice(self) -> int:
        """Reserve and fault in the next slice, and return its size."""
        offset = self.ready_bytes
        size_bytes = min(SLICE_BYTES, self.size_bytes - offset)
        self._make_huge(offset, size_bytes)
        segment.reserve(self._fd, offset, size_bytes)
        self.fault_in(offset, size_bytes)
        self._ready[0] = offset + size_bytes
        return size_bytes

    def close(self) -> None:
        os.close(self._fd)

    def _make_huge(self, offset: int, size_bytes: int) -> None:
        """Ask for huge pages while a slice is all but empty. Later that takes ten times as long."""
        # Huge pages count from the start of the file, so each slice ends just inside a new one.
        first = offset + HUGE_PAGE_BYTES if offset else 0
        last = min(offset + size_bytes, self.size_bytes - HUGE_PAGE_BYTES)
        for start in range(first, last + 1, HUGE_PAGE_BYTES):
            segment.reserve(self._fd, start, 1)
            self.array[start] = 0
            self._mapping.make_huge(start)
