"""vLLM's own reset, pause, sleep and reload, around a simulated engine."""

import inspect
from unittest import mock

from tests.simulation.ranks import Rank  # isort: skip (it sets vLLM's environment)

from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.v1.engine import core

from kvshm.connector.vllm.weights import wraps


class Executor:
    is_sleeping = False

    def __init__(self, engine):
        self._engine = engine

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None):
        if isinstance(method, str):
            method = getattr(Rank, method, lambda *_, **__: None)
        return self.on_each_rank(lambda rank: method(rank, *args, **kwargs or {}))

    def on_each_rank(self, function):
        """As the engine's own process might, with no call through the executor."""
        results = []
        for rank in self._engine.ranks:
            with mock.patch.object(kv_transfer_state, "_KV_CONNECTOR_AGENT", rank.connector):
                results.append(function(rank))
        self._engine.note_weights()
        return results

    def sleep(self, level):
        self.collective_rpc("sleep", kwargs={"level": level})
        self._engine.poison_all()

    def discard(self, tags):
        self.collective_rpc("discard", kwargs={"tags": tags})
        self._engine.poison_all()

    def wake_up(self, tags):
        self.collective_rpc("wake_up", kwargs={"tags": tags})


class Core(core.EngineCore):
    batch_queue = None

    def __init__(self, engine):
        self._engine, self.scheduler = engine, engine.scheduler
        self.vllm_config, self.model_executor = engine.config, Executor(engine)
        wraps.watch_calls(self.model_executor, self.scheduler.connector)
        if hasattr(core, "CheckpointState"):
            self._checkpoint_state = core.CheckpointState.RUNNING

    def step_fn(self):
        self._engine.step()
        return {}, True

    def nap(self, rng, level=1):
        """Sleep and wake."""
        options = {"mode": rng.choice(["abort", "keep"])}
        if "reset_connector" in inspect.signature(self.sleep).parameters:
            # Without the reset vLLM steps until every job has ended, which a stall would prevent.
            options["reset_connector"] = self._engine.busy or rng.random() < 0.5
        try:
            self.sleep(level, **options)
        except RuntimeError:
            self.resume_scheduler()
            raise
        self.wake_up()
        return True

    def call(self, method, *arguments):
        return self.model_executor.collective_rpc(method, args=arguments)

    def reload_weights(self, weights):
        self.call("reload_weights", weights)

    def _absent(self, *_, **__):
        """Drafts, media caches, memory pools and peers."""

    post_step = reset_mm_cache = reset_encoder_cache = _absent
    _set_kv_cache_reclaimable = _set_kv_connector_handshake_metadata = _absent
