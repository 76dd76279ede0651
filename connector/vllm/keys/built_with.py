"""What a model was built with, where its keyed fields no longer show that, or never did."""

from collections.abc import Mapping

from kvshm.connector.vllm.compat import manifest

_LLAMA4_TUNES_ABOVE_TOKENS = 32768


def length_before_fitting(model: manifest.ModelConfig) -> int | None:
    """`--max-model-len -1` lowers the length after the model was built, where that shapes KV."""
    if model.original_max_model_len != -1:
        return None
    rope = getattr(model.hf_text_config, "rope_parameters", None) or {}
    ropes = [rope, *(by_layer for by_layer in rope.values() if isinstance(by_layer, Mapping))]
    # The lengths above which the model is built otherwise.
    edges = [_LLAMA4_TUNES_ABOVE_TOKENS] if _is_llama4(model) else []
    for rope in ropes:
        if rope.get("rope_type") in ("longrope", "dynamic"):
            edges.append(rope.get("original_max_position_embeddings", model.max_model_len))
    built_tokens: int = model.get_and_verify_max_len(-1) if edges else 0
    return built_tokens if any(model.max_model_len <= x < built_tokens for x in edges) else None


def temperature_tuning(model: manifest.ModelConfig) -> object:
    """Llama 4 takes this setting of its attention from among those of sampling."""
    if not _is_llama4(model):
        return None
    in_its_own_files = model.generation_config in ("auto", "vllm")
    settings = {} if in_its_own_files else model.try_get_generation_config()
    return (settings | model.override_generation_config).get("attn_temperature_tuning")


def _is_llama4(model: manifest.ModelConfig) -> bool:
    return bool(model.hf_text_config.model_type.startswith("llama4"))
