"""A stamp for each of vLLM's blocks, which says what its KV was computed under.

vLLM's own cache hands a block to any request with the same hash, but that hash may leave out the
adapter's files, the weights, and more. So kvshm stores a block only for a request with the block's
stamp, whichever way it was found. Allocation clears a stamp, and a block without one is never
stored. stamping.py decides which blocks get one.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from kvshm.connector.vllm.compat import manifest
from kvshm.connector.vllm.keys.adapters import Adapter


class Stamp(NamedTuple):
    """All that a request's KV depends on, that can differ within an engine, and is not hashed."""

    changes: int  # how often the engine's weights may have changed; it only rises
    adapter: Adapter | None  # with its number, by which the workers check it
    unhashed: bytes  # such parts of the request as the mask of a mixed prompt


class BlockStamps:
    def __init__(self, pool: manifest.BlockPool) -> None:
        self._stamps: list[Stamp | None] = [None] * pool.num_gpu_blocks
        allocate = pool.get_new_blocks

        def allocate_unstamped(*arguments: Any, **options: Any) -> Any:
            blocks = allocate(*arguments, **options)
            self.set(blocks, None)
            return blocks

        pool.get_new_blocks = allocate_unstamped  # on this engine's pool alone

    def set(self, blocks: Iterable[Any], stamp: Stamp | None) -> None:
        for block in blocks:
            self._stamps[block.block_id] = stamp

    def copy(self, source_id: int, destination_id: int) -> None:
        self._stamps[destination_id] = self._stamps[source_id]

    def all_match(self, block_ids: Iterable[int], stamp: Stamp | None) -> bool:
        return all(self._stamps[block_id] == stamp for block_id in block_ids)
