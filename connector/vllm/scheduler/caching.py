"""The scheduler's side of an engine that caches. It follows each request through vLLM's hooks.

A request is looked up when it arrives. On a hit vLLM allocates blocks and parks the request until
every rank has reported the load (loads.py). After a failed load the request is recomputed, without
asking again. Each step stores the chunks that it completes (stores.py). Every job keeps its blocks
from reuse until all ranks have ended it (pending_jobs.py).
"""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

from kvshm.connector import engine
from kvshm.connector.vllm.compat import manifest, probes
from kvshm.connector.vllm.keys.adapters import Adapter
from kvshm.connector.vllm.model import untested
from kvshm.connector.vllm.model.groups import Model
from kvshm.connector.vllm.scheduler.admission import Admission
from kvshm.connector.vllm.scheduler.eligibility import Eligibility
from kvshm.connector.vllm.scheduler.feature import Feature
from kvshm.connector.vllm.scheduler.leaders import Leaders
from kvshm.connector.vllm.scheduler.loads import Loads
from kvshm.connector.vllm.scheduler.namespaces import Namespaces
from kvshm.connector.vllm.scheduler.parked import ParkedRequests
from kvshm.connector.vllm.scheduler.pending_jobs import PendingJobs
from kvshm.connector.vllm.scheduler.placement import placement_of
from kvshm.connector.vllm.scheduler.prefill_speed import PrefillSpeed
from kvshm.connector.vllm.scheduler.request import Phase, RequestState
from kvshm.connector.vllm.scheduler.stale_media import StaleMedia
from kvshm.connector.vllm.scheduler.stamping import Stamping
from kvshm.connector.vllm.scheduler.stamps import BlockStamps
from kvshm.connector.vllm.scheduler.stores import Stores
from kvshm.connector.vllm.scheduler.uncached import UncachedScheduler
from kvshm.connector.vllm.settings import Settings
from kvshm.connector.vllm.stats import Recorder, Stats
from kvshm.connector.vllm.step_messages import Jobs, Progress, Settled
from kvshm.shm_layout.errors import Error
from kvshm.transport.client.runtime import Runtime
from kvshm.transport.protocol.messages import Announce

log = logging.getLogger(__name__)


class CachingScheduler(UncachedScheduler):
    """Any method raises `Error`, with the reason, where the engine cannot cache.

    Its public attributes are what the features in `optional/` may build on.
    """

    is_caching = True

    def __init__(
        self,
        config: manifest.Config,
        kv_cache_config: manifest.KVCacheConfig,
        manager: manifest.KVCacheManager,
        settings: Settings,
        runtime: Runtime,
    ) -> None:
        model, pool = Model(config, kv_cache_config, manager, settings.weights), manager.block_pool
        super().__init__(PendingJobs(pool, model.ranks), ParkedRequests())
        self.model, self.manager, self.clock = model, manager, runtime.clock
        self.states: dict[str, RequestState] = {}  # by request id
        self.features: list[Feature] = []
        step_tokens = config.scheduler_config.max_num_batched_tokens
        self.prefill_speed = PrefillSpeed(step_tokens, self.clock)
        self._role = config.kv_transfer_config.kv_role
        self._recorder, self._notice = Recorder(), untested.notice()
        self._eligibility = Eligibility(config)
        self._admission = Admission(model, pool, self.jobs, self.parked)
        self._leaders = Leaders(model, manager.enable_caching)
        self._is_delaying = False  # whether a feature refused the latest allocation
        self._stale_media = StaleMedia()
        self._loaded_adapters: list[Adapter] = []  # that the next step passes on to all ranks
        stamps = BlockStamps(pool)
        self._stamping = Stamping(config, model, manager, stamps)
        self.lookups = engine.open_lookups(settings.endpoint(config, runtime))
        self._placement = placement_of(config, self.lookups, settings.address_for(config))
        self.namespaces = Namespaces(
            model, pool, stamps, self.lookups, self._placement, settings.save_decode_cache
        )
        self._loads = Loads(
            self._role,
            self.lookups,
            self.namespaces,
            self._admission,
            self.jobs,
            self._leaders,
            self.features,
            self.clock,
            self.prefill_speed,
        )
        self.stores = Stores(manager, self.namespaces, self._eligibility, self.jobs, self.features)
        self._report_state()

    def close(self) -> None:
        self.lookups.close()

    def checkpoint_restore(self, endpoint: engine.Endpoint) -> None:
        engine.reopen_lookups(self.lookups, endpoint)
        # Every copy of a checkpoint has the same secrets, which keep engines' own entries apart.
        self.namespaces.reset()
        self._eligibility.trusts_media_ids = False
        self._report_state()

    def bind_scheduler(self, scheduler: manifest.Scheduler) -> None:
        super().bind_scheduler(scheduler)
        self._admission.scheduler = scheduler
        if not scheduler.recompute_kv_load_failures:
            scheduler.recompute_kv_load_failures = True
            log.warning(
                "kvshm: kv_load_failure_policy is now recompute for every member of the "
                "MultiConnector, since a cache that fails must not fail a request"
            )

    def get_kv_connector_stats(self) -> Stats | None:
        self._report_state()
        has_servers = self.lookups.session is not None and not self._placement.why_away
        self._recorder.condition(self.namespaces.state, connected=has_servers)
        return self._recorder.take()

    # A request

    def on_new_request(self, request: manifest.Request) -> None:
        if request.resumable:
            self.parked.streams[request.request_id] = request
        if not self.states:
            self._placement.wake()
        state = self.states[request.request_id] = self._eligibility.state_of(request)
        for feature in self.features:
            feature.on_new_request(state)
        self._loads.look_up(state)

    def may_load_async(self, request: manifest.Request) -> bool:
        state = self.states.get(request.request_id)
        return bool(state and state.may_load)

    def get_num_new_matched_tokens(
        self, request: manifest.Request, local_tokens: int
    ) -> int | None:
        state = self.states[request.request_id]
        state.begin(self.namespaces.stamp_of(state), local_tokens)
        if super().get_num_new_matched_tokens(request, local_tokens) is None:
            return None
        if not probes.may_wait(request):
            return 0
        lookup = state.keys and state.keys.lookup
        if lookup and local_tokens < lookup.asked_tokens and lookup.is_open_for_this_step():
            return None  # the short way: with a slow server, every waiting request comes here
        started_at = self.clock()
        tokens = self._loads.offer(state)
        self._recorder.waited_for_lookup(self.clock() - started_at)
        if tokens is not None:
            for feature in self.features:
                feature.before_allocation(state)
        return tokens

    def reserved_blocks(self, request: manifest.Request, tokens: int) -> int | None:
        state = self.states[request.request_id]
        blocks = 0 if request.num_computed_tokens else self._admission.reserved_blocks(state)
        if blocks is None:
            return None
        self._is_delaying = any(each.delays_allocation(state, tokens) for each in self.features)
        return None if self._is_delaying else blocks

    def update_state_after_alloc(
        self, request: manifest.Request, blocks: manifest.KVCacheBlocks, external_tokens: int
    ) -> None:
        state = self.states[request.request_id]
        if external_tokens:
            self._loads.plan(state, blocks.blocks, external_tokens)
        super().update_state_after_alloc(request, blocks, external_tokens)
        state.phase = Phase.LOADING if external_tokens else Phase.COMPUTING
        state.leaders.clear()
        if (token := self._stale_media.first_token(request)) is not None:
            state.distrust_from(token)
        self._stamping.note_admitted(state)
        if state.is_cached and not self.lookups.session and not state.keys:
            state.uncached_reason = "no_server"
        for feature in self.features:
            feature.on_admitted(state)
        self.namespaces.weights.note_request()
        if state.keys and state.keys.lookup:
            chunks = state.keys.lookup.answered_chunks
            state.keys.lookup = None  # a preempted request asks afresh
            for feature in self.features:
                feature.on_chunks_offered(request, state.keys, chunks)

    def reply_params(self, request: manifest.Request) -> dict[str, Any]:
        params: dict[str, Any] = {}
        if state := self.states.get(request.request_id):
            for feature in self.features:
                params |= feature.reply_params(state)
        return params

    def request_finished(self, request: manifest.Request) -> None:
        super().request_finished(request)
        if state := self.states.pop(request.request_id, None):
            for feature in self.features:
                feature.on_request_finished(state)

    # A step

    def build_connector_meta(self, output: manifest.SchedulerOutput) -> Jobs:
        self._stamping.stamp_step(output, self.states)
        self.stores.plan(output, self.states)
        if self._role == "kv_producer":  # so that a consumer's lookup waits for these stores
            for job in self.jobs.unsent_stores:
                self.lookups.tell(Announce(job.store))
        self._admission.end_step()
        self._leaders.end_step()
        self.lookups.end_step()
        self._placement.end_step()
        self.prefill_speed.step_scheduled(output.num_scheduled_tokens.values())
        for feature in self.features:
            feature.on_step(output)
        wants_shards = self.namespaces.needs_shards_this_step()
        jobs = super().build_connector_meta(output)  # last, so that a fault loses no job
        jobs.is_caching, jobs.idle = True, not output.num_scheduled_tokens
        jobs.wants_shards, jobs.updates = wants_shards, self.namespaces.weights.updates
        jobs.adapters, self._loaded_adapters = self._loaded_adapters, []
        jobs.hosts = self._placement.hosts if jobs.stores or jobs.loads else ()
        return jobs

    def update_connector_output(self, connector_output: manifest.ConnectorOutput) -> None:
        super().update_connector_output(connector_output)
        progress = connector_output.kv_connector_worker_meta
        if isinstance(progress, Progress):
            self._learn_weights(progress)
            self.namespaces.learn_shards(progress.shards)
            self.namespaces.learn_places(progress.places)
        for request_id in connector_output.finished_recving or ():
            state = self.states.get(request_id)
            if state and state.phase is Phase.LOADING and state.may_load:  # unless it was lost
                for feature in self.features:
                    feature.on_loaded(state)
        self.jobs.run_callbacks()

    def take_events(self) -> list[Any]:
        self.prefill_speed.step_ended()  # vLLM calls this hook once for each step's output
        return [event for feature in self.features for event in feature.take_events()]

    def has_pending_push_work(self) -> bool:
        has_jobs = super().has_pending_push_work()
        return has_jobs or any(feature.needs_a_step for feature in self.features)

    def has_pending_block_frees(self) -> bool:
        if self._is_delaying or super().has_pending_block_frees():
            return True
        if self._scheduler.running:
            state = self.states[probes.next_to_preempt(self._scheduler).request_id]
            for feature in self.features:
                feature.on_preemption(state)
        return False

    # Resets and new weights

    def learn_from_ranks(self, ask: Callable[[], list[Progress]]) -> None:
        news = ask()
        if not all(isinstance(progress, Progress) for progress in news):
            raise Error("a call to its workers failed, and their answers are out of step")
        self._learn_weights(functools.reduce(Progress.aggregate, news))
        self._report_state()

    def reset_cache(self) -> None:
        self.namespaces.reset()
        self._outdate_kv()
        self._report_state()

    def free_blocks_for_reset(self, reports: Sequence[Settled]) -> None:
        super().free_blocks_for_reset(reports)
        self.jobs.run_callbacks()

    def on_prefix_cache_emptied(self) -> None:
        for feature in self.features:
            feature.on_prefix_cache_emptied()

    def _learn_weights(self, progress: Progress) -> None:
        if progress.problem:
            raise Error(progress.problem)
        if self.namespaces.learn_weights(progress.weights):
            self._outdate_kv()
        self._loaded_adapters += progress.adapters
        for loaded in progress.adapters:
            if not self._eligibility.adapters.learn_loaded(loaded):
                self._give_up_adapter(loaded.number)

    def _outdate_kv(self) -> None:
        self._restart_hits(list(self.parked.loads.values()))
        self._stale_media.note_new_weights(self._scheduler)

    def _give_up_adapter(self, number: int) -> None:
        for request_id, state in self.states.items():
            if state.is_cached and state.adapter and state.adapter.number == number:
                state.run_uncached("adapter")
                if request_id in self.parked.loads:
                    self._restart_hits([state.request])

    def _on_loads_lost(self, requests: list[manifest.Request]) -> None:
        # A second load could fail again. From 0.35 it might also never fit, since vLLM keeps the
        # room for the first one reserved.
        for request in requests:
            if state := self.states.get(request.request_id):
                state.may_load, state.keys = False, None

    def _report_state(self) -> None:
        own = self.namespaces
        reason = own.reason or self._eligibility.limit or self._notice
        state, ranks = own.state, self._placement.own_ranks
        if self._placement.why_away:
            state, reason = "uncached", self._placement.why_away
        self.lookups.describe(engine.engine_report(state, reason, ranks, own.settings))
