"""How facts become a digest. Users' stored objects are found by it, so the form is fixed.

The digest is the SHA-256 of the `ascii()` text of the facts, reduced as follows.

    a list or a tuple   [item, ...]
    a mapping           [(str(key), value), ...], sorted by key, without the keys in PROVENANCE
    a set               [ascii(item), ...], sorted
    an enum's member    its name
    a dataclass         (its class's name, its fields as a mapping)
    anything else       itself

Only vLLM's own classes may appear by name, since its release is in the key too. A class of kvshm's
is refused, and is written out as a `Record`, so that no rename here can orphan what users stored.
"""

import dataclasses
import enum
import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from kvshm.shm_layout.errors import Error

# Where the model came from says nothing about it, and would keep copies of it apart.
PROVENANCE = {"_name_or_path", "name_or_path", "_commit_hash", "transformers_version"}
# The text of these tells all that they hold.
_EXACT_TYPES = type(None), bool, int, float, str, bytes, torch.dtype


class Record(NamedTuple):
    """Named fields that are encoded as a dataclass of this name would be."""

    name: str
    fields: dict[str, object]


def digest(*facts: object) -> bytes:
    return hashlib.sha256(ascii(plain(facts)).encode()).digest()


def exact(value: Any, name: str) -> object:
    """Like `plain`, for a value that may be anything: two that differ never get one form."""
    if isinstance(value, enum.Enum):
        return type(value).__name__, value.name
    if type(value) in _EXACT_TYPES:
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        found = {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
        return type(value).__name__, exact(found, name)
    if isinstance(value, Mapping):
        return "mapping", sorted(ascii(exact(item, name)) for item in value.items())
    if isinstance(value, set | frozenset):
        return "set", sorted(ascii(exact(item, name)) for item in value)
    if isinstance(value, list | tuple):
        return "list", [exact(item, name) for item in value]
    raise Error(
        f"vLLM's setting {name.lstrip('.')} holds a {type(value).__name__}, which cannot be "
        "compared between engines; leave it unset"
    )


def plain(value: Any) -> object:
    """Reduce a value to lists, tuples and scalars, whose text is the same in every process."""
    if isinstance(value, Record):
        return value.name, plain(value.fields)
    if type(value).__module__.startswith("kvshm."):
        raise TypeError(f"spell out a {type(value).__name__} as a Record, as its name may change")
    if isinstance(value, enum.Enum):
        return value.name
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        found = {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
        return type(value).__name__, plain(found)
    if isinstance(value, Mapping):
        items = ((str(k), plain(v)) for k, v in value.items() if k not in PROVENANCE)
        return sorted(items, key=lambda item: item[0])
    if isinstance(value, set | frozenset):
        return sorted(map(ascii, map(plain, value)))
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value
