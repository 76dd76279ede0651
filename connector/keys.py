"""Chained hashes of a token sequence, a key for each full chunk."""

import hashlib
from typing import Any

import numpy as np

from kvshm.shm_layout.errors import Error
from kvshm.transport.messages import KEY_BYTES, MAX_CHUNKS
from kvshm.transport.plan import Ints


def as_integers(values: Any, name: str) -> Ints:
    """A copy, so that the caller may change theirs while a transfer waits."""
    try:
        array = np.asarray(values.cpu() if hasattr(values, "cpu") else values)
    except (TypeError, ValueError, RuntimeError):
        array = np.asarray(None)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise Error(f"{name} must be a flat list, array or tensor of integers")
    return array.astype(np.int64)


def chunk_keys(tokens: Ints, chunk_tokens: int) -> bytes:
    chunks = len(tokens) // chunk_tokens
    if chunks > MAX_CHUNKS:
        raise Error(f"{chunks} chunks are over the limit of {MAX_CHUNKS}; raise --chunk-size")
    prefix, keys = hashlib.sha256(), []
    for chunk in tokens[: chunks * chunk_tokens].reshape(chunks, chunk_tokens):
        prefix.update(chunk.data)
        keys.append(prefix.digest()[:KEY_BYTES])
    return b"".join(keys)
