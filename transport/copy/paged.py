"""One description for every layout of paged KV, and the step from block ids to a plan.

Engines lay out their KV in many ways, but a block is always some runs of bytes, and each run lies a
fixed distance from the same run of the next block. Such a run is a *region*. With K and V in two
tensors, for example, a block has two:

    K:  | block 0 | block 1 | block 2 |     region 0
    V:  | block 0 | block 1 | block 2 |     region 1
    block 1 in L1:  | K of block 1 | V of block 1 |

So a cache group is a list of regions. Block `b` is `length` bytes at `address + b * block_stride`
in each of them, and its bytes in L1 are those runs in order. Regions that touch are merged. That
leaves the order as it is, so clients whose tensors lie differently in memory still agree on it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kvshm.shm_layout.errors import Error
from kvshm.transport.copy.plan import Direction, Ints, Pieces, Plan, Span, pair
from kvshm.transport.protocol.messages import MAX_REGIONS

try:
    from kvshm.transport.copy._planner import plan as _native_plan
except ImportError:
    _native_plan = None


class Strided(NamedTuple):
    """A tensor whose first dimension is the block, with strides in bytes."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    item_bytes: int
    storage: int  # regions merge only within one storage: a GPU copy may not leave its allocation

    def inner_order(self) -> list[int]:
        """The dimensions within a block that take up memory, outermost first."""
        dims = [d for d in range(1, len(self.shape)) if self.shape[d] > 1 and self.strides[d]]
        return sorted(dims, key=lambda d: -self.strides[d])


class Regions(NamedTuple):
    """The regions of one cache group, as three columns with a row for each region."""

    addresses: Ints
    block_strides: Ints
    lengths: Ints

    @classmethod
    def of(cls, tensors: Sequence[Strided]) -> "Regions":
        """Find the regions of some tensors, in their order. No two may be the same memory."""
        tables, rows = [np.empty((0, 4), np.int64)], 0
        for tensor in tensors:
            tables.append(_merged(_regions_of(tensor)))
            rows += len(tables[-1]) - 1  # its first region may yet merge with the one before
            _check_count(rows)
        addresses, strides, lengths, _ = _merged(np.concatenate(tables)).T.copy()
        _check_count(len(addresses))
        return cls(addresses, strides, lengths)

    @property
    def block_bytes(self) -> int:
        return int(self.lengths.sum())

    def pieces(self, block_ids: Ints) -> Pieces:
        """Return where the bytes of these blocks lie, in the order in which L1 holds them."""
        if len(self.lengths) == 1 and self.lengths[0] == self.block_strides[0]:
            # The blocks lie end to end, so each run of consecutive ids is a single piece.
            starts = np.flatnonzero(np.diff(block_ids, prepend=-2) != 1)
            run_blocks = np.diff(starts, append=len(block_ids))
            addresses = self.addresses + block_ids[starts] * self.lengths
            return Pieces(addresses, run_blocks * self.lengths)
        addresses = block_ids[:, None] * self.block_strides + self.addresses
        return Pieces(addresses.ravel(), np.tile(self.lengths, len(block_ids)))


@dataclass(frozen=True)
class PagedMemory:
    """All of a client's KV memory: the regions of each cache group."""

    groups: tuple[Regions, ...]
    num_blocks: int
    on_gpu: bool = False
    owner: object = None  # whatever keeps the addresses valid

    @property
    def block_bytes(self) -> tuple[int, ...]:
        return tuple(group.block_bytes for group in self.groups)

    def check_block_ids(self, block_ids: Ints) -> None:
        # Read as unsigned, a negative id is vast, so one comparison finds both kinds.
        outside = block_ids[block_ids.view(np.uint64) >= self.num_blocks]
        if len(outside):
            raise Error(
                f"block id {outside[0]} is out of range; "
                f"the registered tensors have blocks 0 to {self.num_blocks - 1}"
            )

    def pieces(self, block_ids: Sequence[Ints]) -> Pieces:
        """Return where the bytes of the given blocks lie, one group after another."""
        if len(block_ids) != len(self.groups):
            raise Error(f"give block ids for each of the {len(self.groups)} cache groups")
        for ids in block_ids:
            self.check_block_ids(ids)
        parts = [group.pieces(ids) for group, ids in zip(self.groups, block_ids, strict=True)]
        if len(parts) == 1:
            return parts[0]
        addresses = np.concatenate([part.addresses for part in parts])
        return Pieces(addresses, np.concatenate([part.sizes for part in parts]))

    def plan(
        self, direction: Direction, block_ids: Sequence[Ints], extents: bytes, span: Span
    ) -> Plan:
        """Plan the copy between these blocks and a lease's extents, which are offsets in `span`."""
        columns = None
        if _native_plan:
            columns = _native_plan(self.groups, self.num_blocks, block_ids, extents, *span)
        if columns:
            blocks, host, sizes = np.frombuffer(columns, np.int64).reshape(3, -1)
        else:  # the same by numpy, which also names the fault in whatever the C planner refuses
            blocks, host, sizes = pair(self.pieces(block_ids), Pieces.from_extents(extents, span))
        return Plan(blocks, host, sizes).toward(direction)


def _merged(table: Ints) -> Ints:
    """Join each region to the one before it, where the two touch in every block."""
    addresses, strides, lengths, storages = table.T
    first = np.ones(len(table), bool)
    first[1:] = (
        (addresses[1:] != addresses[:-1] + lengths[:-1])
        | (strides[1:] != strides[:-1])
        | (storages[1:] != storages[:-1])
    )
    merged: Ints = table[first]
    merged[:, 2] = np.add.reduceat(lengths, np.flatnonzero(first))
    return merged


def _regions_of(tensor: Strided) -> Ints:
    """Return a row for each region: its address, block stride, length and storage.

    The innermost dimensions that are contiguous make up one region. Every index into the other
    dimensions starts another.
    """
    _check_no_overlap(tensor)
    dims, length = tensor.inner_order(), tensor.item_bytes
    while dims and tensor.strides[dims[-1]] == length:
        length *= tensor.shape[dims.pop()]
    addresses = np.array([tensor.address], np.int64)
    for dim in dims:
        _check_count(len(addresses) * tensor.shape[dim])
        steps = np.arange(tensor.shape[dim]) * tensor.strides[dim]
        addresses = (addresses[:, None] + steps).ravel()
    columns = np.broadcast_arrays(addresses, tensor.strides[0], length, tensor.storage)
    return np.stack(columns, axis=1)


def _check_no_overlap(tensor: Strided) -> None:
    """Each stride must step over all that the smaller strides reach."""
    dims = tensor.inner_order() + ([0] if tensor.shape[0] > 1 else [])
    reach = tensor.item_bytes
    for dim in sorted(dims, key=lambda d: tensor.strides[d]):
        if tensor.strides[dim] < reach:
            raise Error(
                f"a tensor of shape {tensor.shape} overlaps itself, so loading one block would "
                "change another; register a tensor in which every block has its own memory"
            )
        reach += (tensor.shape[dim] - 1) * tensor.strides[dim]


def _check_count(regions: int) -> None:
    if regions > MAX_REGIONS:
        raise Error(
            f"a block is scattered over more than {MAX_REGIONS} separate runs of memory; "
            "make the tensors' last dimension contiguous"
        )
