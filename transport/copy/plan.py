"""Copy plans, which say what to copy where, whoever then does the copying.

Each side of a copy holds the same stream of bytes, scattered in its own way: over the engine's
blocks, or over the extents of a lease in L1. A plan cuts the stream wherever either side does, so
that each of its pieces is contiguous on both sides.

    blocks   |-----|-----|-----|-----|
    extents  |--------|--------------|
    plan     |-----|--|--|-----|-----|
"""

import enum
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvshm.shm_layout.errors import Error

Ints = NDArray[np.int64]


class Direction(enum.StrEnum):
    STORE = "store"  # from the engine's blocks to L1
    LOAD = "load"


class Span(NamedTuple):
    """A range of host memory, such as L1. An extent is an offset into it, and a size."""

    address: int
    size_bytes: int
    slice_bytes: int = 0  # if it is pinned in slices, whose edges no copy may cross


class Pieces(NamedTuple):
    """A byte stream that is scattered over memory. No piece is empty."""

    addresses: Ints
    sizes: Ints

    @classmethod
    def single(cls, address: int, size_bytes: int) -> "Pieces":
        return cls(np.array([address], np.int64), np.array([size_bytes], np.int64))

    @classmethod
    def from_extents(cls, extents: bytes, span: Span) -> "Pieces":
        """Turn the packed extents of a grant into addresses, having checked that they fit."""
        if len(extents) % 16 == 0:
            offsets, sizes = np.frombuffer(extents, "<i8").reshape(-1, 2).T
            if ((offsets >= 0) & (sizes > 0) & (sizes <= span.size_bytes - offsets)).all():
                pieces = cls(offsets + span.address, sizes.copy())
                return pieces.split(span.address, span.slice_bytes) if span.slice_bytes else pieces
        raise Error("the server named bytes outside L1; restart it")

    @property
    def size_bytes(self) -> int:
        return int(self.sizes.sum())

    def split(self, origin: int, step_bytes: int) -> "Pieces":
        """Cut the pieces at every address `origin + n * step_bytes`."""
        # For each piece, the step in which it begins and how many steps it touches.
        first = (self.addresses - origin) // step_bytes
        counts = (self.addresses + self.sizes - 1 - origin) // step_bytes - first + 1
        # For each new piece, the step in which it lies.
        steps = np.repeat(first - counts.cumsum() + counts, counts) + np.arange(counts.sum())
        edges = origin + steps * step_bytes
        starts = np.maximum(np.repeat(self.addresses, counts), edges)
        ends = np.minimum(np.repeat(self.addresses + self.sizes, counts), edges + step_bytes)
        return Pieces(starts, ends - starts)


class Plan(NamedTuple):
    """Piece `i` copies `sizes[i]` bytes from `sources[i]` to `destinations[i]`."""

    destinations: Ints
    sources: Ints
    sizes: Ints

    def part(self, start: int, end: int) -> "Plan":
        return Plan(self.destinations[start:end], self.sources[start:end], self.sizes[start:end])

    def toward(self, direction: Direction) -> "Plan":
        """Take this as the plan of a load, and return the plan for `direction`."""
        if direction is Direction.LOAD:
            return self
        return Plan(self.sources, self.destinations, self.sizes)


# A wait returns or raises only when its copy has ended.
Wait = Callable[[], None]
# A copier starts a plan, behind those that it has been given, and returns the wait for it.
Copier = Callable[[Plan], Wait]


def pair(destination: Pieces, source: Pieces) -> Plan:
    """Plan the copy from one scattering of a stream to another.

    The side with more pieces is called fine, and the other coarse. An "end" is the position in the
    stream at which a piece ends. The plan's pieces are the fine ones, cut at the coarse ends.
    """
    swapped = len(destination.sizes) < len(source.sizes)
    fine, coarse = (source, destination) if swapped else (destination, source)
    fine_ends, coarse_ends = fine.sizes.cumsum(), coarse.sizes.cumsum()
    if fine_ends[-1:].tolist() != coarse_ends[-1:].tolist():
        raise Error(
            f"one side of a copy has {source.size_bytes} bytes and the other "
            f"{destination.size_bytes}; give one block id for each block of the chunks"
        )
    # Searching for the few coarse ends among the many fine ones is the cheap way round.
    holder = fine_ends.searchsorted(coarse_ends)
    inside = fine_ends[holder] != coarse_ends
    fine_addresses, sizes, ends = fine.addresses, fine.sizes, fine_ends
    if inside.any():  # some coarse ends fall inside a fine piece, which becomes two
        holder, cuts = holder[inside], coarse_ends[inside]
        after_cuts = (fine.addresses[holder] + fine.sizes[holder]) - (fine_ends[holder] - cuts)
        fine_addresses = np.insert(fine_addresses, holder + 1, after_cuts)
        ends = np.insert(fine_ends, holder, cuts)
        sizes = np.diff(ends, prepend=0)
    # Each piece now lies within one coarse piece, at its own offset in the stream.
    counts = np.diff(ends.searchsorted(coarse_ends), prepend=-1)
    coarse_addresses = np.repeat(coarse.addresses + coarse.sizes - coarse_ends, counts)
    coarse_addresses += ends
    coarse_addresses -= sizes
    if swapped:
        return Plan(coarse_addresses, fine_addresses, sizes)
    return Plan(fine_addresses, coarse_addresses, sizes)
