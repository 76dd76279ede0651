"""The scheduler's side: which requests hit, and which blocks each step stores and loads.

A request is looked up when it arrives. On a hit vLLM allocates blocks and parks it until every
rank reports the load; after a failed load it is recomputed, without asking again. Each step
stores the chunks that it completes. Every job holds its blocks until all ranks have ended it.
"""

import logging
import secrets
import sys
import time
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from kvshm.connector.lookups import Answer, Lookups
from kvshm.connector.vllm import compat
from kvshm.connector.vllm.blocks import Blocks
from kvshm.connector.vllm.holds import Holds
from kvshm.connector.vllm.identity import Adapters, digest
from kvshm.connector.vllm.metadata import Jobs, LoadJob, Progress, Shard, StoreJob
from kvshm.connector.vllm.model import Model
from kvshm.connector.vllm.settings import RequestOptions, Settings
from kvshm.connector.vllm.streams import Streams
from kvshm.shm_layout.errors import Error
from kvshm.transport.messages import Lookup, Namespace, Retrieve, Store
from kvshm.transport.plan import Direction

log = logging.getLogger(__name__)

_STALE_S = 0.5  # a request that waited longer than this is looked up again
_SHARD_STEPS = 32  # workers describe their shards in the first step, behind any pipeline
_MISS = 0, False
_ASK_AGAIN = None, False


@dataclass(slots=True)
class _Tracked:
    request: Any
    adapter: str | None
    may_load: bool
    may_store: bool
    max_store_tokens: int
    engine_namespace: Namespace | None = None  # the fields below hold only within it
    blocks: Blocks | None = None
    answer: Answer | None = None
    asked_tokens: int = 0
    known_chunks: int | None = None  # the last answer that came
    stored_chunks: int = 0
    offer: tuple[int, int] | None = None  # the tokens of the local hit, and the chunks of ours
    spans_reset: bool = False  # some of its KV is from before a reset


class SchedulerSide:
    def __init__(
        self, config: Any, settings: Settings, model: Model, lookups: Lookups, pool: Any
    ) -> None:
        self._config, self._settings, self._model = config, settings, model
        self._pool = pool
        self._lookups = lookups
        self._holds = Holds(pool, model.ranks)
        self._adapters = Adapters(config)
        self._streams = Streams()
        self._tracked: dict[str, _Tracked] = {}
        self._loads: list[LoadJob] = []
        self._shards: list[Shard] | None = None  # empty if they cannot be cached
        self._steps = 0
        self._generation = b""
        self._namespace: Namespace | None = None
        self._namespace_inputs: object = None
        self._load_budget_blocks = pool.num_gpu_blocks - 1 - model.longest_request_blocks
        self._without_room: tuple[int | None, bool] | None = None  # this step's answer, once needed
        self._may_store = config.kv_transfer_config.kv_role != "kv_consumer"

    def on_new_request(self, request: Any) -> None:
        self._streams.arrived(request)
        if tracked := self._track(request):
            self._tracked[request.request_id] = tracked
            if tracked.may_load and (blocks := self._follow_namespace(tracked)):
                self._send_lookup(tracked, blocks)

    def get_num_new_matched_tokens(
        self, request: Any, local_tokens: int
    ) -> tuple[int | None, bool]:
        if not (tracked := self._tracked.get(request.request_id)):
            return _ASK_AGAIN if self._streams.must_wait(request.request_id) else _MISS
        tracked.spans_reset, tracked.offer = False, None  # it starts from nothing
        if self._awaits_first_answer(tracked) and local_tokens < tracked.asked_tokens:
            return _ASK_AGAIN  # the short way: with a slow server, every waiting request comes here
        if self._shards is None and self._steps < _SHARD_STEPS and self._lookups.chunk_tokens:
            return _ASK_AGAIN  # neither a load nor a store can be planned without the shards
        if not tracked.may_load or not (blocks := self._follow_namespace(tracked)):
            return _MISS
        if self._max_hit_chunks(request, blocks) * blocks.chunk_tokens <= local_tokens:
            return _MISS
        if (chunks := self._found_chunks(tracked, blocks)) is None:
            return _ASK_AGAIN
        if (tokens := chunks * blocks.chunk_tokens - local_tokens) <= 0:
            return _MISS
        if not self._streams.allow_loads():
            return _MISS
        # Once a hit waits for room, later ones wait behind it, or small ones could starve it.
        if self._without_room is _ASK_AGAIN or not self._has_room_to_load(tokens):
            if not self._without_room:
                stuck = self._holds.has_orphaned(Direction.LOAD)
                self._without_room = _MISS if stuck else _ASK_AGAIN
            return self._without_room
        tracked.offer = local_tokens, chunks
        return tokens, True

    def update_state_after_alloc(self, request: Any, blocks: Any, external_tokens: int) -> None:
        tracked = self._tracked.get(request.request_id)
        if tracked:
            tracked.answer = tracked.known_chunks = None  # a preempted request asks afresh
        if not external_tokens:
            return
        planned = self._plan_load(tracked, blocks.blocks, external_tokens) if tracked else None
        retrieve, block_ids = planned or (None, [])
        number = self._holds.take(Direction.LOAD, block_ids)
        self._streams.loading(request.request_id)
        self._loads.append(LoadJob(number, request.request_id, retrieve, block_ids))

    def build_connector_meta(self, output: Any) -> Jobs:
        idle = not output.num_scheduled_tokens
        jobs = Jobs(loads=self._loads, wants_shards=self._shards is None, idle=idle)
        self._loads, self._without_room = [], None
        self._steps += 1
        self._lookups.end_step()
        self._streams.scheduled(output.num_scheduled_tokens)
        state = output.kv_connector_block_state
        for request_id, scheduled in output.num_scheduled_tokens.items():
            tracked = self._tracked.get(request_id)
            if tracked and (job := self._plan_store(tracked, scheduled, state)):
                jobs.stores.append(job)
        return jobs

    def update_connector_output(self, output: Any) -> None:
        for request_id in output.failed_recving:
            if tracked := self._tracked.get(request_id):
                tracked.may_load, tracked.stored_chunks = False, 0
        if not isinstance(progress := output.kv_connector_worker_meta, Progress):
            return
        for number in progress.ended:
            self._holds.rank_ended(number)
        if progress.shards and self._shards is None:
            try:
                self._shards = self._model.check_shards(progress.shards)
            except Error as error:
                self._shards = []
                log.warning("kvshm: this engine runs uncached: %s", error)

    def request_finished(self, request: Any) -> None:
        self._tracked.pop(request.request_id, None)
        self._streams.finished(request.request_id)

    def has_jobs(self) -> bool:
        return len(self._holds) > 0

    def will_free_blocks(self) -> bool:
        return self._holds.has_orphaned(Direction.STORE)

    def reset(self) -> None:
        # Random, because with a counter two engines that were each reset once would share KV.
        self._generation = secrets.token_bytes(16)
        for tracked in self._tracked.values():
            tracked.spans_reset = tracked.request.num_computed_tokens > 0
            tracked.offer = None

    def close(self) -> None:
        self._lookups.close()

    def _track(self, request: Any) -> _Tracked | None:
        """None for a request that runs uncached."""
        if request.resumable:  # streaming input rewrites its own prompt
            return None
        if request.mm_features and not _names_media_by_content(self._config):
            return None
        if _shifts_positions(self._config, request):
            if self._config.cache_config.enable_prefix_caching and self._may_store:
                self._may_store = False
                log.warning(
                    "kvshm: this engine stores no more: a request set mrope_position_delta, and "
                    "vLLM's prefix cache may hand its shifted KV to others; to keep storing, "
                    "pass --no-enable-prefix-caching"
                )
            return None
        adapter = None
        if request.lora_request and not (adapter := self._adapters.identify(request.lora_request)):
            return None
        try:
            options = RequestOptions.parse(request.kv_transfer_params)
        except (Error, AttributeError) as error:
            log.warning("kvshm: request %r runs uncached: %s", request.request_id, error)
            return None
        role = self._config.kv_transfer_config.kv_role
        may_load = not (role == "kv_producer" or options.skip_load or compat.skips_reading(request))
        limit = sys.maxsize if options.max_offload_tokens is None else options.max_offload_tokens
        if not self._settings.save_decode_cache:
            limit = min(limit, request.num_prompt_tokens)
        return _Tracked(request, adapter, may_load, not options.skip_save, limit)

    def _engine_namespace(self) -> Namespace | None:
        """None while nothing can be cached."""
        if not self._shards or not (chunk_tokens := self._lookups.chunk_tokens):
            return None
        inputs = chunk_tokens, self._generation
        if inputs != self._namespace_inputs:
            self._namespace_inputs, self._namespace = inputs, None
            try:
                namespace = self._model.namespace(self._shards, inputs[0])
                self._namespace = _within(namespace, self._generation)
            except Error as error:
                log.error("kvshm: this engine runs uncached: %s", error)
        return self._namespace

    def _follow_namespace(self, tracked: _Tracked) -> Blocks | None:
        if not (namespace := self._engine_namespace()):
            return None
        if tracked.engine_namespace is not namespace:
            tracked.engine_namespace = namespace
            tracked.blocks = Blocks(self._model, self._pool, _within(namespace, tracked.adapter))
            tracked.answer, tracked.known_chunks, tracked.stored_chunks = None, None, 0
        return tracked.blocks

    def _max_hit_chunks(self, request: Any, blocks: Blocks) -> int:
        return blocks.keyed_chunks(request, request.num_tokens - (not self._model.allows_full_hit))

    def _send_lookup(self, tracked: _Tracked, blocks: Blocks) -> None:
        if chunks := self._max_hit_chunks(tracked.request, blocks):
            keys = blocks.keys(tracked.request, chunks)
            tracked.asked_tokens = chunks * blocks.chunk_tokens
            repeated = tracked.known_chunks is not None
            tracked.answer = self._lookups.send(Lookup(blocks.namespace, keys, repeated))

    def _awaits_first_answer(self, tracked: _Tracked) -> bool:
        if not (answer := tracked.answer) or tracked.known_chunks is not None:
            return False
        return answer.chunks is None and not self._lookups.has_budget()

    def _found_chunks(self, tracked: _Tracked, blocks: Blocks) -> int | None:
        answer = tracked.answer
        if answer and (chunks := self._lookups.wait(answer)) is not None:
            tracked.known_chunks = chunks
            if time.monotonic() > answer.sent_at + _STALE_S:
                answer = None
        if not answer and self._lookups.has_budget():
            self._send_lookup(tracked, blocks)
            if tracked.answer and (chunks := self._lookups.wait(tracked.answer)) is not None:
                tracked.known_chunks = chunks
        return tracked.known_chunks

    def _has_room_to_load(self, tokens: int) -> bool:
        """Should the server stall, the held destinations must leave room to recompute a request.

        One load may always run, or a pool sized for a single longest request would never hit.
        """
        held = self._holds.load_blocks
        return not held or held + self._model.hit_blocks(tokens) <= self._load_budget_blocks

    def _plan_load(
        self, tracked: _Tracked, tables: Any, external_tokens: int
    ) -> tuple[Retrieve, list[list[int]]] | None:
        """None if vLLM has allocated for something other than the hit that it was offered."""
        offer, blocks, tracked.offer = tracked.offer, tracked.blocks, None
        if not offer or not blocks:
            return None
        local_tokens, chunks = offer
        if local_tokens + external_tokens != chunks * blocks.chunk_tokens:
            return None
        if not (destinations := blocks.destinations(tables, local_tokens, chunks)):
            return None
        skips, block_ids = destinations
        tracked.stored_chunks = chunks
        return Retrieve(blocks.namespace, blocks.keys(tracked.request, chunks), skips), block_ids

    def _plan_store(self, tracked: _Tracked, scheduled_tokens: int, state: Any) -> StoreJob | None:
        if not (self._may_store and tracked.may_store) or tracked.spans_reset:
            return None
        if not (blocks := self._follow_namespace(tracked)):
            return None
        request = tracked.request
        tokens = min(request.num_computed_tokens + scheduled_tokens, tracked.max_store_tokens)
        fresh = range(tracked.stored_chunks, blocks.keyed_chunks(request, tokens))
        states = state.boundary_state_offloads.get(request.request_id, ())
        if not fresh and not states:
            return None
        tracked.stored_chunks = max(fresh.stop, tracked.stored_chunks)
        offers = blocks.sources(request, state.get_block_ids(request.request_id), states, fresh)
        if not any(offers):
            return None
        if tracked.adapter and self._adapters.identify(request.lora_request) != tracked.adapter:
            return None  # its files have changed since the request arrived
        block_ids = [[block for ids in offer.values() for block in ids] for offer in offers]
        store = Store(
            blocks.namespace,
            blocks.keys(request, fresh.stop),
            [list(offer) for offer in offers],
            request.num_prompt_tokens,
            self._settings.save_decode_cache,
        )
        return StoreJob(self._holds.take(Direction.STORE, block_ids), store, block_ids)


def _within(namespace: Namespace, part: bytes | str | None) -> Namespace:
    return replace(namespace, identity=digest(namespace.identity, part)) if part else namespace


def _names_media_by_content(config: Any) -> bool:
    """With both caches off, vLLM names an image by a counter, which another engine would repeat."""
    media = config.model_config.multimodal_config
    return bool(
        not media or media.mm_processor_cache_gb or config.cache_config.enable_prefix_caching
    )


def _shifts_positions(config: Any, request: Any) -> bool:
    """vLLM 0.35 lets a request move its M-RoPE positions, which its block hashes do not show."""
    params = request.kv_transfer_params
    shifted = isinstance(params, dict) and params.get("mrope_position_delta")
    return bool(shifted and config.model_config.uses_mrope)
