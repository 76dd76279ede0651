"""The hooks that a connector hands to its side, with what they do in an engine that is uncached."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from kvshm.connector.vllm.step_messages import Jobs, Progress, Settled

if TYPE_CHECKING:
    from kvshm.connector.vllm.stats import Stats


class Side:
    def take_stats(self) -> "Stats | None":
        return None

    def close(self) -> None:
        pass

    # The scheduler's

    def meet(self, scheduler: Any) -> None:
        """vLLM's own scheduler, which no hook passes. This comes before any request does."""

    def arrive(self, request: Any) -> None:
        pass

    def may_load(self, request: Any) -> bool:
        return False

    def offer(self, request: Any, local_tokens: int) -> int | None:
        """The tokens that can be loaded after vLLM's own hit, or None to be asked again."""
        return 0

    def admit(self, request: Any, tables: Any, external_tokens: int) -> None:
        pass

    def plan(self, output: Any) -> Jobs:
        return Jobs()

    def learn(self, connector_output: Any) -> None:
        pass

    def finish(self, request: Any) -> None:
        pass

    def take_events(self) -> list[Any]:
        return []

    def has_jobs(self) -> bool:
        return False

    def will_free_blocks(self) -> bool:
        return False

    def reset(self) -> None:
        pass

    def let_go(self, scheduler: Any, reports: Sequence[Settled]) -> None:
        """Free every block that kvshm keeps from a reset, given each rank's `settle`."""

    def note_empty_prefix_cache(self) -> None:
        pass

    # A worker's

    def register(self, kv_caches: dict[str, Any]) -> None:
        pass

    def connect(self) -> None:
        pass

    def accept(self, jobs: Jobs) -> None:
        pass

    def start_stores(self) -> None:
        pass

    def results(self) -> tuple[set[str], set[str]]:
        """The requests whose load this rank has finished, and those of them that failed."""
        return set(), set()

    def take_progress(self) -> Progress | None:
        return None

    def settle(self) -> Settled:
        return Settled()

    def note_new_weights(self) -> None:
        pass
