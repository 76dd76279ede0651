"""The KV layout to ask vLLM for. DMA is slow on pieces under 32 KiB, so adjacent layers help."""

from typing import Any

from vllm.platforms import current_platform

from kvshm.connector.vllm import compat

_WHOLE_BLOCKS = 16, 32, 64  # no CUDA kernel takes a part of one of these, yet not the whole


def preferred_layout(vllm_config: Any) -> str | None:
    """vLLM drops a layout that a backend refuses, but stops on the conflicts ruled out here."""
    if not (current_platform.is_cuda() and compat.knows_block_major_layout()):
        return None
    # MultiConnector fails if its members ask for different ones.
    if _may_split_blocks(vllm_config) or compat.has_other_members(vllm_config):
        return None
    return "BLHNC"


def _may_split_blocks(config: Any) -> bool:
    """A block with interleaved layers cannot be cut into a kernel's smaller blocks.

    Workers settle the block size, out of this process's sight. It outgrows a kernel's to hold a
    recurrent state, to even out KV dtypes, or to suit a second backend: an indexer's or a draft's.
    """
    model, cache = config.model_config, config.cache_config
    return bool(
        not model
        or model.is_hybrid
        or model.use_mla
        or config.speculative_config
        or cache.kv_cache_dtype_skip_layers
        or cache.block_size not in _WHOLE_BLOCKS
    )
