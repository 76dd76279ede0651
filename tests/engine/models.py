"""Tiny models with random weights. Dummy weights would not notice wrong KV; these do."""

import torch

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
_MODELS = {
    "llama": {"model_type": "llama", "head_dim": 64},
}


def write_model(name, folder, seed=0):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(seed)
    config = AutoConfig.for_model(**_BASE | _MODELS[name])
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)
