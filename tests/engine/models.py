"""Tiny models with random weights. Dummy weights would not notice wrong KV; these do."""

import json
import re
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
    "one_kv_head": {"model_type": "llama", "head_dim": 64, "num_key_value_heads": 1},
    "window_only": {"model_type": "mistral", "head_dim": 64, "sliding_window": 200},
    "experts": {"model_type": "qwen3_moe", "head_dim": 64, "num_experts": 4, **_EXPERTS},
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
LORA = {"enable_lora": True, "max_lora_rank": 8, "dtype": "bfloat16"}  # for `write_adapter`
IMAGE_TOKEN = 2  # in no test prompt
LLAMA_TOKEN_BYTES = 2 * 2 * 2 * 64 * 4  # layers, K and V, heads, head size, float32


def write_model(name, folder, seed=0):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(seed)
    config = AutoConfig.for_model(**_BASE | _MODELS[name])
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def write_eagle(target, folder):
    """An EAGLE drafter for "llama": its first layer, fed mostly by the next token's embedding."""
    import torch
    from safetensors.torch import load_file, save_file

    folder, size = Path(folder), _BASE["hidden_size"]
    folder.mkdir()
    weights = {
        name.removeprefix("model."): tensor
        for name, tensor in load_file(Path(target, "model.safetensors")).items()
        if ".layers.0." in name and "input_layernorm" not in name
    }
    weights["fc.weight"] = torch.cat([torch.eye(size), 0.01 * torch.eye(size)], dim=1)
    save_file(weights, folder / "model.safetensors")
    config = json.loads(Path(target, "config.json").read_text()) | {"num_hidden_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def write_deltanet_with_mtp(folder):
    """Qwen3-Next with one MTP module: its attention layer, fed mostly by the next embedding."""
    import torch
    from safetensors.torch import load, save_file

    path, size = (
        Path(write_model("gated_deltanet", folder), "model.safetensors"),
        _BASE["hidden_size"],
    )
    weights = load(path.read_bytes())
    weights |= {
        name.replace("model.layers.1.", "mtp.layers.0."): tensor.clone()
        for name, tensor in weights.items()
        if name.startswith("model.layers.1.")
    }
    for norm in "norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding":
        weights[f"mtp.{norm}.weight"] = torch.zeros(size)  # this model adds 1 to a norm's weight
    weights["mtp.fc.weight"] = torch.cat([torch.eye(size), 0.01 * torch.eye(size)], dim=1)
    save_file(weights, path)
    config = json.loads(path.with_name("config.json").read_text())
    path.with_name("config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))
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


def write_vision_model(folder):
    """LLaVA over "llama". An image is 16 tokens."""
    import tokenizers
    import torch
    import transformers as t
    from safetensors.torch import load, save_file

    words = {f"w{n}": n for n in range(_BASE["vocab_size"]) if n != IMAGE_TOKEN}
    vocabulary = tokenizers.Tokenizer(
        tokenizers.models.WordLevel(words | {"<image>": IMAGE_TOKEN}, unk_token="w0")
    )
    vocabulary.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    t.LlavaProcessor(
        t.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32),
        t.PreTrainedTokenizerFast(tokenizer_object=vocabulary, extra_special_tokens=["<image>"]),
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    ).save_pretrained(folder)
    torch.manual_seed(0)
    vision = {"hidden_size": 64, "intermediate_size": 64, "image_size": 32, "patch_size": 8}
    config = t.LlavaConfig(
        vision_config=t.CLIPVisionConfig(num_hidden_layers=2, num_attention_heads=1, **vision),
        text_config=t.AutoConfig.for_model(**_BASE | _MODELS["llama"]),
        image_token_index=IMAGE_TOKEN,
        image_seq_length=16,
    )
    t.LlavaForConditionalGeneration(config).save_pretrained(folder)
    # vLLM expects the vision tower's names as published checkpoints have them.
    weights = Path(folder, "model.safetensors")
    renamed = {
        re.sub(r"^vision_tower\.(?!vision_model)", "vision_tower.vision_model.", name): tensor
        for name, tensor in load(weights.read_bytes()).items()
    }
    save_file(renamed, weights)
    return str(folder)
