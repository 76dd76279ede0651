"""The jobs that a worker has been sent, each of which it reports exactly once.

    waiting ──start──► running ──► reported ──► ended
       └─────refuse───────────────────┘

vLLM learns of a load through its transfer results, at once if the load is late. The scheduler's
side learns that a job has ended, and frees its blocks, only when nothing can write to them.
"""

from collections.abc import Callable

import numpy as np

from kvshm.connector.jobs import Outcome, RunningJobs
from kvshm.connector.transfers import Transfers
from kvshm.connector.vllm.hosts import for_rank
from kvshm.connector.vllm.keys.adapters import Adapter
from kvshm.connector.vllm.step_messages import Jobs, LoadJob, Progress, StoreJob
from kvshm.transport.client.runtime import Runtime
from kvshm.transport.copy.plan import Direction

_SETTLE_S = 1.0  # that a reset waits for transfers to finish, and then for loads to stop
_SETTLE_POLL_S = 0.002


class AcceptedJobs:
    """It outlives a fault of the connector's, so that vLLM waits for no job in vain."""

    def __init__(
        self, runtime: Runtime, allows: Callable[[Adapter | None, bool], bool] = lambda *_: False
    ) -> None:
        self.transfers: Transfers | None = None  # while there is none, every job is refused
        self.progress = Progress()  # that the scheduler's side has yet to be told
        self._runtime = runtime
        self._allows = allows  # whether a job that names this adapter may start
        self._running = RunningJobs(runtime.clock)
        self._latest: Jobs | None = None
        self._waiting: dict[Direction, list[LoadJob | StoreJob]] = {d: [] for d in Direction}
        self._unreported_loads: dict[int, LoadJob] = {}
        self._finished: set[str] = set()  # requests whose load has an outcome
        self._failed: set[str] = set()

    @property
    def has_loads(self) -> bool:
        return bool(self._unreported_loads)

    def accept(self, jobs: Jobs) -> None:
        """Take a step's jobs. The guard may offer the same ones twice."""
        if jobs is not self._latest:
            self._latest = jobs
            self._waiting[Direction.STORE] += jobs.stores
            self._waiting[Direction.LOAD] += jobs.loads
            self._unreported_loads |= {job.number: job for job in jobs.loads}

    def start(self, direction: Direction, rank: int) -> None:
        """Start the waiting jobs. If that raises, those that have not begun are still waiting."""
        waiting = self._waiting[direction]
        while waiting:
            self._start(waiting[0], direction, rank)
            del waiting[0]

    def refuse(self, *directions: Direction) -> None:
        """Fail the waiting jobs without starting them."""
        for direction in directions:
            while self._waiting[direction]:
                self._running.refuse(self._waiting[direction].pop().number, direction)

    def fail_all(self) -> None:
        """No job so far may succeed. A store that is under way is never committed."""
        self.refuse(*Direction)
        self._running.abandon_all()

    def collect(self) -> list[Outcome]:
        """Note what has ended or become overdue. A load's outcome counts the tokens it spared."""
        outcomes, ended = self._running.collect()
        self.progress.ended += ended
        return [self._note(outcome, outcome.number in ended) for outcome in outcomes]

    def take_results(self) -> tuple[set[str], set[str]]:
        """The requests whose load this rank has finished, and those of them that failed."""
        results = self._finished, self._failed
        self._finished, self._failed = set(), set()
        return results

    def take_progress(self) -> Progress | None:
        progress, self.progress = self.progress, Progress()
        return None if progress == self.progress else progress

    def settle(self) -> list[int]:
        """Let transfers finish, within reason, and return the loads that may still write."""
        self._wait_while(self._running.may_finish_soon)
        self._running.abandon_unfinished()
        self._wait_while(self._running.writing_loads)
        return self._running.writing_loads()

    def leave_server(self) -> None:
        if self.transfers:
            self.transfers.close()
        self.transfers = None

    def leave_server_when_idle(self) -> None:
        """Unpin all that was pinned for this worker, unless that would wait for a transfer."""
        if not (self._running.may_finish_soon() or self._running.writing_loads()):
            self.leave_server()

    def _start(self, job: LoadJob | StoreJob, direction: Direction, rank: int) -> None:
        if not self._allows(job.adapter, direction is Direction.STORE):
            return self._running.refuse(job.number, direction)
        hosts = self._latest.hosts if self._latest else ()
        store = for_rank(job.store, rank, hosts) if isinstance(job, StoreJob) else None
        if store and store.namespace.position_of(rank) % store.namespace.replicas:
            self.progress.ended.append(job.number)  # a neighbour stores the same bytes
            return
        block_ids = [np.array(ids, np.int64) for ids in job.block_ids]
        if self.transfers and store:
            transfer = self.transfers.store(store, block_ids)
        elif self.transfers and isinstance(job, LoadJob) and job.retrieve:
            transfer = self.transfers.load(
                for_rank(job.retrieve, rank, hosts), block_ids, whole=True
            )
        else:
            return self._running.refuse(job.number, direction)
        self._running.add(job.number, direction, self.transfers, transfer)

    def _note(self, outcome: Outcome, has_ended: bool) -> Outcome:
        has_failed = outcome.tokens is None
        if has_failed:
            self.progress.failed.append(outcome.number)
        load = self._unreported_loads.pop(outcome.number, None)
        if not load:
            return outcome
        self._finished.add(load.request_id)
        if has_failed:
            self._failed.add(load.request_id)
        if not has_ended:
            self.progress.late.append(outcome.number)
        return outcome if has_failed else outcome._replace(tokens=load.tokens)

    def _wait_while(self, condition: Callable[[], object]) -> None:
        deadline = self._runtime.clock() + _SETTLE_S
        while condition() and self._runtime.clock() < deadline:
            self._runtime.sleep(_SETTLE_POLL_S)
