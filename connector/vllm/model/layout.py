"""The KV layout to ask vLLM for. DMA is slow on pieces under 32 KiB, so adjacent layers help."""

from vllm.platforms import current_platform

from kvshm.connector.vllm.compat import manifest, probes

_WHOLE_BLOCKS = 16, 32, 64  # no CUDA kernel takes a part of one of these, yet not the whole


def preferred_layout(vllm_config: manifest.Config) -> str | None:
    """The layout to ask for, or None to leave the choice to vLLM.

    vLLM drops a layout that a backend refuses, but it stops on the conflicts ruled out here.
    """
    if not (current_platform.is_cuda() and probes.knows_block_major_layout()):
        return None
    # MultiConnector fails if its members ask for different ones.
    if _may_split_blocks(vllm_config) or probes.has_other_members(vllm_config):
        return None
    return "BLHNC"


def _may_split_blocks(config: manifest.Config) -> bool:
    """A block with interleaved layers cannot be cut into a kernel's smaller blocks.

    Workers settle the block size, out of this process's sight. It outgrows a kernel's to hold a
    recurrent state, to even out KV dtypes, or to suit a second backend: an indexer's or a draft's.
    """
    model, cache, draft = config.model_config, config.cache_config, config.speculative_config
    return bool(
        not model
        or model.is_hybrid
        or model.use_mla
        or (draft and not _drafts_like_its_target(model, draft))
        or cache.kv_cache_dtype_skip_layers
        or cache.block_size not in _WHOLE_BLOCKS
    )


def _drafts_like_its_target(model: manifest.ModelConfig, draft: manifest.SpeculativeConfig) -> bool:
    """Whether all layers will be one group on one backend.

    False too for speculation without a model: such engines' keys hold the layout that they had.
    """
    if draft.method not in ("draft_model", "eagle", "eagle3", "mtp"):
        return False
    drafter = draft.draft_model_config
    return bool(
        not (drafter.is_hybrid or drafter.use_mla)
        and not (draft.attention_backend or getattr(draft, "kv_cache_dtype", None))
        and not (model.get_sliding_window() or drafter.get_sliding_window())
        and drafter.get_head_size() == model.get_head_size()
    )
