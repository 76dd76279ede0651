"""The methods of vLLM's that kvshm wraps, because its connector API has no hook for them.

A wrap goes in only on a release on which kvshm caches, and it changes nothing in an engine that
does not use kvshm. What a wrap asks of a connector passes that connector's guard.
Those that follow the weights are in weights/wraps.py. docs/contributing/vllm-releases.md lists all.
"""

import contextlib
import secrets
from typing import Any

import vllm
from vllm.distributed.kv_transfer.kv_connector.v1 import base

from kvshm.connector.vllm.compat import manifest, releases
from kvshm.connector.vllm.compat.wrapping import (
    find,
    is_ours,
    our_configs,
    ours_in,
    ours_in_worker,
    wrap,
)
from kvshm.connector.vllm.guard import answering

_PROCESS_MARK = f"@{secrets.token_hex(8)}"


def wrap_configuration() -> None:
    """This is for every process of vLLM's. A release that lacks one of these goes without."""
    if not releases.may_cache(vllm.__version__):
        return
    with contextlib.suppress(ImportError, AttributeError):
        multi = find(f"{base.__package__}.multi_connector.MultiConnector")
        wrap(multi, "_get_connector_classes_and_configs", _mark_members)
    with contextlib.suppress(ImportError, AttributeError):
        wrap(find("vllm.renderers.base.BaseRenderer"), "_process_mm_uuids", _mark_media_ids)
    with contextlib.suppress(ImportError, AttributeError):
        wrap(find("vllm.engine.arg_utils.EngineArgs"), "create_engine_config", _mark_node)


def wrap_scheduler() -> None:
    scheduler = find("vllm.v1.core.sched.scheduler.Scheduler")
    for name in "get_kv_connector", "add_request":  # the engine calls the first as it starts
        wrap(scheduler, name, _bind_scheduler)
    wrap(find("vllm.v1.engine.core.EngineCore"), "reset_prefix_cache", _free_blocks_for_reset)


# Configuration


def _mark_node(original: Any, *arguments: Any, **options: Any) -> Any:
    """Keep `--node-rank` and `--nnodes`: vLLM renumbers both in a data-parallel dense engine."""
    config = original(*arguments, **options)
    _keep_node(config)
    return config


@answering()
def _keep_node(config: manifest.Config) -> None:
    transfer, parallel = config.kv_transfer_config, config.parallel_config
    if our_configs(transfer):
        transfer.kvshm_node = parallel.node_rank, parallel.nnodes  # type: ignore[attr-defined]


def _mark_members(original: Any, *arguments: Any, **options: Any) -> Any:
    """Tell kvshm that it has company: MultiConnector shows each member only its own settings."""
    members = original(*arguments, **options)
    _mark_ours(members, *arguments[1:], **options)
    return members


@answering()
def _mark_ours(members: Any, vllm_config: manifest.Config) -> None:
    node = getattr(vllm_config.kv_transfer_config, "kvshm_node", None)
    for connector_class, config in members:
        if is_ours(connector_class):
            config.kv_transfer_config.kvshm_is_member = True
            config.kv_transfer_config.kvshm_node = node


def _mark_media_ids(
    original: Any, renderer: manifest.Renderer, *arguments: Any, **options: Any
) -> Any:
    """Make a client's id for an image differ in each process.

    vLLM may hash such an id into what looks like a digest of the content, and another client of
    another engine may use the same id for another image.
    """
    ids = original(renderer, *arguments, **options)
    return _marked(ids, renderer) or ids


@answering()
def _marked(ids: Any, renderer: manifest.Renderer) -> dict[str, list[str | None]] | None:
    if not our_configs(renderer.config.kv_transfer_config):
        return None
    if renderer.config.ec_transfer_config:  # remote encoders must see the same ids
        return None
    return {
        modality: [None if name is None else name + _PROCESS_MARK for name in given]
        for modality, given in ids.items()
    }


# The scheduler


def _bind_scheduler(
    original: Any, scheduler: manifest.Scheduler, *arguments: Any, **options: Any
) -> Any:
    """Show the connector vLLM's scheduler, which no hook passes, before any request comes."""
    _bind_ours(scheduler)
    return original(scheduler, *arguments, **options)


@answering()
def _bind_ours(scheduler: manifest.Scheduler) -> None:
    for connector in ours_in(scheduler.connector):
        connector.bind_kv_cache_manager(scheduler.kv_cache_manager)  # vLLM does so from 0.30
        connector.bind_scheduler(scheduler)


def _free_blocks_for_reset(
    original: Any, core: manifest.EngineCore, *arguments: Any, **options: Any
) -> Any:
    """End kvshm's jobs before a reset, since vLLM resets only a pool whose blocks are all free."""
    connectors = _ours_in_core(core)
    if not connectors:
        return original(core, *arguments, **options)
    preempts = arguments[0] if arguments else options.get("reset_running_requests")
    _end_jobs(core, connectors, bool(preempts))
    is_emptied = original(core, *arguments, **options)
    if is_emptied:
        for connector in connectors:
            connector.on_prefix_cache_emptied()
    return is_emptied


@answering(list)
def _ours_in_core(core: manifest.EngineCore) -> list[Any]:
    return ours_in(getattr(core.scheduler, "connector", None))


@answering()
def _end_jobs(core: manifest.EngineCore, connectors: list[Any], preempts: bool) -> None:
    if core.scheduler.running and not preempts:
        return  # the reset fails, whatever kvshm does
    by_rank = core.model_executor.collective_rpc(settle_jobs)
    for connector, reports in zip(connectors, zip(*by_rank, strict=True), strict=True):
        connector.free_blocks_for_reset(reports)


# A worker


def settle_jobs(worker: Any) -> list[Any]:
    return [connector.settle_jobs() for connector in ours_in_worker()]
