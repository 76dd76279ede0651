"""The digest of a tensor, against BLAKE3 of its bytes."""

import pytest
import torch
from blake3 import blake3

from kvshm.connector.vllm.weights import hashing

BASE = torch.arange(6 * 10 * 14, dtype=torch.float32).reshape(6, 10, 14)
TENSORS = {
    "contiguous": BASE,
    "transposed": BASE.permute(2, 0, 1),
    "strided": BASE[1:, ::3, 2:9],
    "one long row": BASE.reshape(1, -1)[:, ::2],
    "expanded": BASE[0, 0].expand(30, 14),
    "scalar": BASE[1, 2, 3],
    "lone element": BASE[:1, 0, 0],
    "empty": BASE[:0],
    "bfloat16": BASE.bfloat16().mT,
    "fp8": (BASE / 9).to(torch.float8_e4m3fn).mT,
    "bool": BASE % 3 > 0,
    "complex": torch.complex(BASE, -BASE).to(torch.complex128).mT,
}


@pytest.mark.parametrize("piece_bytes", [64, 1 << 20])
@pytest.mark.parametrize("name", TENSORS)
def test_every_byte_counts_in_order_and_no_piece_is_too_large(monkeypatch, name, piece_bytes):
    monkeypatch.setattr(hashing, "PIECE_BYTES", piece_bytes)
    tensor, hasher, sizes = TENSORS[name], hashing.TensorHasher(), [0]
    monkeypatch.setattr(hasher, "_on_host", lambda piece: sizes.append(len(piece)) or piece)
    own = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)
    text = f"{tensor.dtype} {list(tensor.shape)}\n".encode()
    hasher.digest(BASE[0, 0])  # which must leave nothing behind
    assert hasher.digest(tensor) == blake3(text + bytes(own.untyped_storage())).digest()
    assert max(sizes) <= piece_bytes
