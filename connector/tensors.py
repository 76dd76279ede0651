"""Turns KV tensors into the addresses that copies are planned on.

It reads only their pointers, shapes and strides, so anything with a tensor's interface will do.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kvshm.shm_layout.errors import Error
from kvshm.transport.copy.paged import PagedMemory, Regions, Strided
from kvshm.transport.cuda import driver


@dataclass(frozen=True)
class PagedTensors:
    """A client's KV tensors: where their blocks lie, and which device they are on."""

    memory: PagedMemory
    signature: bytes  # a digest of the layout; part of the keys, so it must not change
    torch_device: Any

    def cuda_device(self) -> driver.Device | None:
        return driver.device_at(self.torch_device.index) if self.memory.on_gpu else None

    def current_stream(self) -> int:
        """Return the CUDA stream on which the calling thread queues its compute."""
        import torch

        return int(torch.cuda.current_stream(self.torch_device).cuda_stream)


def describe(groups: Sequence[Sequence[tuple[Any, int]]], num_blocks: int) -> PagedTensors:
    """Each group lists its tensors, each with how many rows of its dimension 0 make one block."""
    tensors = [tensor for group in groups for tensor, _ in group]
    devices = {str(tensor.device) for tensor in tensors}
    if len(devices) != 1 or tensors[0].device.type not in ("cpu", "cuda"):
        raise Error(
            f"the KV tensors are on {', '.join(sorted(devices)) or 'no device'}; "
            "register tensors that are all on the CPU, or all on one CUDA GPU"
        )
    regions, facts = [], []
    for group in groups:
        distinct: dict[Strided, int] = {}
        group_facts = []
        for tensor, rows in group:
            view = _as_blocks(tensor, rows, num_blocks)
            number = distinct.setdefault(view, len(distinct))  # layers may share their KV
            group_facts.append((number, str(tensor.dtype), view.shape[1:], view.inner_order()))
        regions.append(Regions.of(list(distinct)))
        facts.append(group_facts)
    # The storages are kept too, since a tensor can later be pointed at other memory.
    owner = tensors, [tensor.untyped_storage() for tensor in tensors]
    memory = PagedMemory(tuple(regions), num_blocks, tensors[0].device.type == "cuda", owner)
    return PagedTensors(memory, hashlib.sha256(repr(facts).encode()).digest(), tensors[0].device)


def _as_blocks(tensor: Any, rows: int, num_blocks: int) -> Strided:
    """Split dimension 0 into the block and the row within it."""
    shape = tuple(tensor.shape)
    if 0 in shape or shape[0] < num_blocks * rows:
        raise Error(f"a KV tensor of shape {shape} does not hold {num_blocks} blocks with any data")
    item_bytes = tensor.element_size()
    row_stride, *strides = (stride * item_bytes for stride in tensor.stride())
    return Strided(
        tensor.data_ptr(),
        (num_blocks, rows, *shape[1:]),
        (row_stride * rows, row_stride, *strides),
        item_bytes,
        tensor.untyped_storage().data_ptr(),
    )
