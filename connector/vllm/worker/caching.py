"""A worker's side that caches: it starts the scheduler's jobs, which run in the background.

Loads start as a step begins, and stores once the step's compute is queued. accepted_jobs.py
follows each job from there, and reports it.
"""

from typing import Any

from kvshm.connector import engine
from kvshm.connector.tensors import PagedTensors
from kvshm.connector.vllm.compat import manifest, probes
from kvshm.connector.vllm.guard import BadSetting
from kvshm.connector.vllm.hosts import may_span_hosts
from kvshm.connector.vllm.keys.adapters import LoadedAdapters
from kvshm.connector.vllm.keys.identity import is_known_by_content
from kvshm.connector.vllm.model import shard
from kvshm.connector.vllm.model.features import check_features
from kvshm.connector.vllm.settings import Settings
from kvshm.connector.vllm.stats import Recorder, Stats
from kvshm.connector.vllm.step_messages import Jobs, Progress, Settled, ShardShape
from kvshm.connector.vllm.weights.calls import Effect
from kvshm.connector.vllm.weights.rank import WeightWatch, discards_memory
from kvshm.connector.vllm.worker.accepted_jobs import AcceptedJobs
from kvshm.connector.vllm.worker.place import PlaceReporter
from kvshm.connector.vllm.worker.uncached import UncachedWorker
from kvshm.shm_layout.errors import Error
from kvshm.transport.client.runtime import Runtime
from kvshm.transport.copy.plan import Direction

_IDLE_PAUSE_S = 0.0002


class CachingWorker(UncachedWorker):
    """Any method raises `Error`, with the reason, where this rank cannot cache."""

    def __init__(
        self,
        config: manifest.Config,
        kv_cache_config: manifest.KVCacheConfig,
        settings: Settings,
        runtime: Runtime,
    ) -> None:
        check_features(config)  # as the scheduler will, but before anything is pinned
        self._adapters = LoadedAdapters(config)
        super().__init__(AcceptedJobs(runtime, self._adapters.allows))
        self._config, self._kv_cache_config = config, kv_cache_config
        self._settings, self._runtime = settings, runtime
        self._rank: int = config.parallel_config.rank
        self._stats = Recorder(counts_tokens=self._rank == 0)
        self._shard: ShardShape | None = None
        self._tensors: PagedTensors | None = None
        self._is_idle = False
        address = settings.address_for(config)
        self._place = (
            PlaceReporter(config, address, settings.weights) if may_span_hosts(config) else None
        )
        has_files = not is_known_by_content(config, settings.weights)
        self._weights = WeightWatch(config, has_files, on_update=self._jobs.fail_all)

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self.close()
        self._tensors, self._shard = shard.describe(self._config, self._kv_cache_config, kv_caches)
        self.restore_kv_caches()

    def restore_kv_caches(self) -> None:
        if not self._tensors or self._jobs.transfers:
            return
        try:
            self._jobs.transfers = engine.open_transfers(
                self._settings.endpoint(self._config, self._runtime),
                self._rank,
                self._tensors,
                self._settings.transport,
                server_may_write=probes.FAILS_LOADS_BY_REQUEST,
            )
        except Error as error:  # a route that the user named never falls back
            raise BadSetting(str(error)) from None

    def bind_connector_metadata(self, jobs: Jobs) -> None:
        """Every runner has queued the zeroing of new blocks by now, but not the forward pass."""
        if not jobs.is_caching:
            raise Error("the scheduler runs uncached")
        self.wait_for_save()  # for the last step: a runner may skip that hook on an early stage
        self._jobs.accept(jobs)
        self._adapters.hear_of(jobs.adapters)
        self._is_idle = jobs.idle
        if not jobs.idle:
            self._jobs.progress.adapters += self._adapters.take_spoiled()
        if jobs.wants_shards:
            if not self._shard:
                raise Error("vLLM gave the connector no KV tensors")
            self._jobs.progress.shards[self._rank] = self._shard
        is_for_earlier_weights = jobs.updates.get(self._rank, 0) != self._weights.report.updates
        if jobs.wants_shards or is_for_earlier_weights:
            self._jobs.progress.weights[self._rank] = self._weights.report
        if is_for_earlier_weights:
            self._jobs.refuse(*Direction)
        self._jobs.start(Direction.LOAD, self._rank)

    def wait_for_save(self) -> None:
        self._jobs.start(Direction.STORE, self._rank)

    def get_transfer_results(self) -> tuple[set[str], set[str]]:
        if self._is_idle and self._jobs.has_loads:
            self._runtime.sleep(_IDLE_PAUSE_S)  # spinning would keep the GIL from the load
        self._is_idle = False
        for outcome in self._jobs.collect():
            self._stats.transfer(outcome.direction, outcome.tokens, outcome.seconds)
        if self._place and (place := self._place.take_news(self._jobs.transfers)):
            self._jobs.progress.places[self._rank] = place
        return self._jobs.take_results()

    def get_kv_connector_stats(self) -> Stats | None:
        return self._stats.take()

    def settle_jobs(self) -> Settled:
        self.wait_for_save()
        return super().settle_jobs()

    # Weights and adapters

    def take_news(self) -> Progress:
        adapters, self._jobs.progress.adapters = self._jobs.progress.adapters, []
        return Progress(weights={self._rank: self._weights.report}, adapters=adapters)

    def on_engine_started(self, worker: manifest.Worker) -> None:
        if not self._weights.report.has_files:
            self._weights.digest_original(worker)

    def before_call(self, worker: manifest.Worker, effect: Effect) -> None:
        self._weights.before_call(worker, effect)
        if discards_memory(worker, effect):
            self._adapters.note_discard(worker.list_loras)

    def after_call(self, worker: manifest.Worker, effect: Effect, has_succeeded: bool) -> None:
        self._weights.after_call(worker, effect, has_succeeded)

    def look_again(self, worker: manifest.Worker) -> None:
        self._weights.look_again(worker)

    def before_adapter_loads(self, lora_request: manifest.LoRARequest) -> None:
        self._adapters.before_loading(lora_request)

    def after_adapter_loads(self, lora_request: manifest.LoRARequest) -> None:
        self._jobs.progress.adapters.append(self._adapters.after_loading(lora_request))
