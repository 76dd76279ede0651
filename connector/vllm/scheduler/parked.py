"""Requests that hold blocks while they wait, which vLLM cannot preempt.

vLLM parks a request while its load runs, and until it has a seat afterwards. A streaming request
holds its blocks in the same way while it waits for more input.
"""

from typing import Any


class ParkedRequests:
    """It outlives a fault of the connector's, since these requests must still get their turn."""

    def __init__(self) -> None:
        self.loads: dict[str, Any] = {}  # by id: vLLM's requests, from their allocation on
        self.streams: dict[str, Any] = {}
        self._loaded: set[str] = set()  # those of `loads` that every rank has reported
        self._ready_this_step: tuple[bool, bool] | None = None

    def park(self, request: Any) -> None:
        self.loads[request.request_id] = request

    def unpark(self, request_id: str) -> None:
        self.loads.pop(request_id, None)
        self._loaded.discard(request_id)

    def note_loaded(self, request_id: str) -> None:
        if request := self.loads.get(request_id):
            self._loaded.add(request_id)
            if request.is_finished():
                self.unpark(request_id)

    def note_finished(self, request_id: str) -> None:
        self.streams.pop(request_id, None)
        if request_id in self._loaded:  # one that is still loading keeps its blocks for now
            self.unpark(request_id)

    def end_step(self) -> None:
        self._ready_this_step = None

    def must_give_way(self, request_id: str, is_engine_idle: bool) -> bool:
        """Whether a waiting request must let a parked one go first.

        vLLM stops at the first request that gets no blocks, even if one behind it has them. With
        nothing running, that would be for good.
        """
        if request_id in self.streams:
            return bool(self.loads)
        if not is_engine_idle or not (self.loads or self.streams):
            return False
        if self._ready_this_step is None:  # vLLM may ask about every waiting request
            self._ready_this_step = self._has_ready_stream(), self._has_ready_load()
        has_ready_stream, has_ready_load = self._ready_this_step
        return has_ready_stream or (has_ready_load and bool(self.loads))

    def _has_ready_load(self) -> bool:
        return any(self.loads[request_id].num_computed_tokens for request_id in self._loaded)

    def _has_ready_stream(self) -> bool:
        streams = self.streams.values()
        return any(each.num_computed_tokens and each.status.name == "WAITING" for each in streams)
