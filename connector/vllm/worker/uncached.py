"""A worker's side that caches nothing. It fails each job that it is sent, and reports it."""

from typing import Any

from kvshm.connector.vllm.compat import manifest
from kvshm.connector.vllm.step_messages import Jobs, Progress, Settled
from kvshm.connector.vllm.weights.calls import Effect
from kvshm.connector.vllm.worker.accepted_jobs import AcceptedJobs
from kvshm.transport.copy.plan import Direction


class UncachedWorker:
    """Its methods are named for the hooks that call them. `CachingWorker` extends it."""

    def __init__(self, jobs: AcceptedJobs) -> None:
        self._jobs = jobs

    def uncached(self, reason: str) -> "UncachedWorker":
        """The side that takes over from this one. It tells the scheduler's side the reason."""
        self._jobs.fail_all()
        self._jobs.progress.problem = reason
        return UncachedWorker(self._jobs)

    def close(self) -> None:
        self._jobs.leave_server()

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self.close()

    def restore_kv_caches(self) -> None:
        """The engine has woken from its sleep, with the tensors that it had."""

    def bind_connector_metadata(self, jobs: Jobs) -> None:
        self._jobs.accept(jobs)
        self._jobs.refuse(*Direction)
        self._jobs.leave_server_when_idle()

    def wait_for_save(self) -> None:
        """The step's compute is queued, so its stores may be queued behind it."""

    def get_transfer_results(self) -> tuple[set[str], set[str]]:
        self._jobs.collect()
        return self._jobs.take_results()

    def build_connector_worker_meta(self) -> Progress | None:
        return self._jobs.take_progress()

    def get_kv_connector_stats(self) -> Any:
        return None

    def settle_jobs(self) -> Settled:
        """vLLM is about to reset its cache, so every job must let go of its blocks."""
        return Settled(self._jobs.settle())

    # Weights and adapters

    def take_news(self) -> Progress:
        """What the scheduler's side must know of this rank before it plans another step."""
        return Progress(problem=self._jobs.progress.problem or "one of its ranks runs uncached")

    def on_engine_started(self, worker: manifest.Worker) -> None:
        """The model is loaded and warm, and no request has come yet."""

    def before_call(self, worker: manifest.Worker, effect: Effect) -> None:
        """vLLM's worker is about to run a call that may change the weights."""

    def after_call(self, worker: manifest.Worker, effect: Effect, has_succeeded: bool) -> None:
        """That call has returned or raised."""

    def look_again(self, worker: manifest.Worker) -> None:
        """The connector is about to be reset, perhaps since the weights were written to."""

    def before_adapter_loads(self, lora_request: manifest.LoRARequest) -> None:
        """vLLM is about to read an adapter's files, for a call or in the middle of a step."""

    def after_adapter_loads(self, lora_request: manifest.LoRARequest) -> None:
        """It has read them."""
