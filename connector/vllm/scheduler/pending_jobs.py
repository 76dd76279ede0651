"""The jobs that the scheduler's side has planned, until every rank has ended them.

Each job takes a reference on its blocks, so that vLLM reuses none while a copy may touch it.
"""

import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from kvshm.connector.vllm.compat import manifest
from kvshm.connector.vllm.keys.adapters import Adapter
from kvshm.connector.vllm.step_messages import Jobs, LoadJob, Progress, StoreJob
from kvshm.transport.copy.plan import Direction
from kvshm.transport.protocol.messages import Retrieve, Store

Callback = Callable[[], None]


@dataclass
class _PendingJob:
    direction: Direction
    blocks: list[manifest.Block]
    ranks_left: int
    request_id: str = ""  # of a load
    on_failure: Callback | None = None  # of a store, like the next
    on_end: Callback | None = None
    has_failed: bool = False


class PendingJobs:
    """It outlives a fault of the connector's, so that every block is freed all the same.

    So it calls nobody back in the middle of its own work: callbacks wait for `run_callbacks`.
    A rank may report on a job after a reset has dropped it. That is ignored.
    """

    def __init__(self, block_pool: Any = None, ranks: int = 1) -> None:
        self.load_blocks = 0  # that loads refer to
        self.late_loads: set[int] = set()  # given up, yet they may still write
        self._pool, self._ranks = block_pool, ranks
        self._jobs: dict[int, _PendingJob] = {}
        self.unsent_stores: list[StoreJob] = []
        self._unsent_loads: dict[str, LoadJob] = {}  # by request
        self._due_callbacks: list[Callback] = []
        self._numbers = itertools.count()

    def __len__(self) -> int:
        return len(self._jobs)

    def add_store(
        self,
        store: Store,
        block_ids: list[list[int]],
        adapter: Adapter | None,
        on_end: Callback,
        on_failure: Callback | None = None,
    ) -> None:
        number = self._add(Direction.STORE, block_ids)
        self._jobs[number].on_end, self._jobs[number].on_failure = on_end, on_failure
        self.unsent_stores.append(StoreJob(number, store, block_ids, adapter))

    def add_load(
        self,
        request_id: str,
        retrieve: Retrieve | None,
        block_ids: list[list[int]],
        tokens: int,
        adapter: Adapter | None,
    ) -> None:
        """Without `retrieve`, the ranks only report a failure. A request has one load a step."""
        if request_id not in self._unsent_loads:
            number = self._add(Direction.LOAD, block_ids)
            self._jobs[number].request_id = request_id
            self._unsent_loads[request_id] = LoadJob(
                number, request_id, retrieve, block_ids, tokens, adapter
            )

    def take_unsent(self) -> Jobs:
        jobs = Jobs(self.unsent_stores, list(self._unsent_loads.values()))
        self.unsent_stores, self._unsent_loads = [], {}
        return jobs

    def drop_unsent_stores(self) -> None:
        while self.unsent_stores:
            self._drop(self.unsent_stores.pop().number)

    def drop_all_but(self, kept: Collection[int]) -> None:
        for number in [number for number in self._jobs if number not in kept]:
            self._drop(number)

    def note_progress(self, progress: Progress) -> list[str]:
        """Free the blocks of the jobs that have ended. Return the requests whose load failed."""
        failed_requests = []
        for number in progress.failed:
            job = self._jobs.get(number)
            if job and not job.has_failed:
                job.has_failed = True
                if job.on_failure:
                    self._due_callbacks.append(job.on_failure)
                if job.direction is Direction.LOAD:
                    failed_requests.append(job.request_id)
        self.late_loads.update(number for number in progress.late if number in self._jobs)
        for number in progress.ended:
            if job := self._jobs.get(number):
                job.ranks_left -= 1
                if not job.ranks_left:
                    self._drop(number)
        return failed_requests

    def run_callbacks(self) -> None:
        callbacks, self._due_callbacks = self._due_callbacks, []
        for callback in callbacks:
            callback()

    def has_orphaned_blocks(self, direction: Direction) -> bool:
        """Whether a job refers to a block that no request uses any more."""
        jobs = (job for job in self._jobs.values() if job.direction is direction)
        return any(block.ref_cnt == 1 for job in jobs for block in job.blocks)

    def _add(self, direction: Direction, block_ids: list[list[int]]) -> int:
        blocks = [self._pool.blocks[block_id] for ids in block_ids for block_id in ids]
        self._pool.touch(blocks)
        if direction is Direction.LOAD:
            self.load_blocks += len(blocks)
        number = next(self._numbers)
        self._jobs[number] = _PendingJob(direction, blocks, self._ranks)
        return number

    def _drop(self, number: int) -> None:
        job = self._jobs.pop(number)
        self.late_loads.discard(number)
        if job.direction is Direction.LOAD:
            self.load_blocks -= len(job.blocks)
        self._pool.free_blocks(reversed(job.blocks))  # tails are evicted first
        if job.on_end:
            self._due_callbacks.append(job.on_end)
