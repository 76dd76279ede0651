"""The digest of a tensor, against BLAKE3 of its bytes."""

import pytest
import torch
from blake3 import blake3

from kvshm.connector.vllm.weights import hashing

BASE = torch.arange(6 * 10 * 14, dtype=torch.float32).reshape(6, 10, 14)
# Each with its axes of more than one element, from the longest stride to the shortest.
TENSORS = {
    "contiguous": (BASE, [0, 1, 2]),
    "transposed": (BASE.permute(2, 0, 1), [1, 2, 0]),
    "strided": (BASE[1:, ::3, 2:9], [0, 1, 2]),
    "one long row": (BASE.reshape(1, -1)[:, ::2], [0]),
    "expanded": (BASE[0, 0].expand(30, 14), [1, 0]),
    "scalar": (BASE[1, 2, 3], []),
    "lone element": (BASE[:1, 0, 0], []),
    "empty": (BASE[:0], [0, 1, 2]),
    "bfloat16": (BASE.bfloat16().mT, [0, 2, 1]),
    "fp8": ((BASE / 9).to(torch.float8_e4m3fn).mT, [0, 2, 1]),
    "bool": (BASE % 3 > 0, [0, 1, 2]),
    "complex": (torch.complex(BASE, -BASE).to(torch.complex128).mT, [0, 2, 1]),
}


@pytest.mark.parametrize("piece_bytes", [64, 1 << 20])
@pytest.mark.parametrize("name", TENSORS)
def test_every_byte_counts_in_order_and_no_piece_is_too_large(monkeypatch, name, piece_bytes):
    monkeypatch.setattr(hashing, "PIECE_BYTES", piece_bytes)
    (tensor, axes), hasher, sizes = TENSORS[name], hashing.TensorHasher(), [0]
    monkeypatch.setattr(hasher, "_on_host", lambda piece: sizes.append(len(piece)) or piece)
    ordered = tensor.squeeze().permute(axes)
    own = torch.empty(ordered.shape, dtype=tensor.dtype).copy_(ordered)
    text = f"{tensor.dtype} {list(tensor.shape)} {axes}\n".encode()
    hasher.digest(BASE[0, 0])  # which must leave nothing behind
    assert hasher.digest(tensor) == blake3(text + bytes(own.untyped_storage())).digest()
    assert max(sizes) <= piece_bytes


def test_a_square_differs_from_its_transpose_though_they_are_the_same_memory():
    square, hasher = BASE[0, :, :10].contiguous(), hashing.TensorHasher()
    assert hasher.digest(square) != hasher.digest(square.T)


def test_the_stride_of_an_axis_of_one_element_does_not_count():
    row, hasher = BASE[0, 0], hashing.TensorHasher()
    assert hasher.digest(row[None]) == hasher.digest(row.as_strided((1, 14), (0, 1)))
