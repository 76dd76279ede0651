"""One load for all the requests that share a prefix.

vLLM enters loaded blocks in its own cache only once the load has ended. Until then, a request with
the same prefix would load a copy of its own. So it waits instead for the request that is loading,
its *leader*, and vLLM then gives it the leader's blocks as a hit of its own cache.
"""

import bisect
from typing import Any, NamedTuple

from kvshm.connector.vllm.compat import manifest
from kvshm.connector.vllm.model.groups import Model
from kvshm.connector.vllm.scheduler.request import Phase, RequestKeys, RequestState


class _Load(NamedTuple):
    state: RequestState
    keys: RequestKeys
    end_token: int

    @property
    def will_be_shared(self) -> bool:
        """Not once vLLM has its blocks, nor if it has failed, is late or was aborted."""
        state = self.state
        is_parked = state.request.status.name == "WAITING_FOR_REMOTE_KVS"
        return is_parked and state.phase is Phase.LOADING and state.keys is self.keys


class Leaders:
    """The loads whose blocks vLLM's own cache is about to have."""

    def __init__(self, model: Model, has_prefix_cache: bool) -> None:
        self._model, self._has_prefix_cache = model, has_prefix_cache
        self._loads: dict[bytes, list[_Load]] = {}  # by the hash of the first block that they fill

    def add(self, state: RequestState, keys: RequestKeys, tokens: int) -> None:
        """A request's load of so many tokens has been planned."""
        if self._has_prefix_cache and (first := self._first_lacking(state)):
            load = _Load(state, keys, state.local_tokens + tokens)
            self._loads.setdefault(first, []).append(load)

    def follow(self, state: RequestState) -> tuple[Any, int] | None:
        """The request that this one should wait for, and the token up to which they will share."""
        first = self._first_lacking(state) if self._loads else None
        for load in self._loads.get(first, ()) if first else ():
            is_alike = load.state.stamp == state.stamp  # equal hashes may hide a mask or an adapter
            if is_alike and load.will_be_shared and (end_token := self._shared_end(state, load)):
                leader = load.state.request
                if self._has_waited_in_vain(state, leader):
                    return None
                # Of a window or a recurrent state, vLLM may keep only what is at this boundary.
                leader.shared_prefix_boundary = max(leader.shared_prefix_boundary, end_token)
                return leader, end_token
        return None

    def has_longest_own_hit(self, state: RequestState) -> bool:
        """Whether vLLM has all but the last block, which it computes sooner than a load ends."""
        return 0 < state.local_tokens >= state.request.num_tokens - self._model.block_tokens

    def end_step(self) -> None:
        for first, loads in list(self._loads.items()):
            loads[:] = [load for load in loads if load.will_be_shared]
            if not loads:
                del self._loads[first]

    def _shared_end(self, state: RequestState, load: _Load) -> int:
        """Where vLLM's own hit will end after the load, or 0 if it will be no longer than now."""
        request, leader, step = state.request, load.state.request, self._model.block_tokens
        last = min(load.end_token, request.num_tokens - 1)  # vLLM computes a token at the least
        ends = range(state.local_tokens + step, last + 1, step)
        count = bisect.bisect(
            ends, False, key=lambda end: self._hash(request, end) != self._hash(leader, end)
        )
        end_token = ends[count - 1] if count else 0
        # A load fills a window or a recurrent state only where it ends.
        is_sparse = any(group.reach_tokens for group in self._model.groups)
        return 0 if is_sparse and end_token != load.end_token else end_token

    def _has_waited_in_vain(self, state: RequestState, leader: Any) -> bool:
        """Whether another leader came to nothing here. Else a burst might load one by one."""
        earlier = state.leaders.setdefault(state.local_tokens, leader)
        return earlier is not leader and earlier.status.name != "FINISHED_ABORTED"

    def _first_lacking(self, state: RequestState) -> bytes | None:
        return self._hash(state.request, state.local_tokens + self._model.block_tokens)

    def _hash(self, request: manifest.Request, end_token: int) -> bytes | None:
        index = end_token // self._model.hash_tokens - 1
        return request.block_hashes[index] if index < len(request.block_hashes) else None
