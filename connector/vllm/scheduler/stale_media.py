"""The media whose embeddings vLLM's encoder cache has kept from earlier weights.

vLLM goes on using those until that cache is reset, so KV that attends to them is not that of the
present weights.
"""

from typing import Any

from kvshm.connector.vllm.compat import manifest


class StaleMedia:
    def __init__(self) -> None:
        self._cache: Any = None  # vLLM's manager of its encoder cache
        self._identifiers: set[str] = set()

    def note_new_weights(self, scheduler: manifest.Scheduler) -> None:
        self._cache = scheduler.encoder_cache_manager
        self._identifiers = set(getattr(self._cache, "cached", ()))

    def first_token(self, request: manifest.Request) -> int | None:
        """Where the request's first such item starts, if it has any."""
        if not (self._identifiers and request.mm_features):
            return None
        self._identifiers.intersection_update(self._cache.cached)
        stale = (item for item in request.mm_features if item.identifier in self._identifiers)
        return min((item.mm_position.offset for item in stale), default=None)
