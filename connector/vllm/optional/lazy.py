"""`lazy_offload`: store a prefix just before vLLM would evict it, and hold none of it until then.

vLLM takes blocks from the head of its queue of free ones, and a prompt's tail comes first there.
Each step looks a little way into that queue, and stores the prompts whose tails it finds.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from kvshm.connector.vllm.compat import probes
from kvshm.connector.vllm.model.groups import Model
from kvshm.connector.vllm.scheduler.namespaces import Namespaces
from kvshm.connector.vllm.scheduler.pending_jobs import Holds
from kvshm.connector.vllm.scheduler.request import RequestKeys
from kvshm.connector.vllm.step_messages import StoreJob
from kvshm.transport.copy.plan import Direction

_STEPS_AHEAD = 2  # a store takes a step or two, and the next ones allocate meanwhile
_MOST_OF_POOL = 1 / 8  # what is within the depth is in both pools at once

OnStored = Callable[[int], None]  # takes how many chunks were offered


def why_eager(config: Any, model: Model) -> str | None:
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

    placed: RequestKeys
    block_hashes: list[bytes]
    num_prompt_tokens: int
    on_stored: OnStored | None


class _Tail(NamedTuple):
    """The last block of a prompt's chunk."""

    block_hash: bytes
    prompt: _Prompt
    chunks: int  # up to and with this one


class LazyStores:
    def __init__(self, model: Model, pool: Any, namespaces: Namespaces, holds: Holds) -> None:
        self._model, self._pool, self._namespaces, self._holds = model, pool, namespaces, holds
        self._tails: dict[int, _Tail] = {}  # by block id, so no more than the pool has
        self._jobs: list[StoreJob] = []
        self._held_blocks = 0  # that will return to the head of the queue
        self._largest_step_blocks = 0

    def remember(
        self,
        request: Any,
        placed: RequestKeys,
        tables: Any,
        chunks: int,
        on_stored: OnStored | None,
    ) -> None:
        prompt = _Prompt(placed, request.block_hashes, request.num_prompt_tokens, on_stored)
        table = tables[self._model.group_numbers[0]]
        step = placed.blocks.chunk_tokens // self._model.groups[0].block_tokens
        for count, block_id in enumerate(table[step - 1 : chunks * step : step], 1):
            if block_hash := self._pool.blocks[block_id].block_hash:
                self._tails[block_id] = _Tail(block_hash, prompt, count)

    def forget(self) -> None:
        self._tails.clear()

    def clear_the_way(self, tokens: int) -> bool:
        """Whether a load of so many tokens would now evict nothing that has yet to be stored."""
        blocks = self._model.hit_blocks(tokens)
        self._store_within(blocks + self._depth_blocks)
        return not self._held_blocks or not self._first_due(blocks)

    def plan(self, scheduled_tokens: int) -> list[StoreJob]:
        step_blocks = self._model.hit_blocks(scheduled_tokens)
        self._largest_step_blocks = max(self._largest_step_blocks, step_blocks)
        self._store_within(self._depth_blocks)
        jobs, self._jobs = self._jobs, []
        return jobs

    @property
    def _depth_blocks(self) -> int:
        most = max(self._largest_step_blocks, int(self._pool.num_gpu_blocks * _MOST_OF_POOL))
        return min(_STEPS_AHEAD * self._largest_step_blocks, most)

    def _store_within(self, depth_blocks: int) -> None:
        if self._tails and self._namespaces.is_open:
            while due := self._first_due(depth_blocks - self._held_blocks):
                self._store(due)

    def _first_due(self, depth_blocks: int) -> Any:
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
        if not self._namespaces.is_current(prompt.placed):
            return
        blocks = prompt.placed.blocks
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
        number = self._holds.take(Direction.STORE, block_ids, on_end=on_end)
        self._jobs.append(StoreJob(number, store, block_ids))

    def _end(self, run: list[Any], prompt: _Prompt, chunks: int) -> None:
        if prompt.on_stored:
            prompt.on_stored(chunks)
        self._held_blocks -= len(run)
        queue, free = self._pool.free_block_queue, [block for block in run if not block.ref_cnt]
        for block in free:
            queue.remove(block)
        queue.prepend_n(free)
