"""Tells the server which prompts to evict last: by `retain_s`, or by vLLM's hints."""

import logging
from collections.abc import Iterable

from kvshm.connector.lookups import Lookups
from kvshm.connector.vllm.keys.encoding import digest
from kvshm.connector.vllm.optional import hints
from kvshm.connector.vllm.scheduler.request import RequestKeys, RequestState
from kvshm.shm_layout.errors import Error
from kvshm.transport.protocol.messages import EndRetention, Retain, Retention

log = logging.getLogger(__name__)


class Retentions:
    """A request's stores carry its retentions too, as they may arrive after it has ended."""

    def __init__(self, lookups: Lookups, model: str) -> None:
        self._lookups, self._model = lookups, model

    def follow_hints(self, tracked: RequestState, under_way: Iterable[RequestState]) -> None:
        try:
            leases = hints.parse(tracked.request)
        except Error as error:  # a hint is only a wish, so the request is cached all the same
            log.warning("kvshm: request %r retains nothing: %s", tracked.request.request_id, error)
            return
        for lease, seconds in leases:
            name = digest(self._model, lease).hex()  # any engine of the model may release it
            if seconds:
                tracked.retentions.append(Retention(seconds, name))
                continue
            self._lookups.tell(EndRetention(name))
            for each in under_way:
                each.retentions = [kept for kept in each.retentions if kept.name != name]

    def finish(self, tracked: RequestState, placed: RequestKeys) -> None:
        """The time counts from now, and covers chunks that were there before."""
        blocks, request = placed.blocks, tracked.request
        chunks = max(blocks.prompt_chunks(request), placed.stored_chunks)
        self._lookups.tell(
            Retain(blocks.namespace, blocks.keys(request, chunks), tracked.retentions)
        )
