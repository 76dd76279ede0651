"""The rules about leased space that a client and the server must both follow."""

import enum
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kvshm.shm_layout.errors import Error
from kvshm.transport.protocol import messages as m

DMA_GRACE_S = 2.0  # how long DMA is assumed to be able to outlive its process
WINDOW = 16  # transfers that a client may have leased ahead, in each direction


class CopyingSide(enum.Enum):
    """Which process moves a transfer's bytes. Each route has its own answer."""

    CLIENT = enum.auto()
    SERVER = enum.auto()
    BOTH = enum.auto()


def granted_blocks(
    request: m.Store | m.Retrieve,
    grant: m.Reserved | m.Found,
    block_ids: Sequence[NDArray[np.int64]],
) -> Sequence[NDArray[np.int64]]:
    """Pick out, for each group, the blocks that a grant covers.

    A load may have found only the start of its prefix, and a store skips the chunks that L1 has.
    """
    groups = request.namespace.groups
    if isinstance(grant, m.Found):
        if grant.chunks * m.KEY_BYTES == len(request.keys):
            return block_ids
        return [ids[: grant.chunks * groups[0].entry_blocks] for ids in block_ids]
    assert isinstance(request, m.Store)
    if grant.chunks == request.chunks:
        return block_ids
    try:
        return [
            ids.reshape(-1, group.entry_blocks)[np.searchsorted(offered, granted)].ravel()
            for group, offered, granted, ids in zip(
                groups, request.chunks, grant.chunks, block_ids, strict=True
            )
        ]
    except (ValueError, IndexError):
        raise Error("give a block id for each block of the chunks on offer") from None
