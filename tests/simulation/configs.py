"""vLLM's own configuration objects, cache groups, tensors and scheduler, without any weights."""

import atexit
import copy
import functools
import json
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.simulation.adapters import RELEASE, adapter, specs  # isort: skip # noqa: F401

import torch
import vllm.config as c
from vllm import SamplingParams
from vllm.platforms import current_platform
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

OURS = {
    "kv_connector": "KVShmConnector",
    "kv_connector_module_path": "tests.simulation.connector",
    "kv_role": "kv_both",
}
KV_HEADS = 2
PROJECTING = "dflash", "dspark"  # drafters whose KV is a projection of the target's hidden states
_LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 4096,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": KV_HEADS,
    "max_position_embeddings": 1 << 17,
}


@dataclass(frozen=True)
class Layer:
    kind: str = "full"  # or sliding, chunked, mla, recurrent, ring, replayed
    block_tokens: int = 4
    window: int = 0
    heads: int = 1
    head_size: int = 1
    dtype: torch.dtype = torch.float32
    padded_bytes: int | None = None
    is_draft: bool = False
    has_checkpoints: bool = False  # a recurrent layer keeps a state from within a step, as on a GPU


@functools.cache
def _base_config():
    folder = Path(tempfile.mkdtemp(prefix="kvshm-model-"))
    atexit.register(shutil.rmtree, folder)
    (folder / "config.json").write_text(json.dumps(_LLAMA))
    (folder / "pytorch_model.bin").write_bytes(b"never read")
    # From 0.35 it demands Triton, and on all it turns async scheduling off.
    type(current_platform).check_and_update_config = classmethod(lambda *_: None)
    config = c.VllmConfig(
        model_config=c.ModelConfig(str(folder), skip_tokenizer_init=True, enforce_eager=True),
        device_config=c.DeviceConfig("cpu"),
        kv_transfer_config=c.KVTransferConfig(**OURS),
    )
    adapter.register_specs(config)
    kv_cache_utils.init_none_hash(sha256)
    return config


@functools.cache
def ngram():
    return c.SpeculativeConfig(method="ngram", num_speculative_tokens=3, prompt_lookup_max=2)


@functools.cache
def drafter(method, max_tokens):
    """The target is its own draft. "mtp" has a module for each of its three tokens."""
    base = changed(_base_config(), model_config={"max_model_len": max_tokens})
    draft = c.SpeculativeConfig(
        method=method if method == "draft_model" else "eagle",
        model=base.model_config.model,
        num_speculative_tokens=3,
        target_model_config=base.model_config,
        target_parallel_config=base.parallel_config,
    )
    draft.method = method.removeprefix("one-module ")
    if draft.method == "mtp":
        modules = 3 if method == "mtp" else 1
        counts = {"n_predict": modules, "num_nextn_predict_layers": modules}
        draft.draft_model_config.hf_config.update(counts)
    return draft


def speculating(config, method):
    draft = ngram()
    if method != "ngram":
        draft = copy.copy(drafter(method, config.model_config.max_model_len))
        draft.draft_parallel_config = config.parallel_config
    config = changed(config, speculative_config=draft)
    adapter.resolve_lookahead(config)
    return config


def is_projecting(config):
    return config.speculative_config.method in PROJECTING


def changed(config, **sections):
    """A copy with some fields of some sections set. Building one afresh takes far longer."""
    config = copy.copy(config)
    for name, fields in sections.items():
        if isinstance(fields, dict):
            section = copy.copy(getattr(config, name))
            for field, value in fields.items():
                assert hasattr(section, field), field
                setattr(section, field, value)
            fields = section
        setattr(config, name, fields)
    return config


def make_config(
    *,
    max_tokens=96,
    step_tokens=96,
    max_requests=8,
    prefix_caching=True,
    async_scheduling=False,
    tensor_ranks=1,
    pipeline_ranks=1,
    decode_context_ranks=1,
    prefill_context_ranks=1,
    role="kv_both",
    settings=None,
    layout="LBHNC",
    members=None,
):
    """`members` of a MultiConnector: None for kvshm, or the name of a class in members.py."""
    ours = OURS | {"kv_role": role, "kv_connector_extra_config": settings or {}}
    other = {"kv_connector_module_path": "tests.simulation.members", "kv_role": role}
    multi = members and {
        "kv_connector": "MultiConnector",
        "kv_connector_module_path": None,
        "kv_role": role,
        "kv_connector_extra_config": {
            "connectors": [other | {"kv_connector": name} if name else ours for name in members]
        },
    }
    config = changed(
        _base_config(),
        model_config={"max_model_len": max_tokens},
        cache_config={"enable_prefix_caching": prefix_caching},
        scheduler_config={
            "max_num_batched_tokens": step_tokens,
            "max_num_scheduled_tokens": step_tokens,
            "max_num_seqs": max_requests,
            "enable_chunked_prefill": True,
            "async_scheduling": async_scheduling,
            "disable_hybrid_kv_cache_manager": False,
        },
        parallel_config={
            "tensor_parallel_size": tensor_ranks,
            "pipeline_parallel_size": pipeline_ranks,
            "decode_context_parallel_size": decode_context_ranks,
            "prefill_context_parallel_size": prefill_context_ranks,
            "world_size": tensor_ranks * pipeline_ranks * prefill_context_ranks,
        },
        kv_transfer_config=multi or ours,
    )
    adapter.choose_layout(config, layout)
    return config


def _describe(layer, config):
    common = {"block_size": layer.block_tokens, "page_size_padded": layer.padded_bytes}
    if layer.kind == "recurrent":
        state = common | {"shapes": ((2 * layer.head_size,),), "dtypes": (layer.dtype,)}
        return adapter.recurrent_layer(config, state, layer.has_checkpoints)
    page = common | {"num_kv_heads": layer.heads, "head_size": layer.head_size}
    page["dtype"] = layer.dtype
    if layer.kind == "mla":
        return adapter.mla_layer(page)
    if layer.kind == "sliding" and layer.is_draft and is_projecting(config):
        return adapter.draft_window_layer(config, page, layer.window)
    name, window = {
        "sliding": ("SlidingWindow", {"sliding_window": layer.window}),
        "chunked": ("ChunkedLocalAttention", {"attention_chunk_size": layer.window}),
        "replayed": ("SlidingWindow", {"sliding_window": layer.window, "bounded_replay": True}),
        "ring": ("CircularBuffer", {}),
    }.get(layer.kind, ("FullAttention", {}))
    return adapter.attention_layer(name, page, window)


class CacheConfigs(list):
    """Each rank's cache configuration."""

    def __init__(self, for_scheduler, by_rank):
        super().__init__(by_rank)
        self.for_scheduler = for_scheduler


def plan_caches(config, layers_by_rank, spare_blocks):
    """The cache configurations, with room for one longest request and `spare_blocks`."""
    every_layer = [layer for layers in layers_by_rank for layer in layers.values()]
    adapter.choose_state_mode(config, any(layer.kind == "recurrent" for layer in every_layer))
    described = [
        {name: _describe(layer, config) for name, layer in layers.items()}
        for layers in layers_by_rank
    ]
    cache = config.cache_config
    cache.block_size = min(layer.block_tokens for layer in every_layer)

    def plan(blocks):
        cache.num_gpu_blocks = cache.num_gpu_blocks_override = blocks
        return CacheConfigs(*adapter.plan(config, described, [1 << 40] * len(described)))

    return plan(1 + longest_request_blocks(config, plan(1 << 20)[0]) + spare_blocks)


def longest_request_blocks(config, cache_config):
    groups = cache_config.kv_cache_groups
    return sum(adapter.longest_request_blocks(config, group) for group in groups)


def allocate(config, cache_config, kernel_block_tokens=None):
    return adapter.allocate(config, cache_config, kernel_block_tokens)


def make_scheduler(config, cache_configs):
    cache_config = cache_configs.for_scheduler
    sizes = adapter.resolve_block_sizes(config, cache_config)
    kind = AsyncScheduler if config.scheduler_config.async_scheduling else Scheduler
    scheduler = kind(config, cache_config, _structured_outputs(), *sizes)
    scheduler.get_kv_connector()  # as the engine does next
    return scheduler


@functools.cache
def _structured_outputs():
    return StructuredOutputManager(_base_config())


def make_request(scheduler, name, prompt, new_tokens=1, params=None, logprobs=None, **fields):
    sampling = SamplingParams(
        max_tokens=new_tokens,
        ignore_eos=True,
        prompt_logprobs=logprobs,
        extra_args=params and {"kv_transfer_params": params},
    )
    hasher = adapter.hasher(scheduler)
    return Request(name, prompt and list(prompt), sampling, None, block_hasher=hasher, **fields)
