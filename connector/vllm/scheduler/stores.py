"""Which chunks each step stores: those that it completes, and those that failed before."""

import collections
import functools
from collections.abc import Iterator
from typing import Any

from kvshm.connector.vllm.compat import probes
from kvshm.connector.vllm.optional.kv_events import KVEvents
from kvshm.connector.vllm.optional.lazy import LazyStores, OnStored
from kvshm.connector.vllm.scheduler.blocks import Offer
from kvshm.connector.vllm.scheduler.eligibility import Eligibility
from kvshm.connector.vllm.scheduler.namespaces import Namespaces
from kvshm.connector.vllm.scheduler.pending_jobs import Holds
from kvshm.connector.vllm.scheduler.request import RequestKeys, RequestState, State
from kvshm.connector.vllm.step_messages import StoreJob
from kvshm.transport.copy.plan import Direction

_MAX_REWINDS = 3  # for each request; a prompt larger than L1 fails every time
_MAX_FINISHED = 64


class Stores:
    def __init__(
        self,
        manager: Any,
        namespaces: Namespaces,
        eligibility: Eligibility,
        holds: Holds,
        lazy: LazyStores | None,
        events: KVEvents | None,
    ) -> None:
        self._manager, self._namespaces, self._eligibility = manager, namespaces, eligibility
        self._holds, self._lazy, self._events = holds, lazy, events
        # Requests that may end before they are offered again. vLLM's own cache outlasts them.
        self._rewound: collections.deque[RequestState] = collections.deque(maxlen=_MAX_FINISHED)

    def plan(self, output: Any, tracked_by_id: dict[str, RequestState]) -> Iterator[StoreJob]:
        states = probes.handed_off_states(output)
        for request_id, scheduled in output.num_scheduled_tokens.items():
            tracked = tracked_by_id.get(request_id)
            if tracked and not self._is_lazy(tracked) and (placed := self._place(tracked)):
                yield from self._offer(tracked, placed, scheduled, states.get(request_id, ()))
        if self._rewound and self._namespaces.is_open:
            yield from self._offer_finished()
        if self._lazy:
            if not self._eligibility.stores:
                self._lazy.forget()
            yield from self._lazy.plan(output.total_num_scheduled_tokens)

    def finish(self, tracked: RequestState) -> None:
        if not (self._lazy and self._is_lazy(tracked) and tracked.state is State.COMPUTING):
            return
        if (placed := self._place(tracked)) and self._eligibility.has_same_adapter(tracked):
            request = tracked.request
            tables = self._manager.get_block_ids(request.request_id)
            chunks = tracked.storable_chunks(placed, 0)
            self._lazy.remember(request, placed, tables, chunks, self._on_stored(request, placed))

    def clear_the_way(self, tokens: int) -> bool:
        """Whether a load of so many tokens can have its blocks now, at no loss."""
        return not self._lazy or self._lazy.clear_the_way(tokens)

    def _on_stored(self, request: Any, placed: RequestKeys) -> OnStored | None:
        return functools.partial(self._events.offer, request, placed) if self._events else None

    def _is_lazy(self, tracked: RequestState) -> bool:
        return bool(self._lazy and not tracked.retentions)

    def _place(self, tracked: RequestState) -> RequestKeys | None:
        is_current = tracked.generation == self._namespaces.generation
        may_store = is_current and self._eligibility.stores and tracked.max_store_tokens
        return self._namespaces.place(tracked) if may_store else None

    def _offer(
        self, tracked: RequestState, placed: RequestKeys, scheduled_tokens: int, states: Any
    ) -> Iterator[StoreJob]:
        computed_chunks = tracked.storable_chunks(placed, scheduled_tokens)
        if computed_chunks <= placed.computed_chunks and not states:
            return
        request, blocks = tracked.request, placed.blocks
        placed.computed_chunks = max(computed_chunks, placed.computed_chunks)
        fresh = range(placed.stored_chunks, computed_chunks)
        tables = self._manager.get_block_ids(request.request_id)
        offers = blocks.sources(request, tables, states, fresh)
        end = blocks.useful_chunks(offers, fresh, tracked.storable_prompt_chunks(placed))
        yield from self._job(tracked, placed, offers, end)

    def _offer_finished(self) -> Iterator[StoreJob]:
        for _ in range(len(self._rewound)):
            tracked = self._rewound.popleft()
            if not tracked.request.is_finished():
                if tracked.placed and not tracked.placed.computed_chunks:
                    self._rewound.append(tracked)
            elif placed := self._place(tracked):
                chunks = range(placed.stored_chunks, tracked.storable_chunks(placed, 0))
                offers = placed.blocks.in_vllms_cache(tracked.request, chunks)
                end = placed.blocks.useful_chunks(offers, chunks, 0)
                yield from self._job(tracked, placed, offers, end)

    def _job(
        self, tracked: RequestState, placed: RequestKeys, offers: list[Offer], end: int
    ) -> Iterator[StoreJob]:
        placed.stored_chunks = max(end, placed.stored_chunks)
        store, block_ids = placed.blocks.store(tracked.request, offers, end)
        store.retentions = list(tracked.retentions)
        if any(block_ids) and self._eligibility.has_same_adapter(tracked):
            rewind = functools.partial(self._rewind, tracked, placed, placed.rewinds)
            on_stored = self._on_stored(tracked.request, placed)
            on_end = functools.partial(on_stored, end) if on_stored else None
            number = self._holds.take(Direction.STORE, block_ids, rewind, on_end)
            yield StoreJob(number, store, block_ids)

    def _rewind(self, tracked: RequestState, placed: RequestKeys, rewinds_at_planning: int) -> None:
        """To the start, since the head may be what is missing. The server skips what it has."""
        if rewinds_at_planning == placed.rewinds < _MAX_REWINDS:  # one stall fails several pieces
            placed.rewinds += 1
            placed.stored_chunks = placed.computed_chunks = 0
            self._rewound.append(tracked)
