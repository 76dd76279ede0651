"""The scheduler's side: which requests hit, and which blocks each step stores and loads.

A request is looked up when it arrives. On a hit vLLM allocates blocks and parks it until every
rank reports the load; after a failed load it is recomputed, without asking again. Each step
stores the chunks that it completes. Every job holds its blocks until all ranks have ended it.
"""

import logging
import math
import secrets
import time
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace
from vllm.v1.core.kv_cache_utils import get_block_hash

from kvshm.connector.link import Link
from kvshm.connector.lookups import Answer, Lookups
from kvshm.connector.vllm import compat
from kvshm.connector.vllm.holds import Holds
from kvshm.connector.vllm.identity import Adapters, digest
from kvshm.connector.vllm.metadata import Jobs, LoadJob, Progress, Shard, StoreJob
from kvshm.connector.vllm.model import Model
from kvshm.connector.vllm.settings import RequestOptions, Settings
from kvshm.shm_layout.errors import Error
from kvshm.transport.messages import KEY_BYTES, MAX_CHUNKS, Lookup, Namespace, Retrieve, Store
from kvshm.transport.plan import Direction

log = logging.getLogger(__name__)

_STALE_S = 0.5  # a request that waited longer than this is looked up again
_MISS = 0, False
_ASK_AGAIN = None, False


@dataclass(slots=True)
class _Tracked:
    request: Any
    adapter: str | None
    may_load: bool
    may_store: bool
    max_store_tokens: float
    namespace: Namespace | None = None  # that of the fields below
    engine_namespace: Namespace | None = None  # that which `namespace` was made from
    answer: Answer | None = None
    known_chunks: int | None = None  # the last answer that came
    stored_chunks: int = 0
    local_tokens: int = 0
    offer: Retrieve | None = None
    spans_reset: bool = False  # some of its KV is from before a reset


class SchedulerSide:
    def __init__(
        self, config: Any, settings: Settings, model: Model, link: Link, pool: Any
    ) -> None:
        self._config, self._settings, self._model, self._link = config, settings, model, link
        self._pool = pool
        self._lookups = Lookups(link)
        self._holds = Holds(pool, model.ranks)
        self._adapters = Adapters(config)
        self._tracked: dict[str, _Tracked] = {}
        self._loads: list[LoadJob] = []
        self._shards: list[Shard] | None = None  # empty if they cannot be cached
        self._generation = b""
        self._namespace: Namespace | None = None
        self._namespace_inputs: object = None
        longest = self._blocks_for(config.model_config.max_model_len)
        self._load_budget_blocks = pool.num_gpu_blocks - 1 - longest

    def on_new_request(self, request: Any) -> None:
        if tracked := self._track(request):
            self._tracked[request.request_id] = tracked
            if tracked.may_load and self._follow_namespace(tracked):
                self._send_lookup(tracked)

    def get_num_new_matched_tokens(
        self, request: Any, local_tokens: int
    ) -> tuple[int | None, bool]:
        if not (tracked := self._tracked.get(request.request_id)):
            return _MISS
        tracked.spans_reset, tracked.offer = False, None  # it starts from nothing
        if not tracked.may_load:
            return _MISS
        if self._shards is None and self._link.peek():
            return _ASK_AGAIN  # the workers describe their shards in this step
        if not (namespace := self._follow_namespace(tracked)):
            return _MISS
        if self._max_hit_chunks(request, namespace) * namespace.chunk_tokens <= local_tokens:
            return _MISS
        if (chunks := self._found_chunks(tracked)) is None:
            return _ASK_AGAIN
        hit_tokens = chunks * namespace.chunk_tokens
        if hit_tokens <= local_tokens:
            return _MISS
        # Should the server stall, the held destinations must leave room to recompute a request.
        needed = self._blocks_for(hit_tokens - local_tokens)
        if self._holds.load_blocks and self._holds.load_blocks + needed > self._load_budget_blocks:
            return _MISS if self._holds.has_orphaned(Direction.LOAD) else _ASK_AGAIN
        tracked.local_tokens = local_tokens
        tracked.offer = Retrieve(namespace, self._keys(request, namespace, chunks), [])
        return hit_tokens - local_tokens, True

    def update_state_after_alloc(self, request: Any, blocks: Any, external_tokens: int) -> None:
        tracked = self._tracked.get(request.request_id)
        if tracked:
            tracked.answer = tracked.known_chunks = None  # a preempted request asks afresh
        if not external_tokens:
            return
        planned = self._plan_load(tracked, blocks.blocks, external_tokens) if tracked else None
        retrieve, block_ids = planned or (None, [])
        number = self._holds.take(Direction.LOAD, block_ids)
        self._loads.append(LoadJob(number, request.request_id, retrieve, block_ids))

    def build_connector_meta(self, output: Any) -> Jobs:
        jobs = Jobs(loads=self._loads, wants_shards=self._shards is None)
        self._loads = []
        self._lookups.end_step()
        state = output.kv_connector_block_state
        for request_id in output.num_scheduled_tokens | state.boundary_state_offloads:
            tracked = self._tracked.get(request_id)
            if tracked and tracked.may_store and not tracked.spans_reset:
                scheduled = output.num_scheduled_tokens.get(request_id, 0)
                if job := self._plan_store(tracked, scheduled, state):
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
        self._link.close()

    def _track(self, request: Any) -> _Tracked | None:
        """None for a request that runs uncached."""
        if request.resumable:  # streaming input rewrites its own prompt
            return None
        if request.mm_features and not _names_media_by_content(self._config):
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
        may_store = not (role == "kv_consumer" or options.skip_save)
        limit = math.inf if options.max_offload_tokens is None else options.max_offload_tokens
        if not self._settings.save_decode_cache:
            limit = min(limit, request.num_prompt_tokens)
        return _Tracked(request, adapter, may_load, may_store, limit)

    def _engine_namespace(self) -> Namespace | None:
        """None while nothing can be cached."""
        if not self._shards or not (attachment := self._link.peek()):
            return None
        inputs = attachment.session.welcome.chunk_tokens, self._generation
        if inputs != self._namespace_inputs:
            self._namespace_inputs, self._namespace = inputs, None
            try:
                namespace = self._model.namespace(self._shards, inputs[0])
                self._namespace = _within(namespace, self._generation)
            except Error as error:
                log.error("kvshm: this engine runs uncached: %s", error)
        return self._namespace

    def _follow_namespace(self, tracked: _Tracked) -> Namespace | None:
        if not (namespace := self._engine_namespace()):
            return None
        if tracked.engine_namespace is not namespace:
            tracked.engine_namespace = namespace
            tracked.namespace = _within(namespace, tracked.adapter)
            tracked.answer, tracked.known_chunks, tracked.stored_chunks = None, None, 0
        return tracked.namespace

    def _keys(self, request: Any, namespace: Namespace, chunks: int) -> bytes:
        step = namespace.chunk_tokens // self._model.hash_tokens
        return b"".join(
            [h[:KEY_BYTES] for h in request.block_hashes[step - 1 : chunks * step : step]]
        )

    def _hashed_chunks(self, request: Any, namespace: Namespace) -> int:
        tokens = len(request.block_hashes) * self._model.hash_tokens
        return min(tokens // namespace.chunk_tokens, MAX_CHUNKS)

    def _max_hit_chunks(self, request: Any, namespace: Namespace) -> int:
        tokens: int = request.num_tokens - (not self._model.allows_full_hit)
        return min(tokens // namespace.chunk_tokens, self._hashed_chunks(request, namespace))

    def _send_lookup(self, tracked: _Tracked) -> None:
        namespace = tracked.namespace
        assert namespace
        if chunks := self._max_hit_chunks(tracked.request, namespace):
            keys = self._keys(tracked.request, namespace, chunks)
            repeated = tracked.known_chunks is not None
            tracked.answer = self._lookups.send(Lookup(namespace, keys, repeated))

    def _found_chunks(self, tracked: _Tracked) -> int | None:
        answer = tracked.answer
        if answer and (chunks := self._lookups.wait(answer)) is not None:
            tracked.known_chunks = chunks
            if time.monotonic() > answer.sent_at + _STALE_S:
                answer = None
        if not answer and self._lookups.has_budget():
            self._send_lookup(tracked)
            if tracked.answer and (chunks := self._lookups.wait(tracked.answer)) is not None:
                tracked.known_chunks = chunks
        return tracked.known_chunks

    def _blocks_for(self, tokens: int) -> int:
        return sum(
            math.ceil(min(tokens, group.reach_tokens or tokens) / group.block_tokens)
            for group in self._model.groups
        )

    def _plan_load(
        self, tracked: _Tracked, tables: Any, external_tokens: int
    ) -> tuple[Retrieve, list[list[int]]] | None:
        """None unless the load would fill every block that vLLM will take as computed."""
        offer, tracked.offer = tracked.offer, None
        if not offer:
            return None
        namespace, chunks = offer.namespace, len(offer.keys) // KEY_BYTES
        hit_tokens = chunks * namespace.chunk_tokens
        if tracked.local_tokens + external_tokens != hit_tokens:
            return None
        skips, block_ids = [], []
        for number, (group, table) in enumerate(zip(self._model.groups, tables, strict=True)):
            # Blocks of the local hit are shared with other requests, and are left alone.
            span = range(
                tracked.local_tokens // group.block_tokens, hit_tokens // group.block_tokens
            )
            wanted = [position for position in span if not table[position].is_null]
            needed = namespace.groups[number].needed_chunks(chunks)
            cached = [
                p for chunk in needed for p in self._model.positions(namespace, number, chunk)
            ]
            skip = len(cached) - len(wanted)
            if not wanted or skip < 0 or cached[skip:] != wanted:
                return None
            skips.append(skip)
            block_ids.append([table[position].block_id for position in wanted])
        tracked.stored_chunks = chunks
        return replace(offer, skip_blocks=skips), block_ids

    def _plan_store(self, tracked: _Tracked, scheduled_tokens: int, state: Any) -> StoreJob | None:
        request = tracked.request
        if not (namespace := self._follow_namespace(tracked)):
            return None
        # Under async scheduling the counters run ahead of the known tokens; hashes do not.
        tokens = min(request.num_computed_tokens + scheduled_tokens, tracked.max_store_tokens)
        end = min(int(tokens) // namespace.chunk_tokens, self._hashed_chunks(request, namespace))
        states = state.boundary_state_offloads.get(request.request_id, ())
        if not scheduled_tokens or (end <= tracked.stored_chunks and not states):
            return None
        fresh = range(tracked.stored_chunks, end)
        tracked.stored_chunks = max(end, tracked.stored_chunks)
        offers = [
            self._states_on_offer(request, namespace, number, states, end)
            if self._model.groups[number].recurrent
            else self._blocks_on_offer(namespace, number, table, fresh)
            for number, table in enumerate(state.get_block_ids(request.request_id))
        ]
        if not any(offers):
            return None
        chunks = [sorted(offer) for offer in offers]
        block_ids = [[b for chunk in sorted(offer) for b in offer[chunk]] for offer in offers]
        keys = self._keys(request, namespace, end)
        save_decode = self._settings.save_decode_cache
        store = Store(namespace, keys, chunks, request.num_prompt_tokens, save_decode)
        return StoreJob(self._holds.take(Direction.STORE, block_ids), store, block_ids)

    def _blocks_on_offer(
        self, namespace: Namespace, number: int, table: list[int], chunks: range
    ) -> dict[int, list[int]]:
        offer = {}
        for chunk in chunks:
            positions = self._model.positions(namespace, number, chunk)
            block_ids = table[positions.start : positions.stop]
            if self._pool.null_block.block_id not in block_ids:  # else it has left the window
                offer[chunk] = block_ids
        return offer

    def _states_on_offer(
        self, request: Any, namespace: Namespace, number: int, states: Any, end: int
    ) -> dict[int, list[int]]:
        """Recurrent states come from vLLM's hand-offs: its table for them is not positional."""
        offer = {}
        for group_number, block_id, boundary_tokens in states:
            chunks, rest = divmod(boundary_tokens, namespace.chunk_tokens)
            if group_number == number and not rest and 0 < chunks <= end:
                # The block may have been given to something else since it was handed off.
                held = self._pool.blocks[block_id].block_hash
                expected = request.block_hashes[boundary_tokens // self._model.hash_tokens - 1]
                if held is not None and get_block_hash(held) == expected:
                    offer[chunks - 1] = [block_id]
        return offer


def _within(namespace: Namespace, part: bytes | str | None) -> Namespace:
    return replace(namespace, identity=digest(namespace.identity, part)) if part else namespace


def _names_media_by_content(config: Any) -> bool:
    """With both caches off, vLLM names an image by a counter, which another engine would repeat."""
    media = config.model_config.multimodal_config
    return bool(
        not media or media.mm_processor_cache_gb or config.cache_config.enable_prefix_caching
    )
