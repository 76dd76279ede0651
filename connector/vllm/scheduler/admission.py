"""A hit keeps the place in vLLM's queue that it would have as a miss, and takes no other.

vLLM gives a load no seat in the batch, and cannot preempt it. Left alone, it would start the loads
of a whole backlog, which would then go before any urgent request, in the blocks that running
requests need. So here a load counts as seated from its start, and the queue stops at the first
request for which there is no seat or no room.

The queue stops only for requests that run and for loads that are under way. Both end by
themselves, so it never stops for good.
"""

from typing import Any

from kvshm.connector.vllm.compat import manifest, probes
from kvshm.connector.vllm.model.groups import Model
from kvshm.connector.vllm.scheduler.parked import ParkedRequests
from kvshm.connector.vllm.scheduler.pending_jobs import PendingJobs
from kvshm.connector.vllm.scheduler.request import Phase, RequestState
from kvshm.transport.copy.plan import Direction

_GROWTH_STEPS = 4  # within which a load usually has its seat, where vLLM can preempt it


class Admission:
    """Decides whether the request at the head of vLLM's queue gets blocks in this step."""

    def __init__(
        self, model: Model, pool: manifest.BlockPool, jobs: PendingJobs, parked: ParkedRequests
    ) -> None:
        self.scheduler: Any = None  # vLLM's own, from before the first request
        self._model, self._jobs, self._parked = model, jobs, parked
        self._budget_blocks = pool.num_gpu_blocks - 1 - model.longest_request_blocks
        self._held_seats = self._held_blocks = 0  # in this step, for requests that were set aside
        self._is_stuck: bool | None = None  # found out once a step, if at all
        self._growth_blocks, self._growing_requests = 0, 0  # of the first so many that run

    def may_load(self, tokens: int) -> bool:
        """Whether a hit of so many tokens is worth waiting for. If not, vLLM computes them."""
        if self._jobs.late_loads:  # this load would queue behind them
            return False
        if self._leaves_room_to_recompute(tokens):
            return True
        if self._is_stuck is None:
            self._is_stuck = self._jobs.has_orphaned_blocks(Direction.LOAD)
        return not self._is_stuck

    def sets_aside(self, request: manifest.Request, leader: Any, shared_tokens: int) -> bool:
        """Keep a seat and blocks for a request that waits for another's load, and let others pass.

        With no seat to keep it stays at the head of the queue, which then stops there.
        """
        if leader.request_id in self._parked.loading:  # else vLLM comes to the leader in this step
            if self._free_seats() <= 0:
                return False
            self._held_seats += 1
            self._held_blocks += self._model.hit_blocks(request.num_tokens - shared_tokens)
        return True

    def reserved_blocks(self, state: RequestState) -> int | None:
        """How many blocks a waiting request must leave free, or None if it is not its turn."""
        is_hit = state.phase is Phase.OFFERED
        if is_hit and not self._leaves_room_to_recompute(state.offered_tokens):
            return None
        if not (self._parked.loading or (is_hit and self.scheduler.running)):
            return 0
        if self._free_seats() <= 0 and not (is_hit and probes.loads_ahead(self.scheduler)):
            return None
        if is_hit:  # vLLM itself has a load leave room for the others' prompts, but not for its own
            rest_tokens = state.request.num_tokens - state.local_tokens - state.offered_tokens
            prompt_blocks = self._model.hit_blocks(rest_tokens)
        else:
            prompt_blocks = probes.blocks_to_finish_prompts(self.scheduler)
        return prompt_blocks + self._held_blocks + self._blocks_to_grow()

    def end_step(self) -> None:
        self._held_seats = self._held_blocks = self._growth_blocks = self._growing_requests = 0
        self._is_stuck = None

    def _free_seats(self) -> int:
        """A load that has ended holds none: vLLM has seated it, or has put this request first."""
        return probes.free_seats(self.scheduler) - len(self._parked.loading) - self._held_seats

    def _blocks_to_grow(self) -> int:
        """How many more blocks the running requests will take in the next few steps."""
        running = self.scheduler.running
        ahead_tokens = _GROWTH_STEPS * (1 + self.scheduler.num_spec_tokens)
        for request in running[self._growing_requests :]:
            last_token = request.num_prompt_tokens + request.max_tokens - 1
            end = min(request.num_tokens + ahead_tokens, last_token)
            self._growth_blocks += self._model.new_blocks(request.num_tokens, end)
        self._growing_requests = len(running)
        return self._growth_blocks

    def _leaves_room_to_recompute(self, tokens: int) -> bool:
        """Should the server stall, the held destinations must leave room to recompute a request.

        One load may always run, or a pool sized for a single longest request would never hit.
        """
        held = self._jobs.load_blocks
        return not held or held + self._model.hit_blocks(tokens) <= self._budget_blocks
