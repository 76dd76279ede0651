"""Whether a hit may load now. A load holds blocks while it waits, and vLLM cannot preempt it."""

from typing import Any

from kvshm.connector.vllm.holds import Holds
from kvshm.connector.vllm.model import Model
from kvshm.connector.vllm.request import State, Tracked
from kvshm.transport.plan import Direction


class Admission:
    def __init__(self, model: Model, pool: Any, holds: Holds) -> None:
        self.parked: dict[str, Tracked] = {}  # LOADING or LOADED
        # Streaming-input sessions hold blocks in the same way. In a full pool a load and a stream
        # could each wait for the other's blocks for ever, so the two never meet.
        self.streams: dict[str, Any] = {}
        self._model, self._holds = model, holds
        self._budget_blocks = pool.num_gpu_blocks - 1 - model.longest_request_blocks
        self._has_queue = False  # a hit of this step waits for room
        # These two are found out once a step, if at all.
        self._is_stuck: bool | None = None
        self._has_loaded: bool | None = None

    def grant(self, tokens: int) -> int | None:
        """All of a hit's tokens, none of them, or None for it to wait."""
        if self.streams or self._holds.late_loads:  # the next load would queue behind a late one
            return 0
        # Once a hit waits for room, later ones wait behind it, or small ones could starve it.
        if not self._has_queue and self._has_room(tokens):
            return tokens
        if self._is_stuck is None:
            self._is_stuck = self._holds.has_orphaned(Direction.LOAD)
        self._has_queue = not self._is_stuck
        return None if self._has_queue else 0

    def must_give_way(self, request_id: str, is_engine_idle: bool) -> bool:
        """vLLM stops at the first request that gets no blocks, even if one behind it has them."""
        if is_engine_idle and request_id not in self.streams and self._has_ready_stream():
            return True
        if not self.parked:
            return False
        if self._has_loaded is None:
            loaded = (each for each in self.parked.values() if each.state is State.LOADED)
            self._has_loaded = any(each.request.num_computed_tokens for each in loaded)
        return request_id in self.streams or (is_engine_idle and self._has_loaded)

    def end_step(self) -> None:
        self._has_queue, self._is_stuck, self._has_loaded = False, None, None

    def _has_ready_stream(self) -> bool:
        """It holds blocks, and a request that has waited for a lookup may be ahead of it."""
        streams = self.streams.values()
        return any(each.num_computed_tokens and each.status.name == "WAITING" for each in streams)

    def _has_room(self, tokens: int) -> bool:
        """Should the server stall, the held destinations must leave room to recompute a request.

        One load may always run, or a pool sized for a single longest request would never hit.
        """
        held = self._holds.load_blocks
        return not held or held + self._model.hit_blocks(tokens) <= self._budget_blocks
