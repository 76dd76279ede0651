"""Who owns which bytes of L1.

An allocation is a list of extents, so any free byte can serve any entry and none is stranded.
Extents are packed as little-endian (offset, size) pairs, in the index and on the wire alike.
"""

import struct

ALIGNMENT_BYTES = 64
EXTENT = struct.Struct("<qq")


def aligned(size_bytes: int) -> int:
    return -(-size_bytes // ALIGNMENT_BYTES) * ALIGNMENT_BYTES


def total_bytes(extents: bytes) -> int:
    return sum(size for _, size in EXTENT.iter_unpack(extents))


def cut(extents: bytes, start: int, end: int) -> bytes:
    """The extents that hold bytes `start` to `end` of an allocation."""
    parts = []
    for offset, size in EXTENT.iter_unpack(extents):
        low, high = max(start, 0), min(end, size)
        if low < high:
            parts.append(EXTENT.pack(offset + low, high - low))
        start, end = start - size, end - size
    return b"".join(parts)


class Arena:
    def __init__(self) -> None:
        self.size_bytes = 0
        self.free_bytes = 0
        self._end_of: dict[int, int] = {}  # free runs, by start
        self._start_of: dict[int, int] = {}  # the same runs, by end

    def grow(self, size_bytes: int) -> None:
        self.free(EXTENT.pack(self.size_bytes, size_bytes))
        self.size_bytes += size_bytes

    def allocate(self, size_bytes: int) -> bytes:
        assert size_bytes <= self.free_bytes
        self.free_bytes -= size_bytes
        parts = []
        while size_bytes:
            start, end = self._end_of.popitem()
            del self._start_of[end]
            taken = min(size_bytes, end - start)
            parts.append(EXTENT.pack(start, taken))
            size_bytes -= taken
            if start + taken < end:
                self._add_run(start + taken, end)
        return b"".join(parts)

    def free(self, extents: bytes) -> None:
        for start, size in EXTENT.iter_unpack(extents):
            self.free_bytes += size
            end = start + size
            self._add_run(self._start_of.pop(start, start), self._end_of.pop(end, end))

    def _add_run(self, start: int, end: int) -> None:
        self._end_of[start] = end
        self._start_of[end] = start
