"""A rank's KV tensors: where their blocks are, and what decides the meaning of their bytes."""

import platform
from typing import Any

import torch

from kvshm.connector import tensors
from kvshm.connector.vllm.compat import manifest, probes
from kvshm.connector.vllm.keys.encoding import digest
from kvshm.connector.vllm.keys.field_table import NO_CAUSAL_KV
from kvshm.connector.vllm.model import replicas, untested
from kvshm.connector.vllm.step_messages import ShardShape
from kvshm.shm_layout.errors import Error


def describe(
    config: manifest.Config, kv_cache_config: manifest.KVCacheConfig, kv_caches: dict[str, Any]
) -> tuple[tensors.PagedTensors, ShardShape]:
    """Return the rank's tensors and its shard, or raise `Error` if they cannot be cached."""
    layers = config.compilation_config.static_forward_context.values()
    # On 0.35 nothing in the scheduler's configuration tells of these layers.
    if any(map(probes.attends_to_its_future, layers)):
        raise Error(NO_CAUSAL_KV)
    untested.check_layers(layers)
    for device in {
        tensor.device.type for tensor in kv_caches.values() if hasattr(tensor, "device")
    }:
        if device != "cpu" and (device != "cuda" or torch.version.hip):  # ROCm's type is cuda too
            raise Error(
                "kvshm's GPU routes are for NVIDIA only, and this device is another vendor's"
            )
    num_blocks, numbers = kv_cache_config.num_blocks, probes.restored_groups(kv_cache_config)
    specs = [probes.layer_specs(kv_cache_config.kv_cache_groups[number]) for number in numbers]
    groups = [
        [_paged(name, kv_caches.get(name), spec, num_blocks) for name, spec in group.items()]
        for group in specs
    ]
    paged = tensors.describe(groups, num_blocks)
    signature = digest(paged.signature, _backends(layers), _processor(config, paged))
    copies = replicas.count(config, kv_cache_config, [s for group in specs for s in group.values()])
    return paged, ShardShape(paged.memory.block_bytes, signature, numbers, copies)


def _paged(name: str, tensor: Any, spec: Any, num_blocks: int) -> tuple[Any, int]:
    if not (rows := probes.rows_per_block(tuple(getattr(tensor, "shape", ())), spec, num_blocks)):
        raise Error(f"the KV of layer {name} is not paged as [block, head, token, data]")
    return tensor, rows


def _backends(layers: Any) -> list[str]:
    """The attention backends' names. A backend decides what the bytes within a page mean."""
    backends = (layer.get_attn_backend() for layer in layers if hasattr(layer, "get_attn_backend"))
    return sorted({f"{backend.__module__}.{backend.__qualname__}" for backend in backends})


def _processor(config: manifest.Config, paged: tensors.PagedTensors) -> object:
    """The kind of processor, since a backend may pack pages for the one that it runs on."""
    if paged.memory.on_gpu:
        return torch.cuda.get_device_capability(paged.torch_device)
    processor = platform.machine(), torch.backends.cpu.get_cpu_capability()
    # torch calls a processor with AMX plain AVX-512, but vLLM gives its bfloat16 another kernel.
    if config.model_config.dtype == torch.bfloat16 and torch.cpu._is_amx_tile_supported():
        return *processor, "AMX"
    return processor
