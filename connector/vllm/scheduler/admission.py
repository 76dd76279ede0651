"""Whether a hit may load now. A load holds blocks while it waits, and vLLM cannot preempt it."""

import functools
from typing import Any

from kvshm.connector.vllm.model.groups import Model
from kvshm.connector.vllm.scheduler.pending_jobs import Holds
from kvshm.connector.vllm.scheduler.request import RequestState, State
from kvshm.transport.copy.plan import Direction


class Admission:
    def __init__(self, model: Model, pool: Any, holds: Holds) -> None:
        self.parked: dict[str, RequestState] = {}  # LOADING or LOADED
        # Streaming-input sessions hold blocks in the same way. In a full pool a load and a stream
        # could each wait for the other's blocks for ever, so the two never meet.
        self.streams: dict[str, Any] = {}
        self._model, self._holds = model, holds
        self._budget_blocks = pool.num_gpu_blocks - 1 - model.longest_request_blocks
        self._step = _Step(self.parked, self.streams, holds)

    def grant(self, tokens: int) -> int | None:
        """All of a hit's tokens, none of them, or None for it to wait."""
        if self.streams or self._holds.late_loads:  # the next load would queue behind a late one
            return 0
        # Once a hit waits for room, later ones wait behind it, or small ones could starve it.
        if not self._step.has_queue and self._has_room(tokens):
            return tokens
        self._step.has_queue = not self._step.is_stuck
        return None if self._step.has_queue else 0

    def must_give_way(self, request_id: str, is_engine_idle: bool) -> bool:
        """vLLM stops at the first request that gets no blocks, even if one behind it has them."""
        is_stream = request_id in self.streams
        if is_engine_idle and not is_stream and self._step.has_ready_stream:
            return True
        return bool(self.parked) and (is_stream or (is_engine_idle and self._step.has_loaded))

    def end_step(self) -> None:
        self._step = _Step(self.parked, self.streams, self._holds)

    def _has_room(self, tokens: int) -> bool:
        """Should the server stall, the held destinations must leave room to recompute a request.

        One load may always run, or a pool sized for a single longest request would never hit.
        """
        held = self._holds.load_blocks
        return not held or held + self._model.hit_blocks(tokens) <= self._budget_blocks


class _Step:
    """What is found out once a step, if at all: vLLM may ask about every waiting request."""

    def __init__(
        self, parked: dict[str, RequestState], streams: dict[str, Any], holds: Holds
    ) -> None:
        self.has_queue = False  # a hit waits for room
        self._parked, self._streams, self._holds = parked, streams, holds

    @functools.cached_property
    def is_stuck(self) -> bool:
        return self._holds.has_orphaned(Direction.LOAD)

    @functools.cached_property
    def has_loaded(self) -> bool:
        loaded = (each for each in self._parked.values() if each.state is State.LOADED)
        return any(each.request.num_computed_tokens for each in loaded)

    @functools.cached_property
    def has_ready_stream(self) -> bool:
        """It holds blocks, and a request that has waited for a lookup may be ahead of it."""
        streams = self._streams.values()
        return any(each.num_computed_tokens and each.status.name == "WAITING" for each in streams)
