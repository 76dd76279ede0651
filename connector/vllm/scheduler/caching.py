"""The scheduler's side: it follows each request through the states of request.py.

A request is looked up when it arrives. On a hit vLLM allocates blocks and parks it until every
rank reports the load; after a failed load it is recomputed, without asking again. Each step
stores the chunks that it completes. Every job holds its blocks until all ranks have ended it.
"""

import functools
import logging
import time
from collections.abc import Sequence
from typing import Any

from kvshm.connector import engine
from kvshm.connector.vllm.compat import probes
from kvshm.connector.vllm.model import drafts
from kvshm.connector.vllm.model.groups import Model
from kvshm.connector.vllm.optional.kv_events import KVEvents
from kvshm.connector.vllm.optional.lazy import LazyStores, why_eager
from kvshm.connector.vllm.optional.retention import Retentions
from kvshm.connector.vllm.scheduler.admission import Admission
from kvshm.connector.vllm.scheduler.eligibility import Eligibility
from kvshm.connector.vllm.scheduler.namespaces import Namespaces
from kvshm.connector.vllm.scheduler.pending_jobs import Holds
from kvshm.connector.vllm.scheduler.request import PendingLookup, RequestKeys, RequestState, State
from kvshm.connector.vllm.scheduler.stores import Stores
from kvshm.connector.vllm.scheduler.suspect_blocks import Doubts
from kvshm.connector.vllm.settings import Settings
from kvshm.connector.vllm.side import Side
from kvshm.connector.vllm.stats import Recorder, Stats
from kvshm.connector.vllm.step_messages import Jobs, LoadJob, Progress, Settled
from kvshm.transport.copy.plan import Direction
from kvshm.transport.protocol.messages import Announce, Lookup

log = logging.getLogger(__name__)

_LAZY_WAIT_S = 0.2  # that a hit waits for the stores of what its blocks would evict
CONSUMER_WAIT_S = 0.5  # for the stores that a producer has announced


class SchedulerSide(Side):
    """Raises `Error`, with the reason, for a model that must run uncached."""

    def __init__(self, config: Any, kv_cache_config: Any, settings: Settings, manager: Any) -> None:
        model = self._model = Model(config, kv_cache_config, manager)
        self._role = config.kv_transfer_config.kv_role
        self._eligibility = Eligibility(config)
        self._lookups = engine.open_lookups(settings.endpoint(config))
        pool = manager.block_pool
        self._namespaces = Namespaces(model, pool, self._lookups, settings.save_decode_cache)
        self._holds = Holds(pool, model.ranks)
        self._admission = Admission(model, pool, self._holds)
        lazy = None
        if settings.lazy_offload and (reason := why_eager(config, model)):
            log.warning("kvshm: lazy_offload has no effect, and stores are eager: %s", reason)
        elif settings.lazy_offload:
            lazy = LazyStores(model, pool, self._namespaces, self._holds)
        self._events = None
        if config.kv_events_config and config.kv_events_config.enable_kv_cache_events:
            self._events = KVEvents(manager, model, self._namespaces, self._lookups)
        self._stores = Stores(
            manager, self._namespaces, self._eligibility, self._holds, lazy, self._events
        )
        self._retentions = Retentions(self._lookups, config.model_config.model)
        self._longest_drafted = drafts.longest_drafted(config)
        self._undrafted, self._rewritten = Doubts(model.hash_tokens), Doubts(model.hash_tokens)
        self._stats = Recorder()
        self._tracked: dict[str, RequestState] = {}
        self._scheduler: Any = None
        self._has_other_members = False
        self._loads: list[LoadJob] = []  # of the step being scheduled
        self._admitted: list[RequestState] = []  # in that step, with no load of ours
        self._describe()

    def meet(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._has_other_members = getattr(scheduler.connector, "kvshm_side", None) is not self
        if not scheduler.recompute_kv_load_failures:
            scheduler.recompute_kv_load_failures = True
            log.warning(
                "kvshm: kv_load_failure_policy is now recompute for every member of the "
                "MultiConnector, since a cache that fails must not fail a request"
            )

    def take_stats(self) -> Stats | None:
        self._describe()
        self._stats.condition(self._namespaces.state, connected=self._lookups.session is not None)
        return self._stats.take()

    def take_events(self) -> list[Any]:
        return self._events.take() if self._events else []

    def close(self) -> None:
        self._lookups.close()

    # A request

    def arrive(self, request: Any) -> None:
        if request.resumable:
            self._admission.streams[request.request_id] = request
            # New input replaces its last sampled token, whose hash vLLM keeps before 0.32.
            self._rewritten.add(request, request.num_prompt_tokens)
        if tracked := self._eligibility.track(request):
            self._tracked[request.request_id] = tracked
            self._retentions.follow_hints(tracked, self._tracked.values())
            if self.may_load(request) and (placed := self._namespaces.place(tracked)):
                self._question(request, placed).send()

    def may_load(self, request: Any) -> bool:
        if not (tracked := self._tracked.get(request.request_id)) or not tracked.may_load:
            return False
        # The first member with a hit is the only one to load, and a prefill node has it all.
        params = request.kv_transfer_params or {}
        return not (self._has_other_members and params.get("do_remote_prefill"))

    def offer(self, request: Any, local_tokens: int) -> int | None:
        if tracked := self._tracked.get(request.request_id):
            self._admission.parked.pop(request.request_id, None)
            tracked.state, tracked.local_tokens = State.WAITING, local_tokens
            tracked.generation = self._namespaces.generation
        if not probes.may_wait(request):
            return 0
        is_idle = self._scheduler is not None and not self._scheduler.running
        if self._admission.must_give_way(request.request_id, is_idle):
            return None
        if not tracked:
            return 0
        asked = tracked.placed and tracked.placed.question
        if asked and local_tokens < asked.asked_tokens and asked.is_open_for_this_step():
            return None  # the short way: with a slow server, every waiting request comes here
        started_at = time.monotonic()
        if tokens := self._loadable_tokens(tracked, started_at):
            tracked.state, tracked.offered_tokens = State.OFFERED, tokens
        self._stats.waited_for_lookup(time.monotonic() - started_at)
        return tokens

    def admit(self, request: Any, tables: Any, external_tokens: int) -> None:
        if not (tracked := self._tracked.get(request.request_id)):
            return
        for doubts in self._undrafted, self._rewritten:
            tracked.store_no_further(doubts.first_in(request, tracked.local_tokens))
        if external_tokens:
            self._loads.append(self._plan_load(tracked, tables, external_tokens))
            tracked.state = State.LOADING
            self._admission.parked[request.request_id] = tracked
        else:
            if not request.num_computed_tokens:  # else it returns from a load
                self._admitted.append(tracked)
            tracked.state = State.COMPUTING
            self._admission.parked.pop(request.request_id, None)
        if (placed := tracked.placed) and (question := placed.question):
            placed.question = None  # a preempted request asks afresh
            if self._events:
                self._events.offer(request, placed, question.answered_chunks)

    def finish(self, request: Any) -> None:
        self._admission.streams.pop(request.request_id, None)
        if tracked := self._tracked.pop(request.request_id, None):
            self._stores.finish(tracked)
            if tracked.retentions and (placed := self._namespaces.place(tracked)):
                self._retentions.finish(tracked, placed)
            if tracked.state is not State.LOADING:  # that one keeps its blocks for now
                self._admission.parked.pop(request.request_id, None)

    # A step

    def plan(self, output: Any) -> Jobs:
        self._check_other_members(output)
        scheduled = output.num_scheduled_tokens
        for request in drafts.skipped_requests(self._longest_drafted, scheduled, self._scheduler):
            self._undrafted.add(request, request.num_computed_tokens)
            if tracked := self._tracked.get(request.request_id):
                tracked.store_no_further(request.num_computed_tokens)
        for doubts in self._undrafted, self._rewritten:
            doubts.learn_hashes()  # which also lets go of finished requests
        stores = list(self._stores.plan(output, self._tracked))
        for job in stores if self._role == "kv_producer" else ():
            self._lookups.tell(Announce(job.store))
        loads, self._loads, self._admitted = self._loads, [], []
        self._admission.end_step()
        self._lookups.end_step()
        wants_shards, idle = self._namespaces.ask_for_shards(), not scheduled
        if self._events:
            self._events.ask(is_computing=not idle)
        return Jobs(stores, loads, self._namespaces.updates, wants_shards, idle)

    def learn(self, connector_output: Any) -> None:
        if isinstance(progress := connector_output.kv_connector_worker_meta, Progress):
            self._namespaces.learn_shards(progress.shards)
            self._namespaces.learn_updates(progress.updates)
            for number in progress.failed:
                self._holds.rank_failed(number)
            for number in progress.late:
                self._holds.rank_is_late(number)
            for number in progress.ended:
                self._holds.rank_ended(number)
        for request_id in connector_output.finished_recving or ():
            if tracked := self._admission.parked.get(request_id):
                tracked.state = State.LOADED
                if tracked.request.is_finished():
                    del self._admission.parked[request_id]

    def has_jobs(self) -> bool:
        return len(self._holds) > 0 or bool(self._events and self._events.needs_a_step)

    def will_free_blocks(self) -> bool:
        return self._holds.has_orphaned(Direction.STORE)

    # Resets

    def reset(self) -> None:
        self._namespaces.leave(
            "its connector was reset, which vLLM's sleep and pause do by default; with "
            "reset_connector=False (vLLM 0.34 and later) an engine goes on sharing"
        )
        self._describe()

    def let_go(self, scheduler: Any, reports: Sequence[Settled]) -> None:
        for report in reports:
            self._namespaces.learn_updates(report.updates)
        for tracked in self._admission.parked.values():
            self._restart(scheduler, tracked)
        self._holds.drop_all_but({number for report in reports for number in report.late})

    def note_empty_prefix_cache(self) -> None:
        self._namespaces.note_empty_prefix_cache()
        self._undrafted = Doubts(self._model.hash_tokens)
        if self._events:  # vLLM's event for this makes a router forget every medium
            self._events.start_over()

    def _describe(self) -> None:
        own, ranks = self._namespaces, self._model.ranks
        reason = own.reason or self._eligibility.limit
        self._lookups.describe(engine.engine_report(own.state, reason, ranks, own.settings))

    def _loadable_tokens(self, tracked: RequestState, now: float) -> int | None:
        if self._namespaces.is_about_to_open:
            return None  # neither a load nor a store can be planned yet
        if not self.may_load(tracked.request) or not (placed := self._namespaces.place(tracked)):
            return 0
        question = self._question(tracked.request, placed)
        if question.asked_tokens <= tracked.local_tokens:
            return 0
        if (chunks := question.found_chunks(now)) is None:
            return None
        tokens = chunks * placed.blocks.chunk_tokens - tracked.local_tokens
        if not (granted := self._admission.grant(tokens) if tokens > 0 else 0):
            return granted
        tracked.first_hit_at = tracked.first_hit_at or now
        is_clear = self._stores.clear_the_way(tokens)
        return tokens if is_clear or now > tracked.first_hit_at + _LAZY_WAIT_S else None

    def _question(self, request: Any, placed: RequestKeys) -> PendingLookup:
        """For the request as it is now: another connector may have shortened its prompt."""
        blocks = placed.blocks
        chunks = blocks.longest_hit_chunks(request)
        if not placed.question or placed.question.asked_chunks != chunks:
            wait_s = CONSUMER_WAIT_S if self._role == "kv_consumer" else 0.0
            lookup = Lookup(blocks.namespace, blocks.keys(request, chunks), wait_s=wait_s)
            placed.question = PendingLookup(self._lookups, lookup)
        return placed.question

    def _plan_load(self, tracked: RequestState, tables: Any, tokens: int) -> LoadJob:
        """Unless vLLM has allocated for the very hit that it was offered, the job fails."""
        request, placed, planned = tracked.request, tracked.placed, None
        if placed and tracked.state is State.OFFERED and tokens == tracked.offered_tokens:
            chunks = (tracked.local_tokens + tokens) // placed.blocks.chunk_tokens
            planned = placed.blocks.destinations(request, tables, tracked.local_tokens, chunks)
            placed.stored_chunks = placed.computed_chunks = chunks
        retrieve, block_ids = planned or (None, [])
        on_failure = functools.partial(self._load_failed, tracked)
        number = self._holds.take(Direction.LOAD, block_ids, on_failure)
        return LoadJob(number, request.request_id, retrieve, block_ids, tokens)

    def _load_failed(self, tracked: RequestState) -> None:
        tracked.may_load, tracked.placed = False, None
        if not probes.FAILS_LOADS_BY_REQUEST:
            self._restart(self._scheduler, tracked)

    def _restart(self, scheduler: Any, tracked: RequestState) -> None:
        probes.restart(scheduler, tracked.request)
        tracked.placed = None

    def _check_other_members(self, output: Any) -> None:
        """A load within a step is known to have failed only after the step's stores have begun."""
        for tracked in self._admitted if self._has_other_members else ():
            request = tracked.request
            loaded_tokens = request.num_computed_tokens - tracked.local_tokens
            is_running = request.request_id in output.num_scheduled_tokens
            if is_running and loaded_tokens >= self._model.block_tokens:
                self._eligibility.stop_storing(
                    "another connector loads KV during the step, and kvshm cannot tell whether "
                    "that has worked; to keep storing, remove that connector"
                )
