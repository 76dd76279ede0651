"""vLLM's hooks, each handed to the one side that this instance is: the scheduler's or a worker's.

The sides are imported late, so that a release which kvshm does not know can still start.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import vllm
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorRole

from kvshm.connector.vllm.compat import probes, releases
from kvshm.connector.vllm.model.layout import preferred_layout
from kvshm.connector.vllm.plugin import LMCACHE_NAME
from kvshm.connector.vllm.scheduler.uncached import UncachedSide
from kvshm.connector.vllm.settings import Settings
from kvshm.connector.vllm.side import Side
from kvshm.connector.vllm.step_messages import Jobs, Progress
from kvshm.shm_layout.errors import Error

log = logging.getLogger(__name__)

probes.wrap_configuration()  # as the plugin does, for an engine that names this module instead


class KVShmConnector(KVConnectorBase_V1, probes.SupportsHMA):
    _cache_hit_source = probes.HOST_SOURCE

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        _log_through_vllm()
        settings = Settings.parse(vllm_config.kv_transfer_config.kv_connector_extra_config)
        self.kvshm_side = Side()
        self._open_scheduler: Callable[[Any], Side] | None = None  # until vLLM has its blocks
        self._settings = settings
        is_scheduler = role == KVConnectorRole.SCHEDULER
        if is_scheduler:
            _log_settings(vllm_config, settings)
        with self._uncached_on_error(vllm_config, report=is_scheduler):
            releases.check_version(vllm.__version__)
            from kvshm.connector.vllm.scheduler.caching import SchedulerSide
            from kvshm.connector.vllm.worker.caching import WorkerSide

            facts = vllm_config, kv_cache_config, settings
            if is_scheduler:
                probes.wrap_scheduler()
                # vLLM's default would fail the user's request. It reads this after we return.
                vllm_config.kv_transfer_config.kv_load_failure_policy = "recompute"
                self._open_scheduler = partial(SchedulerSide, *facts)
            else:
                probes.wrap_worker(vllm_config)
                self.kvshm_side = WorkerSide(*facts)

    def shutdown(self) -> None:
        self.kvshm_side.close()

    # Configuration

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        exports = _is_supported() and _transport(kv_transfer_config) in ("auto", "cuda_ipc")
        return probes.kv_cache_access(exports)

    @classmethod
    def supports_lookahead_block_hashes(cls, kv_transfer_config: Any) -> bool:
        return True

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: Any) -> bool:
        return _transport(kv_transfer_config) != "cuda_ipc"  # sleep needs VMM memory

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> str | None:
        return preferred_layout(vllm_config) if _is_supported() else None

    # The scheduler

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        open_side, self._open_scheduler = self._open_scheduler, None
        if open_side:
            with self._uncached_on_error(self._vllm_config, report=True):
                self.kvshm_side = open_side(kv_cache_manager)

    def on_new_request(self, request: Any) -> None:
        self.kvshm_side.arrive(request)

    def may_load_async(self, request: Any) -> bool:
        return self.kvshm_side.may_load(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self.kvshm_side.offer(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self.kvshm_side.admit(request, blocks.blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Jobs:
        return self.kvshm_side.plan(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        self.kvshm_side.learn(connector_output)

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        self.kvshm_side.finish(request)
        return False, None  # jobs hold their own references

    request_finished_all_groups = request_finished

    def take_events(self) -> list[Any]:
        return self.kvshm_side.take_events()

    def has_pending_push_work(self) -> bool:
        return self.kvshm_side.has_jobs()

    def has_pending_block_frees(self) -> bool:
        return self.kvshm_side.will_free_blocks()

    def reset_cache(self) -> bool:
        self.kvshm_side.reset()
        return True

    # A worker

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self.kvshm_side.register(kv_caches)

    def unregister_kv_caches(self) -> None:
        self.kvshm_side.close()

    def restore_kv_caches(self) -> None:
        self.kvshm_side.connect()

    def bind_connector_metadata(self, connector_metadata: Jobs) -> None:
        super().bind_connector_metadata(connector_metadata)
        self.kvshm_side.accept(connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Loads have started by now: this hook may come after the whole forward pass."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Loads end between steps."""

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        """Stores take whole blocks, after the step."""

    def wait_for_save(self) -> None:
        self.kvshm_side.start_stores()

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        return probes.transfer_results(*self.kvshm_side.results())

    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, set[str]]:
        """Before 0.30. The scheduler's side learns of a failure from the rank's progress."""
        return None, self.kvshm_side.results()[0]

    def build_connector_worker_meta(self) -> Progress | None:
        return self.kvshm_side.take_progress()

    # Statistics

    def get_kv_connector_stats(self) -> Any:
        return self.kvshm_side.take_stats()

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Any:
        if not _is_supported():
            return None
        from kvshm.connector.vllm.stats import Stats

        return Stats(data or {})

    @classmethod
    def build_prom_metrics(cls, *arguments: Any, **options: Any) -> Any:
        if not _is_supported():
            return None
        from kvshm.connector.vllm.stats import Metrics

        return Metrics(*arguments, **options)

    @contextlib.contextmanager
    def _uncached_on_error(self, config: Any, report: bool) -> Iterator[None]:
        try:
            yield
        except (Error, ImportError, AttributeError) as error:  # the last two: vLLM has changed
            reason = error if isinstance(error, Error) else f"this vLLM is unlike others: {error!r}"
            if report or not isinstance(error, Error):
                log.warning("kvshm: this model runs uncached: %s", reason)
            if report:
                with contextlib.suppress(Error, AttributeError):  # the log has said it
                    endpoint = self._settings.endpoint(config)
                    self.kvshm_side = UncachedSide(endpoint, str(reason), _recorder())


def _recorder() -> Any:
    with contextlib.suppress(ImportError):
        if _is_supported():
            from kvshm.connector.vllm.stats import Recorder

            return Recorder()
    return None


def _is_supported() -> bool:
    with contextlib.suppress(Error):
        releases.check_version(vllm.__version__)
        return True
    return False


def _transport(kv_transfer_config: Any) -> str:
    return Settings.parse(kv_transfer_config.kv_connector_extra_config).transport


def _log_settings(config: Any, settings: Settings) -> None:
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
