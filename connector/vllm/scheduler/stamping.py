"""Gives the blocks of each step their stamps. stamps.py says what a stamp is for.

A loaded block gets its request's stamp. A computed block gets it only if every block that the
request attends to has that stamp, and the drafter, if there is one, has written its part.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from kvshm.connector.vllm.compat import manifest, probes
from kvshm.connector.vllm.model import drafts
from kvshm.connector.vllm.model.groups import Model
from kvshm.connector.vllm.scheduler.request import RequestState
from kvshm.connector.vllm.scheduler.stamps import BlockStamps


class Stamping:
    """It follows every request, the uncached ones too, with or without a server."""

    def __init__(
        self,
        config: manifest.Config,
        model: Model,
        manager: manifest.KVCacheManager,
        stamps: BlockStamps,
    ) -> None:
        self._model, self._manager, self._stamps = model, manager, stamps
        self._longest_drafted = drafts.longest_drafted(config)
        self._admitted: dict[str, RequestState] = {}  # given blocks in the step being scheduled

    def note_admitted(self, state: RequestState) -> None:
        self._admitted[state.request.request_id] = state

    def stamp_step(
        self, output: manifest.SchedulerOutput, states: Mapping[str, RequestState]
    ) -> None:
        scheduled, cached = output.num_scheduled_tokens, output.scheduled_cached_reqs
        admitted, self._admitted = self._admitted, {}
        for copy in probes.block_copies(output):
            self._stamps.copy(copy.src_block_id, copy.dst_block_id)
        # Whoever was given blocks and does not run is loading, by kvshm or another connector.
        for request_id, state in admitted.items():
            if request_id not in scheduled:
                self._stamp_from(state, state.local_tokens)
        skips_drafter = drafts.is_skipped(self._longest_drafted, scheduled, states)
        grown = zip(cached.req_ids, cached.new_block_ids, strict=True)
        changed = admitted.keys() | {request_id for request_id, new in grown if new}
        checkpoints = probes.detached_checkpoints(output)
        # In vLLM's order: a request can hit blocks that one before it computes in this very step.
        for request_id in scheduled:
            if request_id in changed or skips_drafter:
                self._stamp_computed(states[request_id], request_id in admitted, skips_drafter)
            if request_id in checkpoints:
                self._stamp_checkpoints(states[request_id], checkpoints[request_id])

    def _stamp_checkpoints(self, state: RequestState, checkpoints: list[tuple[int, int]]) -> None:
        for offset_tokens, block_id in checkpoints:
            if state.request.num_computed_tokens + offset_tokens <= state.trusted_tokens:
                self._stamps.set([self._manager.block_pool.blocks[block_id]], state.stamp)

    def _stamp_computed(self, state: RequestState, is_new: bool, skips_drafter: bool) -> None:
        start = state.request.num_computed_tokens
        if is_new:
            start = max(start, state.local_tokens)  # vLLM may replay the end of its own hit
            self._distrust_stale_hashes(state)
        if skips_drafter or (is_new and not self._has_own_stamp(state, start)):
            state.distrust_from(start)
        self._stamp_from(state, start)

    def _distrust_stale_hashes(self, state: RequestState) -> None:
        """Another connector may cut a prompt, and leave hashes that cover the tokens it took."""
        request, lookahead_tokens = state.request, self._model.lookahead_tokens
        known_tokens = max(0, request.num_tokens - lookahead_tokens)
        if len(request.block_hashes) * self._model.hash_tokens > known_tokens:
            state.hashed_tokens = min(state.hashed_tokens, known_tokens)
            state.distrust_from(known_tokens)

    def _has_own_stamp(self, state: RequestState, tokens: int) -> bool:
        """Whether the KV that a request starts from has its stamp.

        What another connector loads during the step has none, since that load may yet fail.
        """
        for block_tokens, table in self._tables(state):
            blocks = table[: -(-tokens // block_tokens)]
            block_ids = (block.block_id for block in blocks if not block.is_null)
            if not self._stamps.all_match(block_ids, state.stamp):
                return False
        return True

    def _stamp_from(self, state: RequestState, token: int) -> None:
        """Stamp the block that holds a token and all later ones, as far as they are trusted."""
        for block_tokens, table in self._tables(state):
            first = token // block_tokens
            end = max(first, state.trusted_tokens // block_tokens)
            self._stamps.set(table[first:end], state.stamp)
            self._stamps.set(table[end:], None)

    def _tables(self, state: RequestState) -> Iterator[tuple[int, list[Any]]]:
        """For each group that kvshm caches: its block size, and the request's blocks."""
        tables = self._manager.coordinator.get_blocks(state.request.request_id)
        for group, number in zip(self._model.groups, self._model.group_numbers, strict=True):
            yield group.block_tokens, tables[number]
