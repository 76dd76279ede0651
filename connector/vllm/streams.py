"""Keeps loads and streaming-input sessions apart.

Both hold blocks while they wait, and vLLM preempts only running requests. In a full pool each
could wait for the other's blocks for ever.
"""

from collections.abc import Iterable
from typing import Any


class Streams:
    def __init__(self) -> None:
        self._open: set[str] = set()
        self._loaded: set[str] = set()  # given blocks for a load, and not yet run

    def allow_loads(self) -> bool:
        return not self._open

    def must_wait(self, request_id: str) -> bool:
        return bool(self._loaded) and request_id in self._open

    def arrived(self, request: Any) -> None:
        if request.resumable:
            self._open.add(request.request_id)

    def loading(self, request_id: str) -> None:
        self._loaded.add(request_id)

    def scheduled(self, request_ids: Iterable[str]) -> None:
        if self._loaded:
            self._loaded.difference_update(request_ids)

    def finished(self, request_id: str) -> None:
        self._open.discard(request_id)
        self._loaded.discard(request_id)
