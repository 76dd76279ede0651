"""The BLAKE3 digest of a tensor: its type, its shape, the order of its axes, and every byte.

A tensor on a GPU comes to the host piece by piece, through one pinned buffer. It takes none of the
GPU's memory if it has no gaps, and otherwise two pieces at most.
"""

import os
from collections.abc import Iterator

import torch
from blake3 import blake3

PIECE_BYTES = 32 << 20
_MAX_THREADS = 8
# Some types, such as packed 4-bit floats, cannot be copied as themselves.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class TensorHasher:
    """It has threads and a buffer, so keep one for a pass over a model and no longer."""

    def __init__(self) -> None:
        # A stated count gets threads of its own. BLAKE3's global ones would not survive a fork.
        self._hash = blake3(max_threads=min(_MAX_THREADS, len(os.sched_getaffinity(0))))
        self._staging: torch.Tensor | None = None

    def digest(self, tensor: torch.Tensor) -> bytes:
        # The stride of an axis of one element is arbitrary, so it must not count.
        plain = tensor.detach().as_subclass(torch.Tensor).squeeze()
        # Quantized weights are often kept transposed, and are read as they lie in memory.
        axes = sorted(range(plain.ndim), key=plain.stride, reverse=True)
        plain = plain.permute(axes)
        self._hash.reset()
        self._hash.update(f"{tensor.dtype} {list(tensor.shape)} {axes}\n".encode())
        if plain.is_complex():
            plain = torch.view_as_real(plain)
        for piece in _pieces(plain.view(_INTEGERS[plain.element_size()])):
            self._hash.update(self._on_host(piece).numpy().data)
        return self._hash.digest()

    def _on_host(self, piece: torch.Tensor) -> torch.Tensor:
        if piece.is_cpu:
            return piece
        if self._staging is None:
            # vLLM makes the GPU the default device while it builds and reloads layers.
            self._staging = torch.empty(
                PIECE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=piece.is_cuda
            )
        return self._staging[: len(piece)].copy_(piece)  # which waits for the current stream


def _pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The tensor's bytes in order, as flat tensors of at most `PIECE_BYTES`."""
    if not tensor.numel():
        return
    if tensor.is_contiguous() or tensor.nbytes <= PIECE_BYTES:
        # A lone element keeps whatever stride it had, which `view` would refuse.
        flat = tensor.contiguous().as_strided((tensor.numel(),), (1,))
        yield from torch.split(flat.view(torch.uint8), PIECE_BYTES)
    elif len(tensor) == 1:
        yield from _pieces(tensor[0])
    else:
        for rows in torch.split(tensor, max(1, PIECE_BYTES // tensor[0].nbytes)):
            yield from _pieces(rows)
