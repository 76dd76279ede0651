"""The methods of vLLM's that kvshm wraps to follow weights and adapters.

Every call from an engine to its workers passes its executor, where even a sent function is seen.
After any call that is not harmless the engine asks its ranks what they hold now, so the scheduler's
side knows before it plans another step. The worker's own methods are wrapped as well, since a
worker's extension or the engine's own process may call them directly.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import vllm

from kvshm.connector.vllm.compat import manifest, patches, releases
from kvshm.connector.vllm.compat.wrapping import find, our_configs, ours_in, ours_in_worker, wrap
from kvshm.connector.vllm.guard import answering
from kvshm.connector.vllm.weights.calls import EFFECTS, Effect, effect_of

_on_model_built: Callable[[Any], None] | None = None  # for this process's worker, if it has kvshm


def wrap_loading() -> None:
    """This is for every process of vLLM's, as a worker loads its model before its connector."""
    if releases.may_cache(vllm.__version__):
        with contextlib.suppress(ImportError, AttributeError):
            wrap(find("vllm.v1.worker.worker_base.WorkerWrapperBase"), "init_device", _init_device)


def wrap_engine() -> None:
    # The engine calls this as it starts, with the connector that its scheduler has made.
    wrap(find("vllm.v1.executor.abstract.Executor"), "init_kv_output_aggregator", _bind_executor)
    wrap(find("vllm.v1.engine.core.EngineCore"), "reset_prefix_cache", _look_before_reset)


def wrap_worker(config: manifest.Config) -> None:
    name = config.parallel_config.worker_cls
    wrap_worker_class(find("vllm.v1.worker.gpu_worker.Worker" if name == "auto" else name))
    if config.lora_config:
        wrap_adapter_manager(find("vllm.lora.worker_manager.LRUCacheWorkerLoRAManager"))


def wrap_worker_class(worker: type) -> None:
    for method, effect in EFFECTS.items():
        if effect not in (Effect.HARMLESS, Effect.LOADS_ADAPTER) and hasattr(worker, method):
            wrap(worker, method, _announcing(method))


def wrap_adapter_manager(manager: type) -> None:
    wrap(manager, "_load_adapter", _announce_adapter)


# Loading


def _init_device(original: Any, wrapper: Any, *arguments: Any, **options: Any) -> Any:
    _prepare_for_model(wrapper)
    return original(wrapper, *arguments, **options)


@answering()
def _prepare_for_model(wrapper: Any) -> None:
    global _on_model_built
    _on_model_built, config = None, wrapper.vllm_config
    if not (extra_configs := our_configs(config.kv_transfer_config)):
        return
    from vllm.model_executor.model_loader import utils

    from kvshm.connector.vllm.keys.identity import is_known_by_content
    from kvshm.connector.vllm.settings import Settings
    from kvshm.connector.vllm.weights import layers
    from kvshm.shm_layout.errors import Error

    with contextlib.suppress(Error):  # a bad setting, which the connector will report
        chosen = [Settings.parse(each).weights for each in extra_configs]
        digests = any(is_known_by_content(config, weights) for weights in chosen)
        _on_model_built = functools.partial(layers.watch, digests_drops=digests)
        wrap(utils, "record_metadata_for_reloading", _model_built)  # called for each new model


def _model_built(original: Any, model: Any) -> Any:
    if _on_model_built:
        answering()(lambda: _on_model_built(model))()
    return original(model)


# The engine


def _bind_executor(original: Any, executor: Any, connector: Any) -> Any:
    watch_calls(executor, connector)
    return original(executor, connector)


def watch_calls(executor: Any, connector: Any) -> None:
    """Have this one executor tell kvshm of its calls, if its engine has kvshm."""
    if connectors := ours_in(connector):
        answering()(executor.collective_rpc)(_news_after, args=("on_engine_started",))
        executor.collective_rpc = _WatchedCalls(executor.collective_rpc, connectors)


class _WatchedCalls:
    """Takes the place of an executor's `collective_rpc`."""

    def __init__(self, send: Any, connectors: list[Any]) -> None:
        self._send, self._connectors = send, connectors
        self._unknown_methods: set[str] = set()  # that have been called on an untested release

    def __call__(self, method: Any, *arguments: Any, **options: Any) -> Any:
        effect = EFFECTS.get(method) if isinstance(method, str) else None
        if effect is Effect.HARMLESS or method is patches.settle_jobs:
            return self._send(method, *arguments, **options)
        is_unknown = effect is None  # a worker sees for itself only the classified methods
        if is_unknown:
            if isinstance(method, str) and releases.is_limited(vllm.__version__):
                self._end_caching_if_repeated(method)
            self.ask_ranks("before_call", Effect.ANYTHING)
        try:
            return self._send(method, *arguments, **options)
        finally:
            if is_unknown:
                self.ask_ranks("after_call", Effect.ANYTHING, True)
            else:
                self.ask_ranks()

    def ask_ranks(self, hook: str = "", *arguments: Any) -> None:
        """Run a hook of each rank's connectors, and give the scheduler's side their news."""
        ask = functools.cache(lambda: self._send(_news_after, args=(hook, *arguments)))

        def news_for(number: int) -> list[Any]:
            return [of_rank[number] for of_rank in ask()]

        for number, connector in enumerate(self._connectors):
            connector.learn_from_ranks(functools.partial(news_for, number))

    def _end_caching_if_repeated(self, method: str) -> None:
        """A new release may call a new method all the time, and each call would cost a digest."""
        from kvshm.connector.vllm.model import untested

        if method in self._unknown_methods:
            for connector in self._connectors:
                answering()(connector.give_up)(untested.refusal(f"while it calls {method!r}"))
        self._unknown_methods.add(method)


def _look_before_reset(
    original: Any, core: manifest.EngineCore, *arguments: Any, **options: Any
) -> Any:
    resets_connector = arguments[1] if len(arguments) > 1 else options.get("reset_connector")
    if resets_connector and isinstance(calls := core.model_executor.collective_rpc, _WatchedCalls):
        calls.ask_ranks("look_again")
    return original(core, *arguments, **options)


# A worker


def _news_after(worker: Any, hook: str, *arguments: Any) -> list[Any]:
    connectors = ours_in_worker()
    for connector in connectors if hook else ():
        getattr(connector, hook)(worker, *arguments)
    return [connector.take_news() for connector in connectors]


@functools.cache
def _announcing(method: str) -> Callable[..., Any]:
    def announce(original: Any, worker: Any, *arguments: Any, **options: Any) -> Any:
        connectors, has_succeeded = ours_in_worker(), False
        if not connectors:
            return original(worker, *arguments, **options)
        effect = effect_of(method, arguments, options)
        for connector in connectors:
            connector.before_call(worker, effect)
        try:
            result = original(worker, *arguments, **options)
            has_succeeded = True
            return result
        finally:  # a call that raises may have changed some weights
            for connector in connectors:
                connector.after_call(worker, effect, has_succeeded)

    return announce


def _announce_adapter(original: Any, manager: Any, lora_request: manifest.LoRARequest) -> Any:
    connectors = ours_in_worker()
    for connector in connectors:
        connector.before_adapter_loads(lora_request)
    loaded = original(manager, lora_request)  # if this raises, vLLM keeps the adapter that it had
    for connector in connectors:
        connector.after_adapter_loads(lora_request)
    return loaded
