"""The set-ups whose objects and keys are kept here. Changing one would orphan what it wrote."""

import os
from pathlib import Path

from tests.engine import inside
from tests.engine.harness import ENGINE_OPTIONS, connector

FOLDER = Path(__file__).parent
TRANSFORMERS = "5.19.0"  # it fills in a model's configuration, all of which is in the key
PROMPT = [3 + (n * n + n // 7) % 125 for n in range(530)]
HIT_TOKENS = 512

ALIGNED = {"enable_prefix_caching": True, "mamba_cache_mode": "align"}
ADAPTER = {"lora_name": "tuned", "lora_int_id": 1, "lora_path": "models/adapter"}
# The model, the engine's options and the request's.
ENGINES = {
    "full_attention": ("llama", {}, {}),
    "sliding_window": ("sliding_window", {}, {}),
    "recurrent": ("mamba2", ALIGNED | {"max_num_batched_tokens": 128}, {}),
    "identical_ranks": ("llama", {"tensor_parallel_size": 2}, {}),
    "distinct_ranks": ("two_heads", {"tensor_parallel_size": 2}, {}),
    "adapter": (
        "llama",
        {"enable_lora": True, "max_lora_rank": 8, "dtype": "bfloat16"},
        {"lora": ADAPTER},
    ),
}

_NGRAM = {"method": "ngram", "num_speculative_tokens": 2}
# Arguments of `configs.identify`, for the model "two_heads".
CONFIGURATIONS = {
    "default": {},
    "compiled": {"enforce_eager": False},
    "optimized": {"enforce_eager": False, "optimization_level": 3},
    "derived length": {"max_model_len": None},
    "length": {"max_model_len": 1024},
    "fitted length": {"max_model_len": -1},
    "float16": {"dtype": "float16"},
    "fp8 weights": {"quantization": "fp8"},
    "fp8 KV": {"kv_cache_dtype": "fp8"},
    "fp8 KV in some layers": {"kv_cache_dtype": "fp8", "kv_cache_dtype_skip_layers": ["0"]},
    "state dtypes": {"mamba_cache_dtype": "float32", "mamba_ssm_cache_dtype": "float32"},
    "dummy weights": {"load_format": "dummy", "seed": 1},
    "loader settings": {"model_loader_extra_config": {"enable_multithread_load": True}},
    "overrides": {"hf_overrides": {"rms_norm_eps": 0.1}},
    "backend": {"attention_backend": "FLASH_ATTN"},
    "layout": {"then": {"cache_config.kv_cache_layout": "BLHNC"}},
    "GPU worker": {"then": {"parallel_config.worker_cls": "vllm.v1.worker.gpu_worker.Worker"}},
    "batch invariance": {"env": {"VLLM_BATCH_INVARIANT": "1"}},
    "tensor parallel": {"tensor_parallel_size": 2},
    "pipeline parallel": {"pipeline_parallel_size": 2},
    "pipeline partition": {"pipeline_parallel_size": 2, "env": {"VLLM_PP_LAYER_PARTITION": "2,0"}},
    "data parallel": {"data_parallel_size": 2},
    "LoRA": {"enable_lora": True},
    "LoRA sizes": {"enable_lora": True, "max_lora_rank": 64, "max_loras": 4},
    "LoRA modules": {"enable_lora": True, "lora_target_modules": ["o_proj"]},
    "ngram": {"speculative_config": _NGRAM},
    "longer ngram": {"speculative_config": _NGRAM | {"prompt_lookup_max": 7}},
    "suffix": {"speculative_config": _NGRAM, "then": {"speculative_config.method": "suffix"}},
    "media": {"media": {}},
    "media limits": {"media": {"limit_per_prompt": {"image": 2}, "mm_processor_cache_gb": 1}},
    "image processing": {"media": {"mm_processor_kwargs": {"max_pixels": 100}}},
    "video": {"media": {"media_io_kwargs": {"video": {"fps": 2}}, "video_pruning_rate": 0.5}},
    "prompt embeddings": {"enable_prompt_embeds": True},
    "hash": {"prefix_caching_hash_algo": "sha256_cbor"},
    "hub commit": {"commit": "a" * 40},
}
CONFIGURED_MODEL = str(FOLDER / "models" / "two_heads")


def hide_this_machine():
    """Within a host's process. A key would otherwise differ from one machine to the next."""
    import torch
    import transformers

    assert transformers.__version__ == TRANSFORMERS, f"install transformers=={TRANSFORMERS}"
    os.chdir(FOLDER)  # vLLM hashes an adapter's path as it is given
    os.environ.pop("PYTHONHASHSEED", None)
    torch.backends.cpu.get_cpu_capability = lambda: "AVX2"
    torch.cpu._is_amx_tile_supported = lambda: False  # the one x86 kernel with pages of its own
    torch.cpu._is_avx512_bf16_supported = lambda: False  # vLLM then changes a keyed dtype


def start_engine(model, options, url):
    """Within a host's process."""
    hide_this_machine()
    transfer = {"kv_transfer_config": connector(url)} if url else {}
    inside.start(f"models/{model}", **ENGINE_OPTIONS | transfer | options)


def ask(host, name, url=None):
    model, options, request = ENGINES[name]
    with host.fork() as engine:
        engine.call(start_engine, model, {"enable_prefix_caching": False} | options, url)
        reply = engine.ask(PROMPT, **request)
    assert not engine.warnings
    return reply
