"""Tells the server how long the engine would have taken to compute what it has loaded."""

from typing import Any

from kvshm.connector.vllm.scheduler.caching import CachingScheduler
from kvshm.connector.vllm.scheduler.feature import Feature
from kvshm.connector.vllm.scheduler.request import RequestState
from kvshm.transport.protocol.messages import Spared


class SparedPrefill(Feature):
    """Loads are kept back until the engine has computed a prompt, and so knows its own speed."""

    def __init__(self, side: CachingScheduler) -> None:
        self._lookups, self._speed = side.lookups, side.prefill_speed
        self._tokens, self._l2_tokens, self._l2_wait_s = 0, 0, 0.0

    def on_loaded(self, state: RequestState) -> None:
        self._tokens += state.offered_tokens
        self._l2_tokens += state.from_l2.tokens
        self._l2_wait_s += state.from_l2.wait_s

    def on_step(self, output: Any) -> None:
        if prefill_s := self._speed.seconds_for(self._tokens):
            self._lookups.tell(Spared(prefill_s, self._l2_tokens / self._tokens, self._l2_wait_s))
            self._tokens, self._l2_tokens, self._l2_wait_s = 0, 0, 0.0
