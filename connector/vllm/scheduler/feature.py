"""How an optional feature plugs into the scheduler's side. `optional/` has the features."""

from typing import Any

from kvshm.connector.vllm.compat import manifest
from kvshm.connector.vllm.scheduler.request import RequestKeys, RequestState


class Feature:
    """A feature overrides the events that it cares for."""

    needs_a_step = False  # whether an idle engine should go on stepping for its sake
    watches_growth = False  # whether `delays_allocation` is also asked about running requests

    def on_new_request(self, state: RequestState) -> None:
        """A request has arrived, and its lookup has not gone out yet."""

    def before_allocation(self, state: RequestState) -> None:
        """A request's hit is settled, and vLLM is about to size its first step and allocate."""

    def on_admitted(self, state: RequestState) -> None:
        """vLLM has given a request blocks, for a load or for a step. It still has its lookup."""

    def on_loaded(self, state: RequestState) -> None:
        """Every rank has loaded the tokens that a request was offered."""

    def reply_params(self, state: RequestState) -> dict[str, Any]:
        """What to add to the `kv_transfer_params` of a request's reply, as it is about to end."""
        return {}

    def on_request_finished(self, state: RequestState) -> None:
        """A request has ended or was aborted, and vLLM is about to free its blocks."""

    def on_preemption(self, state: RequestState) -> None:
        """vLLM has run out of blocks, and is about to take this request's."""

    def on_chunks_offered(self, request: manifest.Request, keys: RequestKeys, chunks: int) -> None:
        """The server may now have so many chunks of a request, as a lookup or a store has ended."""

    def on_step(self, output: manifest.SchedulerOutput) -> None:
        """vLLM has scheduled a step. Jobs that are added now go out with it."""

    def on_prefix_cache_emptied(self) -> None:
        """vLLM has reset its own cache."""

    def defers_stores(self, state: RequestState) -> bool:
        """Whether this feature stores a request's chunks itself, at a time of its choosing."""
        return False

    def delays_allocation(self, state: RequestState, tokens: int) -> bool:
        """Whether a request should wait a step before it has blocks for so many tokens."""
        return False

    def take_events(self) -> list[Any]:
        """Events for vLLM to publish after this step."""
        return []
