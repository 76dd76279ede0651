"""Everything that differs between the supported vLLM releases."""

import re
from typing import Any

import vllm

from kvshm.shm_layout.errors import Error

OLDEST, NEWEST = (0, 32), (0, 35)


def check_version(version: str = vllm.__version__) -> None:
    found = tuple(int(number) for number in re.findall(r"\d+", version)[:2])
    if not OLDEST <= found <= NEWEST:
        span = " to ".join(f"{major}.{minor}" for major, minor in (OLDEST, NEWEST))
        raise Error(f"kvshm supports vLLM {span}, and this is {version}; install one of those")


check_version()  # at import, ahead of the imports that another release would fail on


def layer_specs(group: Any) -> dict[str, Any]:
    if hasattr(group, "kv_cache_specs"):  # 0.35
        return dict(group.kv_cache_specs)
    spec = group.kv_cache_spec
    by_layer = getattr(spec, "kv_cache_specs", None)
    if by_layer is None:
        return dict.fromkeys(group.layer_names, spec)
    return {name: by_layer[name] for name in group.layer_names if name in by_layer}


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
