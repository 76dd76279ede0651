"""Has vLLM keep what a later hit will need, where it would otherwise keep too little.

A hit ends at a chunk's edge, and needs the recurrent state and the windows as they were there.
vLLM keeps those only where its own cache could use them.
"""

import math

from kvshm.connector.vllm.compat import manifest, probes
from kvshm.connector.vllm.scheduler.caching import CachingScheduler
from kvshm.connector.vllm.scheduler.feature import Feature
from kvshm.connector.vllm.scheduler.request import RequestKeys, RequestState


class RecurrentStates(Feature):
    """vLLM ends a step at a request's `shared_prefix_boundary`, and keeps the state there."""

    def __init__(self, side: CachingScheduler) -> None:
        self._stores = side.stores
        # With a finer unit, a GPU keeps a prompt's last state in the middle of a block.
        self._may_pass_last_edge = side.model.hash_tokens < side.model.block_tokens

    def before_allocation(self, state: RequestState) -> None:
        if not (keys := self._stores.keys_to_store(state)):
            return
        request, chunk_tokens = state.request, keys.blocks.chunk_tokens
        storable_chunks = state.storable_prompt_chunks(keys)
        last_edge = min(storable_chunks, keys.blocks.longest_hit_chunks(request)) * chunk_tokens
        branch = min(last_edge, keys.lookup.branch_chunks * chunk_tokens) if keys.lookup else 0
        if branch:
            request.shared_prefix_boundary = max(request.shared_prefix_boundary, branch)
        elif self._may_pass_last_edge and not request.shared_prefix_boundary:
            request.shared_prefix_boundary = last_edge


class DraftWindows(Feature):
    """vLLM gives a DFlash drafter blocks only for its *tail*: the window before a step's end.

    The window before the prompt's last chunk edge starts earlier, so the tail is lengthened.
    """

    def __init__(self, side: CachingScheduler, config: manifest.Config) -> None:
        model, self._stores = side.model, side.stores
        managers = side.manager.coordinator.single_type_managers
        self.windows = {
            number: managers[theirs]
            for number, theirs in enumerate(model.group_numbers)
            if probes.backs_only_a_tail(managers[theirs])
        }
        self._tails_held = config.max_concurrent_batches + 1
        # A longest request must still fit, and vLLM has counted only the tails that it chose.
        pool_blocks = side.manager.block_pool.num_gpu_blocks
        self._spare_blocks = pool_blocks - 1 - model.longest_request_blocks

    def before_allocation(self, state: RequestState) -> None:
        if keys := self._stores.keys_to_store(state):
            for number, manager in self.windows.items():
                self._lengthen(manager, _needed_tail(keys, number, manager.block_size))

    def _lengthen(self, manager: manifest.DraftWindowManager, tokens: int) -> None:
        blocks = self._tails_held * math.ceil((tokens - manager.tail_tokens) / manager.block_size)
        if 0 < blocks <= self._spare_blocks:
            manager.tail_tokens = tokens
            self._spare_blocks -= blocks


def _needed_tail(keys: RequestKeys, number: int, block_tokens: int) -> int:
    """A group's entries for one hit, and the chunk by which a prompt may go on after it."""
    group = keys.blocks.namespace.groups[number]
    return group.window_chunks * group.entry_blocks * block_tokens + keys.blocks.chunk_tokens
