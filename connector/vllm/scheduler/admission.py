"""Whether a hit may load now. A load holds blocks while it waits, and vLLM cannot preempt it."""

from typing import Any

from kvshm.connector.vllm.model.groups import Model
from kvshm.connector.vllm.scheduler.parked import ParkedRequests
from kvshm.connector.vllm.scheduler.pending_jobs import PendingJobs
from kvshm.transport.copy.plan import Direction


class Admission:
    """Keeps loads from taking so much of vLLM's pool that a request could no longer be computed."""

    def __init__(self, model: Model, pool: Any, jobs: PendingJobs, parked: ParkedRequests) -> None:
        self._model, self._jobs, self._parked = model, jobs, parked
        self._budget_blocks = pool.num_gpu_blocks - 1 - model.longest_request_blocks
        self._has_queue = False  # a hit waits for room in this step
        self._is_stuck: bool | None = None  # found out once a step, if at all

    @property
    def limit(self) -> str:
        """Why the engine loads nothing for now, for the status."""
        if self._parked.streams:
            return "it loads nothing while a streaming request is open"
        return ""

    def grant(self, tokens: int) -> int | None:
        """Return all of a hit's tokens, none of them, or None for it to wait."""
        # In a full pool a load and a stream could each wait for the other's blocks for ever.
        if self._parked.streams:
            return 0
        if self._jobs.late_loads:  # this load would queue behind them
            return 0
        # Once a hit waits for room, later ones wait behind it, or small ones could starve it.
        if not self._has_queue and self._has_room(tokens):
            return tokens
        if self._is_stuck is None:
            self._is_stuck = self._jobs.has_orphaned_blocks(Direction.LOAD)
        self._has_queue = not self._is_stuck
        return None if self._has_queue else 0

    def end_step(self) -> None:
        self._has_queue, self._is_stuck = False, None

    def _has_room(self, tokens: int) -> bool:
        """Should the server stall, the held destinations must leave room to recompute a request.

        One load may always run, or a pool sized for a single longest request would never hit.
        """
        held = self._jobs.load_blocks
        return not held or held + self._model.hit_blocks(tokens) <= self._budget_blocks
