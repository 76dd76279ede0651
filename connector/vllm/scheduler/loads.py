"""From a request's lookup to its load.

The lookup goes out when the request arrives. When vLLM asks about the request, the answer becomes
an offer of tokens. If vLLM takes the offer, it allocates blocks, and a job loads into them.
"""

import bisect
from collections.abc import Callable, Sequence

from kvshm.connector.lookups import Lookups
from kvshm.connector.vllm.compat import manifest
from kvshm.connector.vllm.scheduler.admission import Admission
from kvshm.connector.vllm.scheduler.feature import Feature
from kvshm.connector.vllm.scheduler.leaders import Leaders
from kvshm.connector.vllm.scheduler.namespaces import Namespaces
from kvshm.connector.vllm.scheduler.pending_jobs import PendingJobs
from kvshm.connector.vllm.scheduler.prefill_speed import PrefillSpeed
from kvshm.connector.vllm.scheduler.request import PendingLookup, Phase, RequestKeys, RequestState
from kvshm.transport.protocol.messages import Lookup

CONSUMER_WAIT_S = 0.5  # for the stores that a producer has announced


class Loads:
    def __init__(
        self,
        role: str,
        lookups: Lookups,
        namespaces: Namespaces,
        admission: Admission,
        jobs: PendingJobs,
        leaders: Leaders,
        features: Sequence[Feature],
        clock: Callable[[], float],
        prefill_speed: PrefillSpeed,
    ) -> None:
        self._prefill_speed = prefill_speed
        self._role, self._lookups, self._namespaces = role, lookups, namespaces
        self._admission, self._jobs, self._leaders, self._clock = admission, jobs, leaders, clock
        self._features = features

    def look_up(self, state: RequestState) -> None:
        if state.may_load and (keys := self._namespaces.keys_of(state)):
            self._lookup_for(state, keys).send()

    def offer(self, state: RequestState) -> int | None:
        """The tokens to load after vLLM's own hit, or None to be asked again in a later step."""
        if self._namespaces.is_about_to_open and state.is_cached:
            return None  # neither a load nor a store can be planned yet
        if not state.may_load or not (keys := self._namespaces.keys_of(state)):
            return 0
        lookup = self._lookup_for(state, keys)
        if lookup.asked_tokens <= state.local_tokens:
            return 0
        chunks = lookup.found_chunks(self._clock())
        if chunks is None:
            return None
        tokens = chunks * keys.blocks.chunk_tokens - state.local_tokens
        if tokens <= 0 or self._leaders.has_longest_own_hit(state):
            return 0
        if followed := self._leaders.follow(state):
            return None if self._admission.sets_aside(state.request, *followed) else 0
        if not self._admission.may_load(tokens):
            return 0
        state.phase, state.offered_tokens = Phase.OFFERED, tokens
        return tokens

    def plan(self, state: RequestState, tables: manifest.BlockTables, tokens: int) -> None:
        """Add the job, unless vLLM has allocated for another hit than it was offered."""
        request, keys = state.request, state.keys
        if not keys or state.phase is not Phase.OFFERED or tokens != state.offered_tokens:
            return
        chunks = (state.local_tokens + tokens) // keys.blocks.chunk_tokens
        keys.stored_chunks = keys.computed_chunks = chunks
        if keys.lookup:
            state.from_l2 = keys.lookup.from_l2(tokens)
        if planned := keys.blocks.destinations(request, tables, state.local_tokens, chunks):
            retrieve, block_ids = planned
            # On another host of the engine, this is the first that the server hears of the hit.
            retrieve.prefill_tokens_per_s = self._prefill_speed.tokens_per_s or 0.0
            self._jobs.add_load(request.request_id, retrieve, block_ids, tokens, keys.adapter)
            self._leaders.add(state, keys, tokens)

    def _lookup_for(self, state: RequestState, keys: RequestKeys) -> PendingLookup:
        """The lookup for the request as it is now: another connector may have cut its prompt."""
        request, blocks = state.request, keys.blocks
        chunks = blocks.longest_hit_chunks(request)
        if not keys.lookup or keys.lookup.asked_chunks != chunks:
            wait_s = CONSUMER_WAIT_S if self._role == "kv_consumer" else 0.0
            lookup = Lookup(
                blocks.namespace,
                blocks.keys(request, chunks),
                wait_s=wait_s,
                explain=state.is_explained,
            )
            lookup.ticket = state.ticket
            lookup.is_held = any(feature.defers_stores(state) for feature in self._features)
            if self._prefill_speed.tokens_per_s and self._lookups.has_l2:
                lookup.prefill_tokens_per_s = self._prefill_speed.tokens_per_s
                lookup.own_tokens = _own_hit_chunks(request, keys, chunks) * blocks.chunk_tokens
            keys.lookup = PendingLookup(self._lookups, lookup)
        return keys.lookup


def _own_hit_chunks(request: manifest.Request, keys: RequestKeys, chunks: int) -> int:
    """About how many of a request's first chunks vLLM's own cache has, by a few probes."""

    def lacks(chunk: int) -> bool:
        return not all(keys.blocks.in_vllms_cache(request, range(chunk, chunk + 1)))

    return bisect.bisect_left(range(chunks), True, key=lacks)
