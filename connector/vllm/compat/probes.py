"""Questions about vLLM whose answers lie in different places from one release to the next.

A feature is found by looking for it, as a source build has no version to go by. Importing this
module needs nothing but the connector's base class, so that any release can start.
"""

import importlib
import importlib.util
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1 import base

from kvshm.connector.vllm.compat import manifest
from kvshm.shm_layout.errors import Error


class _Absent:
    """Stands in for a base class that the release lacks."""


SupportsHMA: Any = getattr(base, "SupportsHMA", _Absent)
WorkerMetadata: Any = getattr(base, "KVConnectorWorkerMetadata", _Absent)
HOST_SOURCE = base.CacheHitSource.HOST if hasattr(base, "CacheHitSource") else None  # 0.32
# From 0.30 a worker can fail a request's load. Before, it names blocks, which vLLM then reuses.
FAILS_LOADS_BY_REQUEST = hasattr(base, "KVConnectorTransferResults")
WAITS_FOR_HELD_BLOCKS = hasattr(base.KVConnectorBase_V1, "has_pending_block_frees")  # 0.30


# Configuration


def kv_cache_access(exports: bool) -> Any:
    from vllm.config.kv_transfer import KVCacheAccess  # 0.34, the first to ask

    return KVCacheAccess.LEGACY_IPC if exports else KVCacheAccess.IN_PROCESS


def knows_block_major_layout() -> bool:
    return _has("vllm.v1.kv_cache_layout")  # 0.29


def has_fixed_hash_seed() -> bool:
    from vllm.v1.core import kv_cache_utils

    return hasattr(kv_cache_utils, "DEFAULT_NONE_HASH_SEED")  # 0.29


def has_other_members(config: manifest.Config) -> bool:
    """Whether kvshm is one of several connectors in a MultiConnector."""
    return getattr(config.kv_transfer_config, "kvshm_is_member", False)


def needs_routes_of_a_hit(config: manifest.Config) -> bool:
    """Whether vLLM returns routed experts, and raises on a hit whose routes it has not kept."""
    if not getattr(getattr(config, "aux_output_config", None), "enabled", False):  # 0.31
        return False
    from vllm.distributed.aux_output_connector.connector import AuxOutputSchedulerConnector

    return not hasattr(AuxOutputSchedulerConnector, "cap_external_hit")  # 0.33


def hashed_lookahead(config: manifest.Config) -> int:
    """How many later tokens a block's hash covers. On 0.33 that is 0 beside any connector."""
    return getattr(config, "num_hash_lookahead_tokens", 0)


def drafter_reads_ahead(config: manifest.Config) -> bool | None:
    """Whether the drafter declares that its KV depends on later tokens. None if it cannot say."""
    speculator = getattr(config.speculative_config, "speculator_config", None)  # 0.34
    return getattr(speculator, "draft_kv_depends_on_lookahead", None)  # 0.35


def longest_drafted(config: manifest.Config) -> int | None:
    """The length above which the V1 runner, gone in 0.34, skips the drafter for a whole step."""
    if getattr(config, "use_v2_model_runner", True) or not _has("vllm.v1.worker.gpu_model_runner"):
        return None
    draft = config.speculative_config
    lengths = config.model_config.max_model_len, draft.draft_model_config.max_model_len
    return int(min(lengths) - draft.num_speculative_tokens)


# Cache groups


def layer_specs(group: Any) -> dict[str, Any]:
    if hasattr(group, "kv_cache_specs"):  # 0.35
        return dict(group.kv_cache_specs)
    spec = group.kv_cache_spec
    by_layer = getattr(spec, "kv_cache_specs", None)
    if by_layer is None:
        return dict.fromkeys(group.layer_names, spec)
    return {name: by_layer[name] for name in group.layer_names if name in by_layer}


def longest_request_blocks(config: manifest.Config, group: Any) -> int:
    if hasattr(group, "max_allocated_blocks_per_request"):  # 0.35
        return int(group.max_allocated_blocks_per_request(config))
    spec = group.kv_cache_spec
    return int(-(-spec.max_memory_usage_bytes(config) // spec.page_size_bytes))


def restored_groups(kv_cache_config: manifest.KVCacheConfig) -> tuple[int, ...]:
    """The groups that vLLM expects a connector to restore. It fills the others itself."""
    groups = kv_cache_config.kv_cache_groups
    if not FAILS_LOADS_BY_REQUEST:
        if len(groups) > 1 or kv_cache_config.has_mamba_layers:
            raise Error("recurrent state and several cache groups need vLLM 0.30 or later")
        return tuple(range(len(groups)))
    numbers = tuple(kv_cache_config.prefix_cacheable_group_ids)
    for number, group in enumerate(groups):
        is_restored = number in numbers
        if (
            group.host_resident
            or getattr(group, "kv_cache_spec", group).prefix_cacheable != is_restored
            or (is_restored and not all(s.has_layer_views for s in layer_specs(group).values()))
        ):
            raise Error(
                "one of its cache groups is of a kind that vLLM does not let a connector restore"
            )
    return numbers


def replays_after_a_hit(group: Any) -> bool:
    """Whether vLLM computes this group's window again after a hit, so that it needs no load."""
    return bool(getattr(getattr(group, "kv_cache_spec", group), "prefix_replay_tokens", 0))  # 0.31


def named_replicas(kv_cache_config: manifest.KVCacheConfig) -> int:
    """How many ranks vLLM itself says hold the same KV."""
    return getattr(kv_cache_config, "kv_tp_replicas", 1)  # 0.31, and only for MLA


def keeps_boundary_states(mamba_manager: Any) -> bool:
    """Whether vLLM keeps a recurrent layer's state at the edges of blocks."""
    if hasattr(mamba_manager, "prefix_caching"):  # 0.35
        return bool(mamba_manager.prefix_caching)
    return bool(mamba_manager.mamba_cache_mode == "align" and mamba_manager.enable_caching)


def copies_states_after_sampling(mamba_manager: manifest.MambaManager) -> bool:
    """Whether this is a release whose treatment of drafts' states the simulation follows."""
    return hasattr(mamba_manager, "prefix_caching")  # 0.35


def backs_only_a_tail(manager: manifest.GroupManager) -> bool:
    """Whether vLLM gives a window blocks only near the end of each step."""
    return type(manager).__name__ == "DFlashSlidingWindowManager"  # 0.35


def rows_per_block(shape: tuple[int, ...], spec: Any, num_blocks: int) -> int | None:
    """How many of a layer's kernel blocks make one of the scheduler's. None if it is not paged."""
    if hasattr(spec, "num_states"):  # 0.29: always [block, head, token, data]
        whole, part = (spec.num_states, shape[2]) if len(shape) == 4 else (0, 1)
    else:  # each backend has a shape of its own, and a few put K and V before the block
        whole, part = (shape[0], num_blocks) if len(shape) >= 3 else (0, 1)
    return whole // part if whole and not whole % part else None


def attends_to_its_future(layer: Any) -> bool:
    """Whether a prompt's tokens see later ones, so that no prefix has KV of its own."""
    from vllm.model_executor.layers.attention import PrefillPrefixLMAttention  # workers only

    return isinstance(layer, PrefillPrefixLMAttention)


# Requests and steps


def skips_reading(request: manifest.Request) -> bool:
    """Whether the request needs every token computed, as for the logprobs of its prompt."""
    if hasattr(request, "skip_reading_external_kv"):  # 0.34
        return bool(request.skip_reading_external_kv)
    return bool(request.skip_reading_prefix_cache)  # type: ignore[attr-defined]


def may_wait(request: manifest.Request) -> bool:
    """Whether a request may be told to wait for its lookup.

    0.26 fails if a preempted request ends, by a step still in flight, while it is set aside.
    """
    return hasattr(request, "num_stale_output_tokens") or not request.num_in_flight_tokens


def free_seats(scheduler: manifest.Scheduler) -> int:
    """How many more requests vLLM would run at once. A stream keeps its seat while it waits."""
    seats: Any = getattr(scheduler, "max_num_active_reqs", scheduler.max_num_running_reqs)  # 0.31
    return int(seats - len(scheduler.running) - scheduler.num_waiting_for_streaming_input)


def loads_ahead(scheduler: manifest.Scheduler) -> bool:
    """Whether the user has set a limit of loads, up to which vLLM starts them with no seat free."""
    return bool(getattr(scheduler.scheduler_config, "max_num_inflight_kv_loads", None))  # 0.34


def blocks_to_finish_prompts(scheduler: manifest.Scheduler) -> int:
    """What the requests that are loading, or are in mid-prompt, have yet to allocate."""
    return int(scheduler._inflight_prefill_reserved_blocks())


def next_to_preempt(scheduler: manifest.Scheduler) -> Any:
    if scheduler.policy.name == "PRIORITY":
        return max(scheduler.running, key=lambda each: (each.priority, each.arrival_time))
    return scheduler.running[-1]


def handed_off_states(output: manifest.SchedulerOutput) -> dict[str, list[tuple[int, int, int]]]:
    """By request: the group, the block and the position of each recurrent state of a step."""
    state = getattr(output, "kv_connector_block_state", None)  # 0.29
    return state.boundary_state_offloads if state else {}


def detached_checkpoints(output: manifest.SchedulerOutput) -> dict[str, list[tuple[int, int]]]:
    """By request: each recurrent state that a step keeps in a block outside the request's table.

    It is given by how many of the step's tokens come before it, and by its block.
    """
    found: dict[str, list[tuple[int, int]]] = {}
    for by_request in (getattr(output, "mamba_prefill_checkpoints", None) or {}).values():  # 0.36
        for request_id, checkpoint in by_request.items():
            found.setdefault(request_id, []).append(checkpoint)
    return found


def block_copies(output: manifest.SchedulerOutput) -> list[Any]:
    """The blocks that a step fills from others before it computes, as after a hit in mid-block."""
    return getattr(output, "kv_cache_block_copies", None) or []  # 0.29


def hashed_beside_tokens(
    pool: manifest.BlockPool, request: manifest.Request, starts: range
) -> dict[str, Any]:
    """The fields of a KV event from which a router can hash the blocks that start so."""
    from vllm.v1.core import kv_cache_utils as utils

    generate = getattr(pool, "generate_event_extra_keys", utils.generate_block_hash_extra_keys)
    keys = [generate(request, start, start + starts.step, 0)[0] for start in starts]
    fields = {"extra_keys": getattr(utils, "to_event_extra_keys", list)(keys)}
    if getattr(pool, "num_hash_lookahead_tokens", 0):  # 0.33
        ahead = (pool.get_lookahead_token_ids(request, start + starts.step) for start in starts)
        fields["lookahead_token_ids"] = list(ahead)
    return fields


def transfer_results(finished: set[str], failed: set[str]) -> Any:
    return base.KVConnectorTransferResults(finished_recving=finished, failed_recving=failed)


def restart(scheduler: manifest.Scheduler, request: manifest.Request) -> None:
    """Take the blocks from a request that waits on a load or has just had one.

    vLLM then admits it afresh, as after a failed load, once every rank has reported.
    """
    scheduler.kv_cache_manager.free(request)
    if request.is_finished():
        return
    request.num_computed_tokens = 0
    scheduler._inflight_prefills.discard(request)  # else it would reserve blocks against itself
    if hasattr(scheduler, "_refresh_queued_workload"):
        scheduler._refresh_queued_workload(request)
    if request.status.name == "WAITING_FOR_REMOTE_KVS":
        scheduler.failed_recving_kv_req_ids.add(request.request_id)


def _has(module: str) -> bool:
    return importlib.util.find_spec(module) is not None
