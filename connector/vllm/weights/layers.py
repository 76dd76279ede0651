"""The digest of a model's weights, including those that a backend has put out of sight.

After loading, a layer's quantization method may repack a parameter into a form of its own and drop
the parameter. vLLM's CPU build does so for every linear layer. So kvshm notes the parameters that
each layer was built with, and digests them just before they are repacked. One that has gone with no
digest is *unseen*, and the model's digest then cannot stand for its weights.
"""

import secrets
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from kvshm.connector.vllm.compat.wrapping import wrap
from kvshm.connector.vllm.guard import answering
from kvshm.connector.vllm.keys.encoding import digest
from kvshm.connector.vllm.weights.hashing import TensorHasher
from kvshm.shm_layout.errors import Error

_REPACK = "process_weights_after_loading"
# On a GPU these drop nothing, so a digest before them would be wasted.
_KEEP_THEIR_PARAMETERS = (
    "UnquantizedLinearMethod",
    "UnquantizedEmbeddingMethod",
    "UnquantizedFusedMoEMethod",
)
# Copies that some layers keep as plain attributes, and compute with in place of a parameter.
_DERIVED = "W_UV", "W_UK_T", "W_K", "W_V", "W_K_scale", "W_V_scale", "_cpu_unpacked_conv_weight"


class ModelDigest(NamedTuple):
    value: bytes
    unseen: str = ""  # the name of one such parameter, if there is any


@dataclass
class _Layer:
    built_with: set[str]
    digests_drops: bool
    dropped: dict[str, bytes] = field(default_factory=dict)  # by name: its digest from before
    kernel: object = None  # the CPU's function that holds the repacked weight
    repacking: bytes = b""  # new with each repacking, so that an unseen one counts as a change
    is_repacking: bool = False

    def forget(self, module: nn.Module) -> None:
        self.dropped, self.repacking = {}, secrets.token_bytes(16)
        self.kernel = vars(module).get("cpu_linear")


_layers: weakref.WeakKeyDictionary[nn.Module, _Layer] = weakref.WeakKeyDictionary()


def watch(model: nn.Module, digests_drops: bool) -> None:
    """Follow a model that has just been built, and has no weights yet."""
    for module in model.modules():
        if module not in _layers:
            _layers[module] = _Layer(set(_parameters(module)), digests_drops)
    _wrap_methods(model)


def digest_drops_from_now(model: nn.Module) -> None:
    for module in model.modules():
        if layer := _layers.get(module):
            layer.digests_drops = True
    _wrap_methods(model)  # a layer may have been given another method since it was built


def forget_drops(model: nn.Module) -> None:
    """The memory that holds the repacked weights has been discarded."""
    for module in model.modules():
        if layer := _layers.get(module):
            layer.forget(module)


def digest_models(models: Mapping[str, nn.Module]) -> ModelDigest:
    """Raises `Error` where the weights cannot be read, or dropped ones could go unnoticed."""
    hasher, found, unseen = TensorHasher(), [], ""
    by_memory: dict[object, bytes] = {}  # weights may be tied, or shared with a drafter
    for prefix, model in models.items():
        if not any(module in _layers for module in model.modules()):
            raise Error("kvshm did not see the model built; add kvshm to VLLM_PLUGINS")
        for path, module in model.named_modules(prefix=prefix):
            for name, tensor in _tensors(module):
                if tensor.is_meta:
                    raise Error(f"{path}.{name} is not in memory")
                memory = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
                if memory not in by_memory:
                    by_memory[memory] = hasher.digest(tensor)
                found.append((path, name, by_memory[memory]))
            for name, value, is_seen in _dropped(module):
                found.append((path, f"dropped {name}", value))
                unseen = unseen if is_seen else f"{path}.{name}"
    return ModelDigest(digest(sorted(found)), unseen)


def _dropped(module: nn.Module) -> Iterator[tuple[str, bytes, bool]]:
    """Each parameter that has gone, its digest or a stand-in, and whether it is the digest."""
    if not (layer := _layers.get(module)):  # added after the model was built
        if any(not tensor.numel() for _, tensor in _tensors(module, with_empty=True)):
            yield "weight", secrets.token_bytes(16), False
        return
    if layer.kernel is not vars(module).get("cpu_linear"):  # repacked behind the method's back
        layer.forget(module)
    for name in layer.dropped.keys() | (layer.built_with - _parameters(module).keys()):
        yield name, layer.dropped.get(name, layer.repacking), name in layer.dropped


def _parameters(module: nn.Module) -> dict[str, torch.Tensor]:
    """The layer's own parameters that hold anything."""
    return {
        name: parameter
        for name, parameter in module._parameters.items()
        if parameter is not None and any(part.numel() for _, part in _parts(name, parameter))
    }


def _tensors(module: nn.Module, with_empty: bool = False) -> Iterator[tuple[str, torch.Tensor]]:
    derived = {name: vars(module).get(name) for name in _DERIVED}
    for name, tensor in (derived | module._buffers | module._parameters).items():
        if isinstance(tensor, torch.Tensor):
            yield from (each for each in _parts(name, tensor) if with_empty or each[1].numel())


def _parts(name: str, tensor: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Some kinds of parameter keep their bytes in inner tensors."""
    if isinstance(getattr(tensor, "partitions", None), dict):  # vLLM's SharedWeightParameter
        inner = tensor.partitions
    elif is_traceable_wrapper_subclass(tensor):  # as those of TorchAO
        inner = {each: getattr(tensor, each) for each in tensor.__tensor_flatten__()[0]}
    else:
        yield name, tensor
        return
    for key, part in inner.items():
        yield from _parts(f"{name}.{key}", part)


def _wrap_methods(model: nn.Module) -> None:
    for method in {type(getattr(module, "quant_method", None)) for module in model.modules()}:
        if hasattr(method, _REPACK):
            wrap(method, _REPACK, _note_drops)


def _note_drops(original: Any, method: Any, *arguments: Any, **options: Any) -> Any:
    module: Any = arguments[0] if arguments else options.get("layer")
    layer = _layers.get(module) if isinstance(module, nn.Module) else None
    if not layer or layer.is_repacking:  # another engine's, or a method that calls its parent's
        return original(method, *arguments, **options)
    before = _before_repacking(method, module, layer)
    layer.is_repacking = True
    try:
        result = original(method, *arguments, **options)
    finally:
        layer.is_repacking = False
    _after_repacking(module, layer, before)
    return result


@answering(dict)
def _before_repacking(method: Any, module: nn.Module, layer: _Layer) -> dict[str, bytes]:
    layer.forget(module)
    parameters = _parameters(module)
    is_on_gpu = not any(parameter.is_cpu for parameter in parameters.values())
    if not layer.digests_drops or (is_on_gpu and type(method).__name__ in _KEEP_THEIR_PARAMETERS):
        return {}
    hasher = TensorHasher()
    return {
        name: digest([(key, hasher.digest(part)) for key, part in _parts(name, parameter)])
        for name, parameter in parameters.items()
        if not parameter.is_meta
    }


@answering()
def _after_repacking(module: nn.Module, layer: _Layer, before: dict[str, bytes]) -> None:
    layer.forget(module)
    layer.dropped = {name: before[name] for name in before.keys() - _parameters(module).keys()}
