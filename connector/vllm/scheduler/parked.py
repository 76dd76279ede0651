"""Requests that hold blocks while they wait, which vLLM cannot preempt.

vLLM parks a request while its load runs, and until it has a seat afterwards. A streaming request
holds its blocks in the same way while it waits for more input.
"""

from typing import Any

from kvshm.connector.vllm.compat import manifest


class ParkedRequests:
    """It outlives a fault of the connector's, since these requests must still get their turn."""

    def __init__(self) -> None:
        self.loads: dict[str, manifest.Request] = {}  # by id, from their allocation on
        self.loading: set[str] = set()  # those of `loads` that still wait for some rank's report
        self.streams: dict[str, manifest.Request] = {}
        self._loaded: set[str] = set()  # those of `loads` that every rank has reported
        self._has_ready: bool | None = None  # found out once a step, if the engine is idle

    def park(self, request: manifest.Request) -> None:
        self.loads[request.request_id] = request
        self.loading.add(request.request_id)

    def unpark(self, request_id: str) -> None:
        self.loads.pop(request_id, None)
        self.loading.discard(request_id)
        self._loaded.discard(request_id)

    def note_loaded(self, request_id: str) -> None:
        if request := self.loads.get(request_id):
            self.loading.discard(request_id)
            self._loaded.add(request_id)
            if request.is_finished():
                self.unpark(request_id)

    def note_finished(self, request_id: str) -> None:
        self.streams.pop(request_id, None)
        self.loading.discard(request_id)
        if request_id in self._loaded:  # one that is still loading keeps its blocks for now
            self.unpark(request_id)

    def end_step(self) -> None:
        self._has_ready = None

    def must_give_way(self, is_engine_idle: bool) -> bool:
        """Whether a waiting request must let a parked one go first.

        vLLM stops at the first request that gets no blocks, even if one behind it has them. With
        nothing running, that would be for good. Once one has given way, so do all in that step, or
        they would overtake it.
        """
        if self._has_ready is None and is_engine_idle and (self.loads or self.streams):
            # A failed load counts too: vLLM frees its blocks only when it comes to that request.
            self._has_ready = bool(self._loaded) or self._has_ready_stream()
        return bool(self._has_ready)

    def ready_loads(self) -> list[Any]:
        """The requests that have their KV, and wait only for a seat or for further blocks."""
        loaded = (self.loads[request_id] for request_id in self._loaded)
        return [request for request in loaded if request.num_computed_tokens]

    def _has_ready_stream(self) -> bool:
        streams = self.streams.values()
        return any(each.num_computed_tokens and each.status.name == "WAITING" for each in streams)
