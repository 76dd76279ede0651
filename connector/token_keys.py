"""The library's keys. Each full chunk's key is a hash of all the tokens up to its end."""

import hashlib
import sys
from collections import deque
from itertools import islice
from typing import Any

import numpy as np

from kvshm.shm_layout.errors import Error
from kvshm.transport.copy.plan import Ints
from kvshm.transport.protocol.messages import KEY_BYTES, MAX_CHUNKS


def count(values: Any, name: str) -> int:
    """Return the length of a user's sequence. `name` is what an error calls it."""
    try:
        return len(values)
    except TypeError:
        raise _not_integers(name) from None
    except OverflowError:  # a vast range
        return sys.maxsize


def leading_integers(values: Any, most: int, name: str) -> Ints:
    """Return a copy of the first `most` values, and read no more than those.

    It is a copy so that the caller may change their own while a transfer waits.
    """
    try:
        if count(values, name) > most:
            values = [*islice(values, most)] if isinstance(values, deque) else values[:most]
        array = np.asarray(values.cpu() if hasattr(values, "cpu") else values)
    except (TypeError, ValueError, KeyError, RuntimeError):
        raise _not_integers(name) from None
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise _not_integers(name)
    return array.astype(np.int64)


def chunk_keys(tokens: Any, length: int, chunk_tokens: int) -> bytes:
    """Return the keys of the full chunks among the first `length` tokens, end to end."""
    chunks = length // chunk_tokens
    if chunks > MAX_CHUNKS:
        raise Error(f"{chunks} chunks are over the limit of {MAX_CHUNKS}; raise --chunk-size")
    data, step = leading_integers(tokens, length, "tokens").data, chunk_tokens
    prefix, keys = hashlib.sha256(), []
    for start in range(0, chunks * step, step):
        prefix.update(data[start : start + step])
        keys.append(prefix.digest()[:KEY_BYTES])
    return b"".join(keys)


def _not_integers(name: str) -> Error:
    return Error(f"{name} must be a flat list, array or tensor of integers")
