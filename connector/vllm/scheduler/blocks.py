"""From a request's hashes and block tables to the keys and blocks of its loads and stores."""

from collections.abc import Callable, Sequence
from typing import Any

from vllm.v1.core.kv_cache_utils import get_block_hash

from kvshm.connector.vllm.compat import manifest
from kvshm.connector.vllm.model.groups import Model
from kvshm.transport.protocol.messages import KEY_BYTES, MAX_CHUNKS, Namespace, Retrieve, Store

Sources = dict[int, list[int]]  # what one group can store: the block ids of each chunk


class Blocks:
    """Works out keys and blocks for one namespace, and takes only blocks with the right stamp.

    It keeps nothing of a request, since vLLM may change a request's hashes and tables at any step.
    """

    def __init__(
        self,
        model: Model,
        pool: manifest.BlockPool,
        namespace: Namespace,
        saves_decode: bool,
        has_stamp: Callable[[list[int]], bool],
    ) -> None:
        self._has_stamp = has_stamp
        self.saves_decode = saves_decode
        self.namespace, self.chunk_tokens = namespace, namespace.chunk_tokens
        self._model, self._pool = model, pool
        self._hashes_per_chunk = namespace.chunk_tokens // model.hash_tokens

    def keys(self, request: manifest.Prompt, chunks: int) -> bytes:
        """A chunk's key is the start of vLLM's own hash of its last block."""
        step = self._hashes_per_chunk
        hashes = request.block_hashes[step - 1 : chunks * step : step]
        return b"".join([block_hash[:KEY_BYTES] for block_hash in hashes])

    def keyed_chunks(self, request: manifest.Request, tokens: int) -> int:
        """How many chunks within the first `tokens` have a key.

        Under async scheduling the counts run ahead of the hashes. A cut prompt falls behind them.
        """
        tokens = min(tokens, request.num_tokens - self._model.lookahead_tokens)
        hashed = len(request.block_hashes) // self._hashes_per_chunk
        return min(max(0, tokens) // self.chunk_tokens, hashed, MAX_CHUNKS)

    def prompt_chunks(self, request: manifest.Request) -> int:
        """How many chunks have keys that depend on no sampled token."""
        return self.keyed_chunks(request, request.num_prompt_tokens - self._model.lookahead_tokens)

    def final_chunks(self, request: manifest.Request, computed_tokens: int) -> int:
        """How many computed chunks will not change again.

        A drafter that reads several tokens ahead writes its last positions again later.
        """
        unsettled_tokens = max(0, self._model.lookahead_tokens - 1)
        return self.keyed_chunks(request, computed_tokens - unsettled_tokens)

    def longest_hit_chunks(self, request: manifest.Request) -> int:
        must_compute_tokens = 0 if self._model.allows_full_hit else 1
        return self.keyed_chunks(request, request.num_tokens - must_compute_tokens)

    def destinations(
        self,
        request: manifest.Request,
        tables: manifest.BlockTables,
        local_tokens: int,
        chunks: int,
    ) -> tuple[Retrieve, list[list[int]]] | None:
        """What to load for a hit, and by group where its blocks go.

        None unless that would fill every block that vLLM will take as computed.
        """
        if chunks > self.longest_hit_chunks(request):  # shortened since the hit was offered
            return None
        skips, block_ids = [], []
        for number, group in enumerate(self._model.groups):
            table = tables[self._model.group_numbers[number]]
            # Blocks of the local hit are shared with other requests, and are left alone.
            first = local_tokens // group.block_tokens
            span = range(first, chunks * self.chunk_tokens // group.block_tokens)
            wanted = [position for position in span if not table[position].is_null]
            needed = self.namespace.groups[number].needed_chunks(chunks)
            cached = [position for chunk in needed for position in self._positions(number, chunk)]
            skip = len(cached) - len(wanted)
            if not wanted or skip < 0 or cached[skip:] != wanted:
                return None
            skips.append(skip)
            block_ids.append([table[position].block_id for position in wanted])
        return Retrieve(self.namespace, self.keys(request, chunks), skips, local_tokens), block_ids

    def sources(
        self, request: manifest.Request, tables: Sequence[list[int]], states: Any, chunks: range
    ) -> list[Sources]:
        """What each group can store: the blocks of `chunks`, or each recurrent state among them.

        A request frees the blocks that leave its window, and the states that it has passed. Those
        that a hit would need are looked up in vLLM's own cache.
        """
        edge = min(request.num_computed_tokens // self.chunk_tokens, chunks.stop)
        sources = []
        for number, group in enumerate(self._model.groups):
            if group.recurrent:
                group_sources = self._handed_off(request, number, states, chunks.stop)
            else:
                group_sources = self._in_table(
                    number, tables[self._model.group_numbers[number]], chunks
                )
            if group.reach_tokens:
                group_sources = (
                    self._in_vllms_cache(request, number, range(chunks.start, edge)) | group_sources
                )
            sources.append(dict(sorted(group_sources.items())))
        return sources

    def in_vllms_cache(self, request: manifest.Prompt, chunks: range) -> list[Sources]:
        return [self._in_vllms_cache(request, n, chunks) for n in range(len(self._model.groups))]

    def store(
        self, request: manifest.Prompt, sources: list[Sources], end: int
    ) -> tuple[Store, list[list[int]]]:
        """The message for the sources before chunk `end`, and by group their blocks."""
        chunks = [[chunk for chunk in group_sources if chunk < end] for group_sources in sources]
        block_ids = [
            [block for chunk in kept for block in group_sources[chunk]]
            for group_sources, kept in zip(sources, chunks, strict=True)
        ]
        keys = self.keys(request, end)
        store = Store(self.namespace, keys, chunks, request.num_prompt_tokens, self.saves_decode)
        return store, block_ids

    def useful_chunks(self, sources: list[Sources], chunks: range, future_chunks: int) -> int:
        """How far the sources are worth storing: to where a hit can end, now or in a later step."""
        end = max(chunks.stop, future_chunks)
        while (gap := self._first_gap(sources, chunks, end)) is not None:
            end = gap
        return min(end, chunks.stop)

    def _first_gap(self, sources: list[Sources], chunks: range, end: int) -> int | None:
        """One of `chunks` that a hit up to `end` would need, and that has no source."""
        for group, group_sources in zip(self.namespace.groups, sources, strict=True):
            first = max(group.needed_chunks(end).start, chunks.start)
            for chunk in range(first, min(end, chunks.stop)):
                if chunk not in group_sources:
                    return chunk
        return None

    def _positions(self, number: int, chunk: int) -> range:
        """Where, in a request's block table for a group, the blocks of a chunk's entry are."""
        end = (chunk + 1) * self.chunk_tokens // self._model.groups[number].block_tokens
        return range(end - self.namespace.groups[number].entry_blocks, end)

    def _in_table(self, number: int, table: list[int], chunks: range) -> Sources:
        group_sources = {}
        for chunk in chunks:
            positions = self._positions(number, chunk)
            block_ids = table[positions.start : positions.stop]
            has_left_window = self._pool.null_block.block_id in block_ids
            if not has_left_window and self._has_stamp(block_ids):
                group_sources[chunk] = block_ids
        return group_sources

    def _handed_off(self, request: manifest.Request, number: int, states: Any, end: int) -> Sources:
        """Recurrent states come from vLLM's hand-offs: its table for them is not positional."""
        group_sources = {}
        for group_number, block_id, boundary_tokens in states:
            chunks, rest = divmod(boundary_tokens, self.chunk_tokens)
            is_ours = group_number == self._model.group_numbers[number]
            if is_ours and not rest and 0 < chunks <= end and self._has_stamp([block_id]):
                # The block may have been given to something else since it was handed off.
                held = self._pool.blocks[block_id].block_hash
                expected = request.block_hashes[chunks * self._hashes_per_chunk - 1]
                if held is not None and get_block_hash(held) == expected:
                    group_sources[chunks - 1] = [block_id]
        return group_sources

    def _in_vllms_cache(self, request: manifest.Prompt, number: int, chunks: range) -> Sources:
        """Find by hash, in vLLM's own cache, what a hit needs at the end of `chunks`."""
        hashes_per_block = self._model.groups[number].block_tokens // self._model.hash_tokens
        group_numbers, group_sources = [self._model.group_numbers[number]], {}
        needed = self.namespace.groups[number].needed_chunks(chunks.stop)
        for chunk in range(max(needed.start, chunks.start), chunks.stop):
            ends = ((at + 1) * hashes_per_block - 1 for at in self._positions(number, chunk))
            found = [
                self._pool.get_cached_block(request.block_hashes[n], group_numbers) for n in ends
            ]
            block_ids = [blocks[0].block_id for blocks in found if blocks]
            if all(found) and self._has_stamp(block_ids):
                group_sources[chunk] = block_ids
        return group_sources
