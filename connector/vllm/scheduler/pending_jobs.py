"""References on the blocks of each job, so that vLLM reuses none while a copy may touch it."""

import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from kvshm.transport.copy.plan import Direction


@dataclass
class _Hold:
    direction: Direction
    blocks: list[Any]
    ranks_left: int
    on_failure: Callable[[], None] | None
    on_end: Callable[[], None] | None


class Holds:
    """A rank may report on a job after a reset has dropped its hold. That is ignored."""

    def __init__(self, block_pool: Any, ranks: int) -> None:
        self.load_blocks = 0
        self.late_loads: set[int] = set()  # given up, yet they may still write
        self._pool, self._ranks = block_pool, ranks
        self._holds: dict[int, _Hold] = {}
        self._numbers = itertools.count()

    def __len__(self) -> int:
        return len(self._holds)

    def take(
        self,
        direction: Direction,
        block_ids: list[list[int]],
        on_failure: Callable[[], None] | None = None,
        on_end: Callable[[], None] | None = None,
    ) -> int:
        """Return the job's number."""
        blocks = [self._pool.blocks[block_id] for ids in block_ids for block_id in ids]
        self._pool.touch(blocks)
        self.load_blocks += len(blocks) if direction is Direction.LOAD else 0
        number = next(self._numbers)
        self._holds[number] = _Hold(direction, blocks, self._ranks, on_failure, on_end)
        return number

    def rank_failed(self, number: int) -> None:
        if (hold := self._holds.get(number)) and (on_failure := hold.on_failure):
            hold.on_failure = None
            on_failure()

    def rank_is_late(self, number: int) -> None:
        if number in self._holds:
            self.late_loads.add(number)

    def rank_ended(self, number: int) -> None:
        if hold := self._holds.get(number):
            hold.ranks_left -= 1
            if not hold.ranks_left:
                self._drop(number)

    def drop_all_but(self, kept: Collection[int]) -> None:
        for number in [number for number in self._holds if number not in kept]:
            self._drop(number)

    def has_orphaned(self, direction: Direction) -> bool:
        """Does a job hold a block that no request uses any more?"""
        holds = (hold for hold in self._holds.values() if hold.direction is direction)
        return any(block.ref_cnt == 1 for hold in holds for block in hold.blocks)

    def _drop(self, number: int) -> None:
        hold = self._holds.pop(number)
        self.late_loads.discard(number)
        self.load_blocks -= len(hold.blocks) if hold.direction is Direction.LOAD else 0
        self._pool.free_blocks(reversed(hold.blocks))  # tails are evicted first
        if hold.on_end:
            hold.on_end()
