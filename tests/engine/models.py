"""Tiny models with random weights. Dummy weights would not notice wrong KV; these do."""

import json
from pathlib import Path

_BASE = {
    "vocab_size": 1024,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "initializer_range": 0.2,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
_MODELS = {
    "llama": {"model_type": "llama", "head_dim": 64},
    "sliding_window": {
        "model_type": "gemma3_text",
        "layer_types": ["sliding_attention", "full_attention"],
        "head_dim": 64,
        "query_pre_attn_scalar": 64,
        "sliding_window": 128,
    },
    "gated_deltanet": {
        "model_type": "qwen3_next",
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 64,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
        "num_experts": 4,
        "shared_expert_intermediate_size": 64,
        **_EXPERTS,
    },
    "mamba2": {
        "model_type": "granitemoehybrid",
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": 256,
        "mamba_n_heads": 4,
        "mamba_d_head": 64,
        "mamba_d_state": 16,
        "mamba_chunk_size": 64,
        "position_embedding_type": "nope",
        "attention_multiplier": 0.125,
    },
    "mla": {
        "model_type": "deepseek_v2",
        "kv_lora_rank": 512,
        "q_lora_rank": None,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "first_k_dense_replace": 2,
        "n_routed_experts": 4,
        **_EXPERTS,
    },
}
LLAMA_TOKEN_BYTES = 2 * 2 * 2 * 64 * 4  # layers, K and V, heads, head size, float32


def write_model(name, folder, seed=0):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(seed)
    config = AutoConfig.for_model(**_BASE | _MODELS[name])
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def write_adapter(folder, seed=0):
    """A LoRA adapter for "llama" that changes its keys and values."""
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(seed)
    folder, targets, rank = Path(folder), ["k_proj", "v_proj"], 8
    folder.mkdir(exist_ok=True)
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.{target}.lora_{half}.weight": (
            torch.randn(shape) * 0.2
        )
        for layer in range(_BASE["num_hidden_layers"])
        for target in targets
        for half, shape in [("A", (rank, 128)), ("B", (128, rank))]
    }
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)
