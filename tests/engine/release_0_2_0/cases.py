"""The set-ups whose identities, objects and kept pool are here. The models are those of 0.1.0.

Changing a set-up would orphan what it wrote.
"""

import contextlib
from pathlib import Path

import torch

import kvshm
from tests.engine import configs
from tests.engine.release_0_1_0 import cases as earlier

FOLDER = Path(__file__).parent
IDENTITIES, KEYS = FOLDER / "identities.json", FOLDER / "keys.json"
KEPT_POOL = FOLDER / "kept_pool.tar.gz"

SERVER = {"size_gb": 1 / 32, "chunk_size": 64}
IN_KEPT_POOL, IN_L2 = earlier.PROMPT[:140], earlier.PROMPT[200:340]
HIT_TOKENS = 128

_DRAFT = {"method": "draft_model", "model": "models/llama", "num_speculative_tokens": 2}
# The model, the engine's options and the request's.
ENGINES = {
    "shared_shards": (
        "llama",
        {"tensor_parallel_size": 2, "block_size": 32},
        {"options": {"kvshm.tag.tenant": "a"}},
    ),
    "drafter": ("llama", {"speculative_config": _DRAFT}, {}),
    "sliding_window": earlier.ENGINES["sliding_window"],
    "recurrent": earlier.ENGINES["recurrent"],
    "adapter": earlier.ENGINES["adapter"],
}


def ask(host, name, prompts, url=None):
    model, options, request = ENGINES[name]
    with host.fork() as engine:
        engine.call(earlier.start_engine, model, {"enable_prefix_caching": True} | options, url)
        replies = [engine.ask(tokens, **request) for tokens in prompts]
    assert not engine.warnings
    return replies


# How the library's two layers are handed to `register`.
LIBRARY_KV = {
    "list": lambda layers: layers,
    "mapping": lambda layers: dict(zip(["first", "second"], layers, strict=True)),
}
BLOCK_IDS = range(HIT_TOKENS // 16)


@contextlib.contextmanager
def library_client(url, name):
    """Give a client, and its layers as they were stored."""
    layers = list(torch.arange(2048, dtype=torch.float16).view(2, len(BLOCK_IDS), 2, 16, 4))
    with kvshm.connect(url, "library") as client:
        client.register(LIBRARY_KV[name](layers), 16)
        yield client, layers


def _drafting(method, **settings):
    draft = _DRAFT | {"method": method, "model": earlier.CONFIGURED_MODEL}
    return {"speculative_config": draft | settings}


_LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 500.0,
    "factor": 2.0,
    "original_max_position_embeddings": 2048,
    "short_factor": [1.0] * 16,
    "long_factor": [2.0] * 16,
}
# Arguments of `configs.identify`, for what 0.2.0 added to the key.
_ADDED = {
    "draft model": _drafting("draft_model"),
    "longer draft": _drafting("draft_model", num_speculative_tokens=3),
    "fp8 draft": _drafting("draft_model", quantization="fp8", kv_cache_dtype="fp8"),
    "EAGLE": _drafting("eagle"),
    "additional": {"additional_config": {"scale": 1.5, "more": {"of": [None, b"a", {"x", "y"}]}}},
    "unknown field": {"unknown": ("cache_config", torch.float16, {"default": None})},
    "ignored files": {"ignore_patterns": ["*.bin"]},
    "simulated routing": {"env": {"VLLM_MOE_ROUTING_SIMULATION_STRATEGY": "uniform_random"}},
    "video decoder": {"env": {"VLLM_VIDEO_LOADER_BACKEND": "opencv_dynamic"}},
    "decode context parallel": {"then": {"parallel_config.decode_context_parallel_size": 2}},
    "fitted long rope": {
        "hf_overrides": {"rope_parameters": _LONG_ROPE},
        "max_model_len": -1,
        "then": {"model_config.max_model_len": 2048},
    },
    "Llama 4 tuning": {
        "hf_overrides": {"model_type": "llama4_text"},
        "override_generation_config": {"attn_temperature_tuning": True},
    },
}


def identities(process, release):
    """The identity of each configuration on a release of vLLM, less those that 0.1.0 has pinned."""
    chosen = _ADDED | (earlier.CONFIGURATIONS if release < "0.32" else {})
    if release < "0.29":
        del chosen["layout"]  # vLLM had no such setting
    found = {}
    for name, case in chosen.items():
        result = process.call(configs.identify, earlier.CONFIGURED_MODEL, **case)
        assert not result.warnings, name
        found[name] = result.identity.hex()
    return found
