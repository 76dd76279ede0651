"""Keeps requests within the narrow class of model/untested.py."""

import functools
import logging

from kvshm.connector.vllm.model import untested
from kvshm.connector.vllm.scheduler.feature import Feature
from kvshm.connector.vllm.scheduler.request import RequestState
from kvshm.connector.vllm.settings import is_request_key

log = logging.getLogger(__name__)


class UntestedRequests(Feature):
    def on_new_request(self, state: RequestState) -> None:
        """A stream can leave stale hashes in vLLM's own cache, so the whole engine stops for it."""
        request = state.request
        if request.resumable:
            raise untested.refusal("beside streaming input")
        params = request.kv_transfer_params or {}
        if not isinstance(params, dict) or not all(map(is_request_key, params)):
            # vLLM may now act on such a key, as it came to on `mrope_position_delta`.
            state.run_uncached("untested")
            _warn_once()


@functools.cache
def _warn_once() -> None:
    log.warning("kvshm: %s", untested.refusal("a request with others' kv_transfer_params"))
