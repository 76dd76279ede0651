"""Which chunks each step stores: those that it completes, and those whose store failed before."""

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from kvshm.connector.vllm.compat import manifest, probes
from kvshm.connector.vllm.scheduler.blocks import Sources
from kvshm.connector.vllm.scheduler.eligibility import Eligibility
from kvshm.connector.vllm.scheduler.feature import Feature
from kvshm.connector.vllm.scheduler.namespaces import Namespaces
from kvshm.connector.vllm.scheduler.pending_jobs import PendingJobs
from kvshm.connector.vllm.scheduler.request import RequestKeys, RequestState

_MAX_REWINDS = 3  # for each request; a prompt larger than L1 fails every time
_MAX_REWOUND_REQUESTS = 64


class Stores:
    """A failed store *rewinds* its request, which then offers its chunks again from the start."""

    def __init__(
        self,
        manager: manifest.KVCacheManager,
        namespaces: Namespaces,
        eligibility: Eligibility,
        jobs: PendingJobs,
        features: Sequence[Feature],
    ) -> None:
        self._manager, self._namespaces, self._eligibility = manager, namespaces, eligibility
        self._jobs, self._features = jobs, features
        # These may end before their next step. vLLM's own cache may still have their blocks then.
        self._rewound = collections.deque[RequestState](maxlen=_MAX_REWOUND_REQUESTS)

    def plan(self, output: manifest.SchedulerOutput, states: Mapping[str, RequestState]) -> None:
        """Add the jobs for a step that vLLM has just scheduled."""
        handed_off = probes.handed_off_states(output)
        for request_id, scheduled_tokens in output.num_scheduled_tokens.items():
            state = states[request_id]
            keys = self.keys_to_store(state)
            if keys and not any(feature.defers_stores(state) for feature in self._features):
                self._store_computed(state, keys, scheduled_tokens, handed_off.get(request_id, ()))
        if self._rewound and self._namespaces.is_open:
            self._store_finished()

    def keys_to_store(self, state: RequestState) -> RequestKeys | None:
        """None if the request may store nothing, as when the weights have changed under it."""
        if state.max_store_tokens and state.stamp == self._namespaces.stamp_of(state):
            return self._namespaces.keys_of(state)
        return None

    def has_same_adapter(self, state: RequestState) -> bool:
        return self._eligibility.has_same_adapter(state)

    def tell_features(self, request: manifest.Request, keys: RequestKeys, chunks: int) -> None:
        """A store of a request's first chunks has ended."""
        for feature in self._features:
            feature.on_chunks_offered(request, keys, chunks)

    def _store_computed(
        self, state: RequestState, keys: RequestKeys, scheduled_tokens: int, handed_off: Any
    ) -> None:
        computed_chunks = state.storable_chunks(keys, scheduled_tokens)
        if computed_chunks <= keys.computed_chunks and not handed_off:
            return
        request, blocks = state.request, keys.blocks
        keys.computed_chunks = max(computed_chunks, keys.computed_chunks)
        fresh = range(keys.stored_chunks, computed_chunks)
        tables = self._manager.get_block_ids(request.request_id)
        sources = blocks.sources(request, tables, handed_off, fresh)
        end = blocks.useful_chunks(sources, fresh, state.storable_prompt_chunks(keys))
        self._add_job(state, keys, sources, end)

    def _store_finished(self) -> None:
        """Store from vLLM's own cache for the rewound requests that have ended."""
        for _ in range(len(self._rewound)):
            state = self._rewound.popleft()
            if not state.request.is_finished():
                if state.keys and not state.keys.computed_chunks:  # it has had no step since
                    self._rewound.append(state)
            elif keys := self.keys_to_store(state):
                chunks = range(keys.stored_chunks, state.storable_chunks(keys, 0))
                sources = keys.blocks.in_vllms_cache(state.request, chunks)
                self._add_job(state, keys, sources, keys.blocks.useful_chunks(sources, chunks, 0))

    def _add_job(
        self, state: RequestState, keys: RequestKeys, sources: list[Sources], end: int
    ) -> None:
        keys.stored_chunks = max(end, keys.stored_chunks)
        store, block_ids = keys.blocks.store(state.request, sources, end)
        store.retentions = list(state.retentions)
        if any(block_ids) and self.has_same_adapter(state):
            self._jobs.add_store(
                store,
                block_ids,
                keys.adapter,
                on_end=functools.partial(self.tell_features, state.request, keys, end),
                on_failure=functools.partial(self._rewind, state, keys, keys.rewinds),
            )

    def _rewind(self, state: RequestState, keys: RequestKeys, rewinds_at_planning: int) -> None:
        """Go back to the start, since the head may be missing. The server skips what it has."""
        is_news = rewinds_at_planning == keys.rewinds  # one stall fails several of its stores
        if is_news and keys.rewinds < _MAX_REWINDS:
            keys.rewinds += 1
            keys.stored_chunks = keys.computed_chunks = 0
            self._rewound.append(state)
