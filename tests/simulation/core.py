"""vLLM's own reset, pause, sleep and reload, around a simulated engine."""

import contextlib
import inspect
from unittest import mock

from tests.simulation.adapters import adapter  # isort: skip (it sets vLLM's environment)

from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.v1.engine import core
from vllm.v1.worker.gpu_worker import Worker


class Executor:
    is_sleeping = False

    def __init__(self, engine):
        self._engine = engine

    def collective_rpc(self, method, *_, **__):
        results = []
        for connector in self._engine.workers:
            with mock.patch.object(kv_transfer_state, "_KV_CONNECTOR_AGENT", connector):
                results.append(method(None) if callable(method) else None)
        return results

    def sleep(self, level):
        for worker in self._engine.workers:
            adapter.sleep(worker)
        self._engine.poison_all()

    discard = sleep

    def wake_up(self, tags):
        for worker in self._engine.workers:
            adapter.wake_up(worker)


class Core(core.EngineCore):
    batch_queue = None

    def __init__(self, engine):
        self._engine, self.scheduler = engine, engine.scheduler
        self.vllm_config, self.model_executor = engine.config, Executor(engine)
        if hasattr(core, "CheckpointState"):
            self._checkpoint_state = core.CheckpointState.RUNNING

    def step_fn(self):
        self._engine.step()
        return {}, True

    def nap(self, rng):
        """Sleep and wake."""
        options = {"mode": rng.choice(["abort", "keep"])}
        if "reset_connector" in inspect.signature(self.sleep).parameters:
            # Without the reset vLLM steps until every job has ended, which a stall would prevent.
            options["reset_connector"] = self._engine.busy or rng.random() < 0.5
        try:
            self.sleep(1, **options)
        except RuntimeError:
            self.resume_scheduler()
            raise
        self.wake_up()
        return True

    def reload_weights(self):
        self._engine.updates += 1
        worker = mock.Mock(vllm_config=self.vllm_config)
        worker.model_runner.extensible_kv_cache = None
        setter = f"{Worker.__module__}.set_current_vllm_config"
        with mock.patch(setter, contextlib.nullcontext, create=True):
            self.model_executor.collective_rpc(lambda _: Worker.reload_weights(worker))

    def _absent(self, *_, **__):
        """Drafts, media caches, memory pools and peers."""

    post_step = reset_mm_cache = reset_encoder_cache = _absent
    _set_kv_cache_reclaimable = _set_kv_connector_handshake_metadata = _absent
