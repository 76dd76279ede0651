"""Who owns which bytes of L1.

An allocation is a list of extents, so any free byte can serve any entry. Left at that, entries of
mixed sizes would cut each other ever finer, and DMA is slow on small pieces. So a *sliver*, a short
run that a large entry leaves, lies idle until a neighbour is freed and joins it.

Extents are packed as little-endian (offset, size) pairs, in the index and on the wire alike.
"""

import struct

ALIGNMENT_BYTES = 64
EXTENT = struct.Struct("<qq")
SLIVER_BYTES = 64 << 10
LARGE_BYTES = 2 * SLIVER_BYTES
_SLIVER_SHARE = 0.02  # of the pool, at most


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
    """The allocator. It keeps the unused runs of bytes, sorted by size, and joins neighbours."""

    def __init__(self) -> None:
        self.size_bytes = 0
        self.free_bytes = 0  # all of which can be allocated
        self._sliver_bytes = 0
        self._end_of: dict[int, int] = {}  # unused runs, by start
        self._start_of: dict[int, int] = {}  # the same runs, by end
        # The starts of those that are not slivers, by the bit length of their size.
        self._classes: list[dict[int, None]] = [{} for _ in range(64)]
        self._stocked = 0  # a bit for each class that has a run

    @property
    def used_bytes(self) -> int:
        return self.size_bytes - self.free_bytes - self._sliver_bytes

    def grow(self, size_bytes: int) -> None:
        self._join(self.size_bytes, self.size_bytes + size_bytes, may_idle=False)
        self.size_bytes += size_bytes

    def allocate(self, size_bytes: int) -> bytes:
        """Return extents of so many bytes in all, which must be free."""
        assert size_bytes <= self.free_bytes
        parts, is_large = [], size_bytes >= LARGE_BYTES
        while size_bytes:
            start = self._best_run(size_bytes)
            end = self._remove_run(start)
            taken = min(size_bytes, end - start)
            parts.append(EXTENT.pack(start, taken))
            size_bytes -= taken
            if start + taken < end:
                self._add_run(start + taken, end, may_idle=is_large)
        return b"".join(parts)

    def free(self, extents: bytes) -> None:
        is_large = total_bytes(extents) >= LARGE_BYTES
        for start, size in EXTENT.iter_unpack(extents):
            self._join(start, start + size, may_idle=is_large)

    def _best_run(self, size_bytes: int) -> int:
        """The start of a run that is just large enough, or else of one of the largest."""
        own = size_bytes.bit_length()
        if self._classes[own]:
            start = next(reversed(self._classes[own]))
            if self._end_of[start] - start >= size_bytes:
                return start
        larger = self._stocked >> (own + 1)
        if larger:
            lowest_bit = larger & -larger
            chosen = own + lowest_bit.bit_length()  # the smallest class above its own
        else:
            chosen = self._stocked.bit_length() - 1  # the largest class of all
        return next(reversed(self._classes[chosen]))

    def _join(self, start: int, end: int, may_idle: bool) -> None:
        """Add a freed run, merged with any unused neighbours."""
        if start in self._start_of:
            start = self._start_of[start]
            self._remove_run(start)
        if end in self._end_of:
            end = self._remove_run(end)
        self._add_run(start, end, may_idle)

    def _add_run(self, start: int, end: int, may_idle: bool) -> None:
        self._end_of[start], self._start_of[end] = end, start
        size = end - start
        affordable = self._sliver_bytes + size <= _SLIVER_SHARE * self.size_bytes
        if may_idle and size < SLIVER_BYTES and affordable:
            self._sliver_bytes += size
        else:
            self.free_bytes += size
            self._classes[size.bit_length()][start] = None
            self._stocked |= 1 << size.bit_length()

    def _remove_run(self, start: int) -> int:
        """Take a run out of the unused ones, and return its end."""
        end = self._end_of.pop(start)
        del self._start_of[end]
        size = end - start
        runs = self._classes[size.bit_length()]
        if start in runs:
            del runs[start]
            self.free_bytes -= size
            if not runs:
                self._stocked &= ~(1 << size.bit_length())
        else:
            self._sliver_bytes -= size
        return end
