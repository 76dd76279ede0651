"""`lazy_offload`: store a prefix just before vLLM would evict it, and hold none of it until then.

vLLM takes blocks from the head of its queue of free ones, and a prompt's tail comes first there.
Each step looks a little way into that queue, and stores the prompts whose tails it finds. That is
too late where the queue is short, or one allocation is large. So an allocation that would evict a
chunk that has yet to be stored starts that store, and waits for it.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

from kvshm.connector.vllm.compat import manifest, probes
from kvshm.connector.vllm.model.groups import Model
from kvshm.connector.vllm.scheduler.caching import CachingScheduler
from kvshm.connector.vllm.scheduler.feature import Feature
from kvshm.connector.vllm.scheduler.request import Phase, RequestKeys, RequestState

_PATIENCE_S = 0.2  # for which allocations wait while no store ends
_STEPS_AHEAD = 2  # a store takes a step or two, and the next ones allocate meanwhile
_MOST_OF_POOL = 1 / 8  # what is within the depth is in both pools at once


def why_eager(config: manifest.Config, model: Model) -> str | None:
    """The reason why this engine cannot put its stores off, if there is one."""
    if any(group.reach_tokens for group in model.groups):
        return "vLLM drops a window or a recurrent state long before the rest of a prompt"
    if config.kv_transfer_config.kv_role == "kv_producer":
        return "a producer's consumer needs the KV at once"
    if not config.cache_config.enable_prefix_caching:
        return "vLLM keeps no prefix to store later; pass --enable-prefix-caching"
    if not probes.WAITS_FOR_HELD_BLOCKS:
        return "before 0.30 vLLM would preempt requests for the blocks that a store holds"
    return None


@dataclass(slots=True)
class _Prompt:
    """As much of a finished request as its store needs."""

    keys: RequestKeys
    block_hashes: list[bytes]
    num_prompt_tokens: int
    request: manifest.Request | None  # only if routers are told of stores, which takes its tokens


class _Tail(NamedTuple):
    """The last block of a prompt's chunk."""

    block_hash: bytes
    prompt: _Prompt
    chunks: int  # up to and with this one


class LazyStores(Feature):
    """Remembers the prompts that requests leave behind, and stores each as its eviction nears."""

    watches_growth = True

    def __init__(self, side: CachingScheduler, keeps_requests: bool) -> None:
        self._model, self._manager, self._pool = side.model, side.manager, side.manager.block_pool
        self._namespaces, self._stores, self._jobs = side.namespaces, side.stores, side.jobs
        self._clock, self._keeps_requests = side.clock, keeps_requests
        self._tails: dict[int, _Tail] = {}  # by block id, so no more than the pool has
        self._states = side.states
        self._delays_since: float | None = None
        self._held_blocks = 0  # that will return to the head of the queue
        self._largest_step_blocks = 0

    def defers_stores(self, state: RequestState) -> bool:
        return not state.retentions

    def on_request_finished(self, state: RequestState) -> None:
        request = state.request
        if not self.defers_stores(state) or state.phase is not Phase.COMPUTING:
            return
        keys = self._stores.keys_to_store(state)
        if not keys or not self._stores.has_same_adapter(state):
            return
        kept = request if self._keeps_requests else None
        prompt = _Prompt(keys, request.block_hashes, request.num_prompt_tokens, kept)
        table = self._manager.get_block_ids(request.request_id)[self._model.group_numbers[0]]
        step = keys.blocks.chunk_tokens // self._model.groups[0].block_tokens
        last_blocks = table[step - 1 : state.storable_chunks(keys, 0) * step : step]
        for count, block_id in enumerate(last_blocks, 1):
            if block_hash := self._pool.blocks[block_id].block_hash:
                self._tails[block_id] = _Tail(block_hash, prompt, count)

    on_preemption = on_request_finished

    def delays_allocation(self, state: RequestState, tokens: int) -> bool:
        start = state.request.num_computed_tokens or state.local_tokens
        blocks = self._model.new_blocks(start, tokens)
        if not blocks or not self._first_due(blocks):
            return False
        self._store_within(blocks + self._depth_blocks)
        if not (self._held_blocks and self._first_due(blocks)):
            return False
        self._delays_since = self._delays_since or self._clock()
        return self._clock() <= self._delays_since + _PATIENCE_S

    def on_step(self, output: manifest.SchedulerOutput) -> None:
        step_blocks = self._model.hit_blocks(output.total_num_scheduled_tokens)
        self._largest_step_blocks = max(self._largest_step_blocks, step_blocks)
        self._store_within(self._depth_blocks)

    @property
    def _depth_blocks(self) -> int:
        """How far into the free queue a step looks."""
        most = max(self._largest_step_blocks, int(self._pool.num_gpu_blocks * _MOST_OF_POOL))
        return min(_STEPS_AHEAD * self._largest_step_blocks, most)

    def _store_within(self, depth_blocks: int) -> None:
        if self._tails and self._namespaces.is_open:
            while due := self._first_due(depth_blocks - self._held_blocks):
                self._store(due)

    def _first_due(self, depth_blocks: int) -> Any:
        """The first block, so far into the free queue, that ends a chunk yet to be stored."""
        block = self._pool.free_block_queue.fake_free_list_head
        for _ in range(depth_blocks):
            if not (block := block.next_free_block):
                break
            if tail := self._tails.get(block.block_id):
                if block.block_hash == tail.block_hash:
                    return block
                del self._tails[block.block_id]
        return None

    def _store(self, due: Any) -> None:
        _, prompt, chunks = self._tails.pop(due.block_id)
        if not self._namespaces.is_current(prompt.keys):
            return
        blocks = prompt.keys.blocks
        offers = blocks.in_vllms_cache(prompt, range(chunks))
        if not (end := blocks.useful_chunks(offers, range(chunks), 0)):
            return
        store, block_ids = blocks.store(prompt, offers, end)
        own = {block_id for ids in block_ids for block_id in ids}
        for block_id in own:
            self._tails.pop(block_id, None)
        # Blocks that share the tail's place in the queue get it back. A shared head is further on.
        run, block = [], due
        while block.block_id in own:
            run.append(block)
            block = block.next_free_block
        self._held_blocks += len(run)
        on_end = functools.partial(self._end, run, prompt, end)
        self._jobs.add_store(store, block_ids, prompt.keys.adapter, on_end)

    def _end(self, run: list[manifest.Block], prompt: _Prompt, chunks: int) -> None:
        if prompt.request:
            self._stores.tell_features(prompt.request, prompt.keys, chunks)
        self._renew_lookups(prompt, chunks)
        self._held_blocks, self._delays_since = self._held_blocks - len(run), None
        queue, free = self._pool.free_block_queue, [block for block in run if not block.ref_cnt]
        for block in free:
            queue.remove(block)
        queue.prepend_n(free)

    def _renew_lookups(self, prompt: _Prompt, chunks: int) -> None:
        """Have waiting requests ask again, if this store has made their hit longer."""
        step = prompt.keys.blocks.chunk_tokens // self._model.hash_tokens
        for state in self._states.values():
            keys = state.keys
            if keys and keys.lookup and (found := keys.lookup.answered_chunks) < chunks:
                next_hash = slice((found + 1) * step - 1, (found + 1) * step)
                if state.request.block_hashes[next_hash] == prompt.block_hashes[next_hash]:
                    keys.lookup = None
