"""Everything that differs between the supported vLLM releases."""

from typing import Any

import vllm

from kvshm.connector.vllm.releases import check_version

check_version(vllm.__version__)  # ahead of the imports that another release would fail on


def layer_specs(group: Any) -> dict[str, Any]:
    if hasattr(group, "kv_cache_specs"):  # 0.35
        return dict(group.kv_cache_specs)
    spec = group.kv_cache_spec
    by_layer = getattr(spec, "kv_cache_specs", None)
    if by_layer is None:
        return dict.fromkeys(group.layer_names, spec)
    return {name: by_layer[name] for name in group.layer_names if name in by_layer}


def longest_request_blocks(config: Any, group: Any) -> int:
    if hasattr(group, "max_allocated_blocks_per_request"):  # 0.35
        return int(group.max_allocated_blocks_per_request(config))
    spec = group.kv_cache_spec
    return int(-(-spec.max_memory_usage_bytes(config) // spec.page_size_bytes))


def replays_prefix(group: Any) -> bool:
    return bool(getattr(group, "kv_cache_spec", group).prefix_replay_tokens)


def keeps_boundary_states(mamba_manager: Any) -> bool:
    if hasattr(mamba_manager, "prefix_caching"):  # 0.35
        return bool(mamba_manager.prefix_caching)
    return bool(mamba_manager.mamba_cache_mode == "align" and mamba_manager.enable_caching)


def skips_reading(request: Any) -> bool:
    if hasattr(request, "skip_reading_external_kv"):  # 0.35
        return bool(request.skip_reading_external_kv)
    return bool(request.skip_reading_prefix_cache)


def kv_cache_access(exports: bool) -> Any:
    from vllm.config.kv_transfer import KVCacheAccess  # 0.35, the only caller

    return KVCacheAccess.LEGACY_IPC if exports else KVCacheAccess.IN_PROCESS
