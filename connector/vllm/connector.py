"""vLLM's hooks, each handed to the scheduler's side or the worker's."""

from kvshm.connector.vllm import compat  # isort: skip (it checks the version)

import logging
import time
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from kvshm.connector import engine
from kvshm.connector.lookups import Lookups
from kvshm.connector.vllm.layout import preferred_layout
from kvshm.connector.vllm.metadata import Jobs, Progress
from kvshm.connector.vllm.model import Model
from kvshm.connector.vllm.plugin import LMCACHE_NAME
from kvshm.connector.vllm.scheduler import SchedulerSide
from kvshm.connector.vllm.settings import Settings
from kvshm.connector.vllm.stats import Metrics, Recorder, Stats
from kvshm.connector.vllm.worker import WorkerSide
from kvshm.shm_layout.errors import Error

log = logging.getLogger(__name__)


class KVShmConnector(KVConnectorBase_V1, SupportsHMA):
    _cache_hit_source = CacheHitSource.HOST

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        _log_through_vllm()
        transfer_config = vllm_config.kv_transfer_config
        self._settings = Settings.parse(transfer_config.kv_connector_extra_config)
        # vLLM's default would fail the user's request. The scheduler reads this after we return.
        transfer_config.kv_load_failure_policy = "recompute"
        self._endpoint = engine.Endpoint(
            self._settings.address,
            self._settings.mq_timeout,
            self._settings.heartbeat_interval,
            vllm_config.model_config.model,
            str(transfer_config.engine_id),
        )
        self._scheduler: SchedulerSide | None = None  # stays None for a model that runs uncached
        self._worker = WorkerSide(vllm_config, kv_cache_config, self._settings, self._endpoint)
        self._lookups: Lookups | None = None
        self._scheduler_stats = Recorder()
        if role == KVConnectorRole.SCHEDULER:
            self._log_settings()

    def shutdown(self) -> None:
        self._worker.disconnect()
        if self._scheduler:
            self._scheduler.close()

    # Configuration

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        return compat.kv_cache_access(exports=_transport(kv_transfer_config) != "ring")

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: Any) -> bool:
        return _transport(kv_transfer_config) != "cuda_ipc"  # sleep needs VMM memory

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> str | None:
        return preferred_layout(vllm_config)

    # The scheduler

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        config = self._vllm_config
        try:
            model = Model(config, self._kv_cache_config, kv_cache_manager)
        except Error as error:
            log.warning("kvshm: this model runs uncached: %s", error)
            return
        self._lookups = engine.open_lookups(self._endpoint)
        pool = kv_cache_manager.block_pool
        self._scheduler = SchedulerSide(config, self._settings, model, self._lookups, pool)

    def on_new_request(self, request: Any) -> None:
        if self._scheduler:
            self._scheduler.on_new_request(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        if not self._scheduler:
            return 0, False
        started_at = time.monotonic()
        tokens, is_async = self._scheduler.get_num_new_matched_tokens(request, num_computed_tokens)
        self._scheduler_stats.waited_for_lookup(time.monotonic() - started_at)
        return tokens, is_async

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if self._scheduler:
            self._scheduler.update_state_after_alloc(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Jobs:
        return self._scheduler.build_connector_meta(scheduler_output) if self._scheduler else Jobs()

    def update_connector_output(self, connector_output: Any) -> None:
        if self._scheduler:
            self._scheduler.update_connector_output(connector_output)

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        if self._scheduler:
            self._scheduler.request_finished(request)
        return False, None  # jobs hold their own references

    request_finished_all_groups = request_finished

    def has_pending_push_work(self) -> bool:
        return self._scheduler is not None and self._scheduler.has_jobs()

    def has_pending_block_frees(self) -> bool:
        return self._scheduler is not None and self._scheduler.will_free_blocks()

    def reset_cache(self) -> bool:
        if self._scheduler:
            self._scheduler.reset()
        return True

    # A worker

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self._worker.register(kv_caches)

    def unregister_kv_caches(self) -> None:
        self._worker.disconnect()

    def restore_kv_caches(self) -> None:
        self._worker.connect()

    def bind_connector_metadata(self, connector_metadata: Jobs) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._worker.accept(connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._worker.start_loads()

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Loads end between steps."""

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        """Stores take whole blocks, after the step."""

    def wait_for_save(self) -> None:
        self._worker.start_stores()

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        return self._worker.results()

    def build_connector_worker_meta(self) -> Progress | None:
        return self._worker.take_progress()

    # Statistics

    def get_kv_connector_stats(self) -> Stats | None:
        if self.role != KVConnectorRole.SCHEDULER:
            return self._worker.stats.take()
        self._scheduler_stats.connection(bool(self._lookups and self._lookups.chunk_tokens))
        return self._scheduler_stats.take()

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: Any, per_engine_labelvalues: Any
    ) -> Metrics:
        return Metrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    def _log_settings(self) -> None:
        if self._kv_transfer_config.kv_connector == LMCACHE_NAME:
            log.info("kvshm: answering to the name %s in place of LMCache", LMCACHE_NAME)
        if self._vllm_config.cache_config.kv_offloading_size is not None:
            log.info("kvshm: --kv-offloading-size sizes nothing; the server's --l1-size-gb does")
        for notice in self._settings.notices:
            log.warning("kvshm: %s", notice)


def _transport(kv_transfer_config: Any) -> str:
    return Settings.parse(kv_transfer_config.kv_connector_extra_config).transport


def _log_through_vllm() -> None:
    ours, theirs = logging.getLogger("kvshm"), logging.getLogger("vllm")
    if theirs.handlers and not ours.handlers:
        ours.handlers, ours.propagate = list(theirs.handlers), theirs.propagate
        ours.setLevel(theirs.level)
