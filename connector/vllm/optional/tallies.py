"""Tells the server what only the engine knows of its requests, for the server's status.

That is how much vLLM's own cache served of each prompt that was looked up, and which requests ran
uncached. One message carries all of a step's news, and nobody waits for its answer.
"""

import collections
from typing import Any

from kvshm.connector.vllm.scheduler.caching import CachingScheduler
from kvshm.connector.vllm.scheduler.feature import Feature
from kvshm.connector.vllm.scheduler.request import RequestState
from kvshm.transport.protocol.messages import MAX_OWN_HITS, Tally, UncachedReason


class Tallies(Feature):
    """Keeps the news until a step finds the server there."""

    def __init__(self, side: CachingScheduler) -> None:
        self._lookups = side.lookups
        self._own_hits = collections.deque[tuple[int, int]](maxlen=MAX_OWN_HITS)
        self._uncached = collections.Counter[UncachedReason]()

    def on_admitted(self, state: RequestState) -> None:
        self._note_own_hit(state)

    def on_request_finished(self, state: RequestState) -> None:
        self._note_own_hit(state)  # if it was aborted while it waited
        if state.uncached_reason:
            self._uncached[state.uncached_reason] += 1

    def on_step(self, output: Any) -> None:
        if (self._own_hits or self._uncached) and self._lookups.session:
            self._lookups.tell(Tally(list(self._own_hits), dict(self._uncached)))
            self._own_hits.clear()
            self._uncached.clear()

    def _note_own_hit(self, state: RequestState) -> None:
        if state.keys and state.keys.lookup and state.keys.lookup.asked_chunks:
            self._own_hits.append((state.ticket, state.local_tokens))
