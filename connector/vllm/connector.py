"""The class that vLLM loads: it hands each hook to the scheduler's side or to a worker's.

vLLM makes one instance in its scheduler and one in each worker. Each side comes in two kinds. The
caching kind does the work. The uncached kind offers and plans nothing, and only sees to the end of
jobs that are under way. An instance starts with the uncached kinds, and returns to them for good
when its model cannot be cached or anything in it fails (guard.py).

The caching kinds are imported late, so that a release which kvshm does not know can still start.
"""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import Any

import vllm
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorRole

from kvshm.connector.vllm.compat import allocation, manifest, patches, probes, releases
from kvshm.connector.vllm.guard import BadSetting, answering, explain, guarded
from kvshm.connector.vllm.model import untested
from kvshm.connector.vllm.model.layout import preferred_layout
from kvshm.connector.vllm.names import LMCACHE_NAME
from kvshm.connector.vllm.scheduler.parked import ParkedRequests
from kvshm.connector.vllm.scheduler.pending_jobs import PendingJobs
from kvshm.connector.vllm.scheduler.uncached import UncachedScheduler
from kvshm.connector.vllm.settings import Settings
from kvshm.connector.vllm.step_messages import Jobs, Progress, Settled
from kvshm.connector.vllm.weights import wraps
from kvshm.connector.vllm.weights.calls import Effect
from kvshm.connector.vllm.worker.accepted_jobs import AcceptedJobs
from kvshm.connector.vllm.worker.uncached import UncachedWorker
from kvshm.shm_layout.errors import Error
from kvshm.transport.client.runtime import Runtime
from kvshm.transport.protocol.leasing import CopyingSide
from kvshm.transport.routes import ROUTES

log = logging.getLogger(__name__)

patches.wrap_configuration()  # as the plugin does, for an engine that names this module instead


class KVShmConnector(KVConnectorBase_V1, probes.SupportsHMA):
    is_kvshm = True  # how the wraps in compat/patches.py tell it from other connectors
    _cache_hit_source = probes.HOST_SOURCE

    def __init__(
        self,
        vllm_config: manifest.Config,
        role: Any,
        kv_cache_config: manifest.KVCacheConfig,
        runtime: Runtime | None = None,
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        _log_through_vllm()
        self._settings = Settings.parse(None)  # until `_start`, which is guarded, has read them
        self._runtime = runtime or Runtime()
        self._is_scheduler = role == KVConnectorRole.SCHEDULER
        self._has_given_up = False
        self.scheduler_side = UncachedScheduler(PendingJobs(), ParkedRequests())
        self.worker_side = UncachedWorker(AcceptedJobs(self._runtime))
        self._start()

    def give_up(self, error: Exception) -> None:
        """Go on uncached, and say why in the log, the server's status and vLLM's metrics."""
        if self._has_given_up:
            return
        self._has_given_up, reason = True, explain(error)
        # The scheduler speaks for the engine, but a traceback exists only where it was raised.
        if not isinstance(error, Error):
            log.error("kvshm: this engine runs uncached: %s", reason, exc_info=error)
        elif self._is_scheduler:
            log.warning("kvshm: this engine runs uncached: %s", reason)
        if not self._is_scheduler:
            self.worker_side = self.worker_side.uncached(reason)
            return
        former, self.scheduler_side = self.scheduler_side, self.scheduler_side.uncached()
        with contextlib.closing(former):
            endpoint = self._settings.endpoint(self._vllm_config, self._runtime)
            self.scheduler_side.report(endpoint, reason, _stats_recorder())

    @guarded()
    def _start(self) -> None:
        if self._has_given_up:
            return
        config = self._vllm_config
        self._settings = _parse_settings(config.kv_transfer_config)
        if self._is_scheduler:
            _log_settings(config, self._settings)
        releases.check_version(vllm.__version__)
        self._settings.check_nodes(config)
        manifest.check(vllm.__version__)
        untested.check_transport(self._settings.transport)
        if self._is_scheduler:
            patches.wrap_scheduler()
            wraps.wrap_engine()
            # vLLM's default would fail the user's request. It reads this after we return.
            config.kv_transfer_config.kv_load_failure_policy = "recompute"
            return  # the caching side needs vLLM's blocks, which come in `bind_kv_cache_manager`
        from kvshm.connector.vllm.worker.caching import CachingWorker

        wraps.wrap_worker(config)
        self.worker_side = CachingWorker(
            config, self._kv_cache_config, self._settings, self._runtime
        )

    @guarded()
    def shutdown(self) -> None:
        self.scheduler_side.close()
        self.worker_side.close()

    @guarded()
    def checkpoint_prepare(self) -> None:
        self.scheduler_side.close()
        self.worker_side.close()

    @guarded()
    def checkpoint_restore(self) -> None:
        """A worker returns to the server when it wakes."""
        if self._is_scheduler:
            endpoint = self._settings.endpoint(self._vllm_config, self._runtime)
            self.scheduler_side.checkpoint_restore(endpoint)

    # Configuration

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @property
    def has_unordered_loads(self) -> bool:
        return False  # a load waits for all the compute that was queued before it

    @property
    def supports_divergent_local_hybrid_hits(self) -> bool:
        """A MultiConnector uses such hits only if all its members can. They would hide kvshm's."""
        return self._has_given_up

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    @classmethod
    @answering(lambda: probes.kv_cache_access(exports=False))
    def kv_cache_access(cls, kv_transfer_config: manifest.KVTransferConfig) -> Any:
        transport = _parse_settings(kv_transfer_config).transport
        may_export = transport == "auto" or _exports_memory(transport)
        return probes.kv_cache_access(exports=may_export and _is_supported())

    @classmethod
    def supports_lookahead_block_hashes(cls, kv_transfer_config: manifest.KVTransferConfig) -> bool:
        return True

    @classmethod
    def supports_checkpoint(cls, vllm_config: manifest.Config) -> bool:
        return True

    @classmethod
    @answering(lambda: True)
    def supports_sleep_mode(cls, kv_transfer_config: manifest.KVTransferConfig) -> bool:
        # Sleep needs a kind of GPU memory that cannot be exported.
        return not _exports_memory(_parse_settings(kv_transfer_config).transport)

    @classmethod
    @answering()
    def get_required_kvcache_layout(cls, vllm_config: manifest.Config) -> str | None:
        may_ask = _is_supported() and not untested.is_limited()  # vLLM may stop on a wrong wish
        return preferred_layout(vllm_config) if may_ask else None

    # The scheduler

    @guarded()
    def bind_kv_cache_manager(self, kv_cache_manager: manifest.KVCacheManager) -> None:
        if self._has_given_up or self.scheduler_side.is_caching:
            return
        from kvshm.connector.vllm import optional
        from kvshm.connector.vllm.scheduler.caching import CachingScheduler

        config, settings = self._vllm_config, self._settings
        self.scheduler_side = side = CachingScheduler(
            config, self._kv_cache_config, kv_cache_manager, settings, self._runtime
        )
        optional.plug_in(side, config, settings)
        watches_growth = any(feature.watches_growth for feature in side.features)
        allocation.wrap(kv_cache_manager, self.reserved_blocks, watches_growth)

    @guarded()
    def on_new_request(self, request: manifest.Request) -> None:
        self.scheduler_side.on_new_request(request)

    @guarded(bool)
    def may_load_async(self, request: manifest.Request) -> bool:
        return self.scheduler_side.may_load_async(request)

    @guarded(lambda: (0, False))
    def get_num_new_matched_tokens(
        self, request: manifest.Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self.scheduler_side.get_num_new_matched_tokens(request, num_computed_tokens)
        return tokens, bool(tokens)  # every load is asynchronous

    @guarded()
    def update_state_after_alloc(
        self, request: manifest.Request, blocks: manifest.KVCacheBlocks, num_external_tokens: int
    ) -> None:
        self.scheduler_side.update_state_after_alloc(request, blocks, num_external_tokens)

    @guarded(Jobs)
    def build_connector_meta(self, scheduler_output: manifest.SchedulerOutput) -> Jobs:
        return self.scheduler_side.build_connector_meta(scheduler_output)

    @guarded()
    def update_connector_output(self, connector_output: manifest.ConnectorOutput) -> None:
        self.scheduler_side.update_connector_output(connector_output)

    @guarded(lambda: (False, None))
    def request_finished(
        self, request: manifest.Request, block_ids: Any
    ) -> tuple[bool, dict[str, Any] | None]:
        params = self.scheduler_side.reply_params(request)
        self.scheduler_side.request_finished(request)
        # vLLM may free the blocks, since jobs take references of their own.
        return False, params or None

    request_finished_all_groups = request_finished

    @guarded(list)
    def take_events(self) -> list[Any]:
        return self.scheduler_side.take_events()

    @guarded(bool)
    def has_pending_push_work(self) -> bool:
        return self.scheduler_side.has_pending_push_work()

    @guarded(bool)
    def has_pending_block_frees(self) -> bool:
        return self.scheduler_side.has_pending_block_frees()

    @guarded(lambda: True)
    def reset_cache(self) -> bool:
        self.scheduler_side.reset_cache()
        return True

    # A worker

    @guarded()
    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self.worker_side.register_kv_caches(kv_caches)

    @guarded()
    def unregister_kv_caches(self) -> None:
        self.worker_side.close()

    @guarded()
    def restore_kv_caches(self) -> None:
        self.worker_side.restore_kv_caches()

    @guarded()
    def bind_connector_metadata(self, connector_metadata: Jobs) -> None:
        super().bind_connector_metadata(connector_metadata)
        self.worker_side.bind_connector_metadata(connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Loads have started by now: this hook may come after the whole forward pass."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Loads end between steps."""

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        """Stores take whole blocks, after the step."""

    @guarded()
    def wait_for_save(self) -> None:
        self.worker_side.wait_for_save()

    @guarded(lambda: probes.transfer_results(set(), set()))
    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        return probes.transfer_results(*self.worker_side.get_transfer_results())

    @guarded(lambda: (None, None))
    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, set[str]]:
        """Before 0.30. The scheduler's side learns of a failure from the rank's progress."""
        return None, self.worker_side.get_transfer_results()[0]

    @guarded()
    def build_connector_worker_meta(self) -> Progress | None:
        return self.worker_side.build_connector_worker_meta()

    # What vLLM has no hook for. The wraps in compat/ and weights/wraps.py call these.

    @guarded()
    def bind_scheduler(self, scheduler: manifest.Scheduler) -> None:
        if scheduler.connector is self:
            # Beside a connector, vLLM frees no block until the steps in flight have ended, lest a
            # load race them. That costs steps and preemptions, and kvshm's loads queue behind them.
            scheduler.defer_block_free = False
        self.scheduler_side.bind_scheduler(scheduler)

    @guarded(int)
    def reserved_blocks(self, request: manifest.Request, tokens: int) -> int | None:
        return self.scheduler_side.reserved_blocks(request, tokens)

    @guarded(Settled)
    def settle_jobs(self) -> Settled:
        return self.worker_side.settle_jobs()

    @guarded()
    def free_blocks_for_reset(self, reports: Sequence[Settled]) -> None:
        self.scheduler_side.free_blocks_for_reset(reports)

    @guarded()
    def on_prefix_cache_emptied(self) -> None:
        self.scheduler_side.on_prefix_cache_emptied()

    @guarded()
    def learn_from_ranks(self, ask: Callable[[], list[Progress]]) -> None:
        self.scheduler_side.learn_from_ranks(ask)

    @guarded()
    def take_news(self) -> Progress:
        return self.worker_side.take_news()

    @guarded()
    def on_engine_started(self, worker: manifest.Worker) -> None:
        self.worker_side.on_engine_started(worker)

    @guarded()
    def before_call(self, worker: manifest.Worker, effect: Effect) -> None:
        self.worker_side.before_call(worker, effect)

    @guarded()
    def after_call(self, worker: manifest.Worker, effect: Effect, has_succeeded: bool) -> None:
        self.worker_side.after_call(worker, effect, has_succeeded)

    @guarded()
    def look_again(self, worker: manifest.Worker) -> None:
        self.worker_side.look_again(worker)

    @guarded()
    def before_adapter_loads(self, lora_request: manifest.LoRARequest) -> None:
        self.worker_side.before_adapter_loads(lora_request)

    @guarded()
    def after_adapter_loads(self, lora_request: manifest.LoRARequest) -> None:
        self.worker_side.after_adapter_loads(lora_request)

    # Statistics

    @guarded()
    def get_kv_connector_stats(self) -> Any:
        side = self.scheduler_side if self._is_scheduler else self.worker_side
        return side.get_kv_connector_stats()

    @classmethod
    @answering()
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Any:
        if not _is_supported():
            return None
        from kvshm.connector.vllm.stats import Stats

        return Stats(data or {})

    @classmethod
    @answering()
    def build_prom_metrics(cls, *arguments: Any, **options: Any) -> Any:
        if not _is_supported():
            return None
        from kvshm.connector.vllm.stats import Metrics

        return Metrics(*arguments, **options)


@answering()
def _stats_recorder() -> Any:
    """On a release that kvshm does not know, it reports nothing to vLLM's metrics."""
    if not _is_supported():
        return None
    from kvshm.connector.vllm.stats import Recorder

    return Recorder()


def _is_supported() -> bool:
    return releases.may_cache(vllm.__version__)


def _exports_memory(transport: str) -> bool:
    """Whether the server itself reaches into the engine's KV tensors on the route of this name."""
    return transport in ROUTES and ROUTES[transport].copying_side is CopyingSide.SERVER


def _parse_settings(kv_transfer_config: manifest.KVTransferConfig) -> Settings:
    try:
        settings = Settings.parse(kv_transfer_config.kv_connector_extra_config)
    except Error as error:
        raise BadSetting(str(error)) from None
    if settings.transport == "auto" and untested.is_limited():
        return dataclasses.replace(settings, transport=untested.ROUTE)
    return settings


def _log_settings(config: manifest.Config, settings: Settings) -> None:
    if config.kv_transfer_config.kv_connector == LMCACHE_NAME:
        log.info("kvshm: answering to the name %s in place of LMCache", LMCACHE_NAME)
    if config.cache_config.kv_offloading_size is not None:
        log.info("kvshm: --kv-offloading-size sizes nothing; the server's --l1-size-gb does")
    for notice in settings.notices:
        log.warning("kvshm: %s", notice)


def _log_through_vllm() -> None:
    ours, theirs = logging.getLogger("kvshm"), logging.getLogger("vllm")
    if theirs.handlers and not ours.handlers:
        ours.handlers, ours.propagate = list(theirs.handlers), theirs.propagate
        ours.setLevel(theirs.level)
