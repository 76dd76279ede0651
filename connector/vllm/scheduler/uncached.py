"""The scheduler's side of an engine that cannot cache. It says so, and waits for nothing."""

from typing import TYPE_CHECKING

from kvshm.connector import engine
from kvshm.connector.vllm.side import Side

if TYPE_CHECKING:
    from kvshm.connector.vllm.stats import Recorder, Stats


class UncachedSide(Side):
    def __init__(self, endpoint: engine.Endpoint, reason: str, stats: "Recorder | None") -> None:
        """On a release that kvshm does not know there are no `stats`."""
        self._link, self._stats = engine.report_uncached(endpoint, reason), stats

    def take_stats(self) -> "Stats | None":
        if not self._stats:
            return None
        self._stats.condition("uncached", connected=self._link.peek() is not None)
        return self._stats.take()

    def close(self) -> None:
        self._link.close()
