"""Tells the server which prompts to evict last: by `retain_s`, or by vLLM's hints."""

import logging

from kvshm.connector.vllm.keys.encoding import digest
from kvshm.connector.vllm.optional import hints
from kvshm.connector.vllm.scheduler.caching import CachingScheduler
from kvshm.connector.vllm.scheduler.feature import Feature
from kvshm.connector.vllm.scheduler.request import RequestState
from kvshm.shm_layout.errors import Error
from kvshm.transport.protocol.messages import EndRetention, Retain, Retention

log = logging.getLogger(__name__)


class Retentions(Feature):
    """A request's stores carry its retentions too, as they may arrive after it has ended."""

    def __init__(self, side: CachingScheduler, model: str) -> None:
        self._lookups, self._namespaces, self._states = side.lookups, side.namespaces, side.states
        self._model = model

    def on_new_request(self, state: RequestState) -> None:
        if not state.is_cached:
            return
        try:
            wishes = hints.parse(state.request)
        except Error as error:  # a hint is only a wish, so the request is cached all the same
            log.warning("kvshm: request %r retains nothing: %s", state.request.request_id, error)
            return
        if wishes.skips_save:
            state.max_store_tokens = 0
        for given_name, seconds in wishes.retentions:
            name = digest(self._model, given_name).hex()  # any engine of the model may release it
            if seconds:
                state.retentions.append(Retention(seconds, name))
            else:
                self._release(name)

    def on_request_finished(self, state: RequestState) -> None:
        """The time counts from now, and covers chunks that were there before."""
        if state.retentions and (keys := self._namespaces.keys_of(state)):
            blocks, request = keys.blocks, state.request
            chunks = max(blocks.prompt_chunks(request), keys.stored_chunks)
            retain = Retain(blocks.namespace, blocks.keys(request, chunks), state.retentions)
            self._lookups.tell(retain)

    def _release(self, name: str) -> None:
        self._lookups.tell(EndRetention(name))
        for state in self._states.values():
            state.retentions = [kept for kept in state.retentions if kept.name != name]
