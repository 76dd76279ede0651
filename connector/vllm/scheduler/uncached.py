"""The scheduler's side of an engine that caches nothing.

It offers no hit and plans no store. If the engine was caching until a fault, this side sees the
jobs of that time to their end, so that no request stays parked and no block stays referenced.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from kvshm.connector import engine
from kvshm.connector.link import Link
from kvshm.connector.vllm.compat import manifest, probes
from kvshm.connector.vllm.explanation import Explanation
from kvshm.connector.vllm.scheduler.parked import ParkedRequests
from kvshm.connector.vllm.scheduler.pending_jobs import PendingJobs
from kvshm.connector.vllm.step_messages import Jobs, Progress, Settled
from kvshm.transport.copy.plan import Direction
from kvshm.transport.protocol.messages import Done, Tally

if TYPE_CHECKING:
    from kvshm.connector.vllm.stats import Recorder, Stats


class UncachedScheduler:
    """Its methods are named for the hooks that call them. `CachingScheduler` extends it.

    After a fault the guard repeats the hook here, so each method must bear a second call.
    """

    is_caching = False

    def __init__(self, jobs: PendingJobs, parked: ParkedRequests) -> None:
        self.jobs, self.parked = jobs, parked
        self._scheduler: Any = None  # vLLM's own
        self._latest_output: Any = None
        self._link: Link | None = None
        self._reason = ""
        self._stats: Recorder | None = None

    def uncached(self) -> "UncachedScheduler":
        """The side that takes over from this one."""
        successor = UncachedScheduler(self.jobs, self.parked)
        successor._scheduler, successor._latest_output = self._scheduler, self._latest_output
        self.jobs.drop_unsent_stores()
        return successor

    def report(self, endpoint: engine.Endpoint, reason: str, stats: "Recorder | None") -> None:
        """From now on, show as uncached in the server's status and in vLLM's metrics."""
        self._reason, self._stats = reason, stats
        self._link = engine.report_uncached(endpoint, reason)

    def close(self) -> None:
        if self._link:
            self._link.close()

    def checkpoint_restore(self, endpoint: engine.Endpoint) -> None:
        """The process has been restored from a checkpoint, for which this side was closed."""
        self.close()
        self.report(endpoint, self._reason, self._stats)

    def bind_scheduler(self, scheduler: manifest.Scheduler) -> None:
        self._scheduler = scheduler

    def get_kv_connector_stats(self) -> "Stats | None":
        if not self._stats:
            return None
        self._stats.condition("uncached", connected=bool(self._link and self._link.peek()))
        return self._stats.take()

    # A request

    def on_new_request(self, request: manifest.Request) -> None:
        """A request has entered vLLM's queue."""
        if self._link and (session := self._link.peek()):
            session.ask(Tally(uncached_requests={"engine": 1}), Done)  # nobody waits for this

    def may_load_async(self, request: manifest.Request) -> bool:
        return False

    def get_num_new_matched_tokens(
        self, request: manifest.Request, local_tokens: int
    ) -> int | None:
        """The tokens that can be loaded after vLLM's own hit, or None to be asked again."""
        self.parked.unpark(request.request_id)  # vLLM asks only about a request that has no KV
        is_idle = self._scheduler is not None and not self._scheduler.running
        if self.parked.must_give_way(is_idle) and probes.may_wait(request):
            return None
        return 0

    def reserved_blocks(self, request: manifest.Request, tokens: int) -> int | None:
        """How many blocks an allocation up to `tokens` must leave free, or None to refuse it."""
        return 0

    def update_state_after_alloc(
        self, request: manifest.Request, blocks: manifest.KVCacheBlocks, external_tokens: int
    ) -> None:
        """vLLM has allocated for a request: to load `external_tokens` into, or else to run it."""
        if external_tokens:  # vLLM now waits for a load, so one must be reported, if only as failed
            # This does nothing if `Loads.plan` has added the job.
            self.jobs.add_load(request.request_id, None, [], external_tokens, None)
            self.parked.park(request)
        else:
            self.parked.unpark(request.request_id)

    def reply_params(self, request: manifest.Request) -> dict[str, Any]:
        """What kvshm adds to the `kv_transfer_params` of the reply to a request that is ending."""
        explanation = Explanation(reason="engine")
        explanation.write_to_log(request)
        return explanation.reply_params(request)

    def request_finished(self, request: manifest.Request) -> None:
        self.parked.note_finished(request.request_id)

    # A step

    def build_connector_meta(self, output: manifest.SchedulerOutput) -> Jobs:
        """vLLM has scheduled a step. Return the jobs that go with it."""
        self.parked.end_step()
        if self.parked.streams and not self._scheduler.running:
            # A stream and a loaded hit could each wait for the other's blocks for ever.
            self._restart(self.parked.ready_loads())
        return self.jobs.take_unsent()

    def update_connector_output(self, connector_output: manifest.ConnectorOutput) -> None:
        """The ranks have reported on a step."""
        if connector_output is self._latest_output:
            return
        self._latest_output = connector_output
        progress = connector_output.kv_connector_worker_meta
        failed = self.jobs.note_progress(progress) if isinstance(progress, Progress) else []
        requests = [self.parked.loads[each] for each in failed if each in self.parked.loads]
        if not probes.FAILS_LOADS_BY_REQUEST:
            for request in requests:
                probes.restart(self._scheduler, request)
        for request_id in connector_output.finished_recving or ():
            self.parked.note_loaded(request_id)
        self._on_loads_lost(requests)

    def take_events(self) -> list[Any]:
        return []

    def has_pending_push_work(self) -> bool:
        """Whether an idle engine should go on stepping, since only a step brings reports."""
        return len(self.jobs) > 0

    def has_pending_block_frees(self) -> bool:
        """Whether vLLM can wait for blocks, where it would otherwise preempt a request."""
        return self.jobs.has_orphaned_blocks(Direction.STORE)

    # Resets and new weights

    def learn_from_ranks(self, ask: Callable[[], list[Progress]]) -> None:
        """The workers have run a call that may change their weights. `ask` gets each one's news."""
        self._restart_hits(list(self.parked.loads.values()))

    def reset_cache(self) -> None:
        """The user wants no hit on anything that was cached until now."""

    def free_blocks_for_reset(self, reports: Sequence[Settled]) -> None:
        """Free every block that kvshm would keep from a reset, given each rank's word."""
        self._restart(list(self.parked.loads.values()))
        self.jobs.drop_all_but({number for report in reports for number in report.late})

    def on_prefix_cache_emptied(self) -> None:
        """vLLM has reset its own cache."""

    def _restart_hits(self, requests: list[manifest.Request]) -> None:
        """These parked requests have not begun, and must not begin from the KV that they hit."""
        for request in requests:
            manager = self._scheduler.kv_cache_manager
            tables = manager.get_block_ids(request.request_id)
            manager.block_pool.evict_blocks({block_id for table in tables for block_id in table})
        self._restart(requests)

    def _restart(self, requests: list[manifest.Request]) -> None:
        """Take the blocks from these parked requests."""
        for request in requests:
            probes.restart(self._scheduler, request)
        self._on_loads_lost(requests)

    def _on_loads_lost(self, requests: list[manifest.Request]) -> None:
        """These requests start again from nothing, as their load failed or was taken away."""
