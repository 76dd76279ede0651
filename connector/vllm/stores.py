"""Which chunks each step stores: those that it completes, and those that failed before."""

import collections
import functools
from collections.abc import Iterator
from typing import Any

from kvshm.connector.vllm import compat
from kvshm.connector.vllm.eligibility import Eligibility
from kvshm.connector.vllm.holds import Holds
from kvshm.connector.vllm.metadata import StoreJob
from kvshm.connector.vllm.namespaces import Namespaces
from kvshm.connector.vllm.request import Placed, Tracked
from kvshm.transport.messages import Store
from kvshm.transport.plan import Direction

_MAX_REWINDS = 3  # for each request; a prompt larger than L1 fails every time
_MAX_FINISHED = 64


class Stores:
    def __init__(
        self,
        manager: Any,
        namespaces: Namespaces,
        eligibility: Eligibility,
        holds: Holds,
        save_decode_cache: bool,
    ) -> None:
        self._manager, self._namespaces, self._eligibility = manager, namespaces, eligibility
        self._holds, self._save_decode_cache = holds, save_decode_cache
        # Requests that may end before they are offered again. vLLM's own cache outlasts them.
        self._rewound: collections.deque[Tracked] = collections.deque(maxlen=_MAX_FINISHED)

    def plan(self, output: Any, tracked_by_id: dict[str, Tracked]) -> Iterator[StoreJob]:
        states = compat.handed_off_states(output)
        for request_id, scheduled in output.num_scheduled_tokens.items():
            if (tracked := tracked_by_id.get(request_id)) and (placed := self._place(tracked)):
                tokens = tracked.request.num_computed_tokens + scheduled
                yield from self._offer(tracked, placed, tokens, states.get(request_id, ()))
        if self._rewound and self._namespaces.is_open:
            yield from self._offer_finished()

    def _offer_finished(self) -> Iterator[StoreJob]:
        for _ in range(len(self._rewound)):
            tracked = self._rewound.popleft()
            if not tracked.request.is_finished():
                if tracked.placed and not tracked.placed.computed_chunks:
                    self._rewound.append(tracked)
            elif placed := self._place(tracked):
                yield from self._offer(tracked, placed, tracked.request.num_computed_tokens, ())

    def _place(self, tracked: Tracked) -> Placed | None:
        is_current = tracked.generation == self._namespaces.generation
        may_store = is_current and self._eligibility.may_store(tracked)
        return self._namespaces.place(tracked) if may_store else None

    def _offer(
        self, tracked: Tracked, placed: Placed, tokens: int, states: Any
    ) -> Iterator[StoreJob]:
        request, blocks = tracked.request, placed.blocks
        allowed_chunks = tracked.max_store_tokens // blocks.chunk_tokens
        prompt_chunks = min(blocks.prompt_chunks(request), allowed_chunks)
        limit = allowed_chunks if self._save_decode_cache else prompt_chunks
        computed_chunks = min(blocks.final_chunks(request, tokens), limit)
        if computed_chunks <= placed.computed_chunks and not states:
            return
        placed.computed_chunks = max(computed_chunks, placed.computed_chunks)
        fresh = range(placed.stored_chunks, computed_chunks)
        tables = None if request.is_finished() else self._manager.get_block_ids(request.request_id)
        offers = blocks.sources(request, tables, states, fresh)
        end = blocks.useful_chunks(offers, fresh, 0 if tables is None else prompt_chunks)
        offers = [{chunk: ids for chunk, ids in offer.items() if chunk < end} for offer in offers]
        placed.stored_chunks = max(end, placed.stored_chunks)
        if not any(offers) or not self._eligibility.has_same_adapter(tracked):
            return
        block_ids = [[block for ids in offer.values() for block in ids] for offer in offers]
        store = Store(
            blocks.namespace,
            blocks.keys(request, end),
            [list(offer) for offer in offers],
            request.num_prompt_tokens,
            self._save_decode_cache,
        )
        rewind = functools.partial(self._rewind, tracked, placed, placed.rewinds)
        yield StoreJob(self._holds.take(Direction.STORE, block_ids, rewind), store, block_ids)

    def _rewind(self, tracked: Tracked, placed: Placed, rewinds_at_planning: int) -> None:
        """To the start, since the head may be what is missing. The server skips what it has."""
        if rewinds_at_planning == placed.rewinds < _MAX_REWINDS:  # one stall fails several pieces
            placed.rewinds += 1
            placed.stored_chunks = placed.computed_chunks = 0
            self._rewound.append(tracked)
