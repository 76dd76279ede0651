"""A worker's side: run the scheduler's jobs in the background, and report each exactly once.

vLLM learns of a load through its transfer results, at once if the load is late. The scheduler's
side learns that a job has ended, and frees its blocks, only when nothing can write to them.
"""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from kvshm.connector import engine
from kvshm.connector.jobs import RunningJobs
from kvshm.connector.tensors import PagedTensors
from kvshm.connector.transfers import Transfers
from kvshm.connector.vllm.compat import probes
from kvshm.connector.vllm.model import shard
from kvshm.connector.vllm.settings import Settings
from kvshm.connector.vllm.side import Side
from kvshm.connector.vllm.stats import Recorder, Stats
from kvshm.connector.vllm.step_messages import Jobs, LoadJob, Progress, Settled, Shard, StoreJob
from kvshm.shm_layout.errors import Error
from kvshm.transport.copy.plan import Direction, Ints

_IDLE_PAUSE_S = 0.0002
_SETTLE_S = 1.0  # that a reset waits for transfers to finish, and then for loads to stop
_SETTLE_POLL_S = 0.002


class WorkerSide(Side):
    def __init__(self, config: Any, kv_cache_config: Any, settings: Settings) -> None:
        self._config, self._kv_cache_config, self._settings = config, kv_cache_config, settings
        self._rank: int = config.parallel_config.rank
        self._stats = Recorder(counts_tokens=self._rank == 0)
        self._shard = Shard(problem="vLLM gave the connector no KV tensors")
        self._tensors: PagedTensors | None = None
        self._transfers: Transfers | None = None  # None while the KV cache is asleep
        self._running = RunningJobs(time.monotonic)
        self._loads: dict[int, LoadJob] = {}  # that vLLM has not been told about
        self._waiting_stores: list[StoreJob] = []
        self._progress = Progress()
        self._updates = 0  # of the weights
        self._is_idle = False

    def register(self, kv_caches: dict[str, Any]) -> None:
        self.close()
        try:
            described = shard.describe(self._config, self._kv_cache_config, kv_caches)
            self._tensors, self._shard = described
        except Error as error:
            self._tensors, self._shard = None, Shard(problem=str(error))
        self.connect()

    def connect(self) -> None:
        if self._tensors and not self._transfers:
            self._transfers = engine.open_transfers(
                self._settings.endpoint(self._config),
                self._rank,
                self._tensors,
                self._settings.transport,
                server_may_write=probes.FAILS_LOADS_BY_REQUEST,
            )

    def close(self) -> None:
        if self._transfers:
            self._transfers.close()
        self._transfers = None

    def accept(self, jobs: Jobs) -> None:
        """Every runner has queued the zeroing of new blocks by now, but not the forward pass."""
        self.start_stores()  # the last step's: a runner may skip wait_for_save on an early stage
        self._is_idle, self._waiting_stores = jobs.idle, jobs.stores
        if jobs.wants_shards:
            self._progress.shards[self._rank] = self._shard
        if is_outdated := jobs.updates.get(self._rank, 0) != self._updates:
            self._progress.updates[self._rank] = self._updates
            self._refuse_stores()
        for job in jobs.loads:
            self._loads[job.number] = job
            if self._transfers and job.retrieve and not is_outdated:
                transfer = self._transfers.load(job.retrieve, _arrays(job), whole=True)
                self._running.add(job.number, Direction.LOAD, self._transfers, transfer)
            else:
                self._running.refuse(job.number, Direction.LOAD)

    def start_stores(self) -> None:
        """Call once the step's compute is queued."""
        if not self._transfers:
            return self._refuse_stores()
        stores, self._waiting_stores = self._waiting_stores, []
        for job in stores:
            if self._rank % job.store.namespace.replicas:  # a neighbour stores the same bytes
                self._progress.ended.append(job.number)
                continue
            transfer = self._transfers.store(job.store, _arrays(job))
            self._running.add(job.number, Direction.STORE, self._transfers, transfer)

    def results(self) -> tuple[set[str], set[str]]:
        if self._is_idle and self._loads:
            time.sleep(_IDLE_PAUSE_S)  # an engine that spins would keep the GIL from the load
        self._is_idle = False
        finished, failed = set(), set()
        outcomes, ended = self._running.collect()
        self._progress.ended += ended
        for number, direction, tokens, seconds in outcomes:
            if tokens is None:
                self._progress.failed.append(number)
            if load := self._loads.pop(number, None):
                finished.add(load.request_id)
                if tokens is None:
                    failed.add(load.request_id)
                if number not in ended:
                    self._progress.late.append(number)
            self._stats.transfer(direction, tokens and (load.tokens if load else tokens), seconds)
        return finished, failed

    def take_progress(self) -> Progress | None:
        progress, self._progress = self._progress, Progress()
        return None if progress == self._progress else progress

    def take_stats(self) -> Stats | None:
        return self._stats.take()

    def settle(self) -> Settled:
        """Let transfers finish, within reason. A store that has not is never committed."""
        self.start_stores()
        _wait_while(self._running.may_finish_soon)
        self._running.abandon_unfinished()
        _wait_while(self._running.writing_loads)
        return Settled(self._running.writing_loads(), {self._rank: self._updates})

    def note_new_weights(self) -> None:
        self._updates += 1
        self._refuse_stores()
        self._running.void_all()

    def _refuse_stores(self) -> None:
        stores, self._waiting_stores = self._waiting_stores, []
        for job in stores:
            self._running.refuse(job.number, Direction.STORE)


def _wait_while(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + _SETTLE_S
    while condition() and time.monotonic() < deadline:
        time.sleep(_SETTLE_POLL_S)


def _arrays(job: LoadJob | StoreJob) -> list[Ints]:
    return [np.array(ids, np.int64) for ids in job.block_ids]
