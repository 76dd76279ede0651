"""The keys under which entries are stored. Users' L2 objects are named by them, so they are fixed.

    0                     14      15            31
    | namespace's digest  | group | chunk's hash |

The digest is the start of the SHA-256 of this array, in MessagePack's shortest form:

    [identity, chunk_tokens, [[entry_blocks, window_chunks, [block_bytes by rank]] by group]]

For one host of an engine that has several, the array of that host's ranks is a fourth element.

A new field of a message changes no key until it is added here. Then leave it out while it has the
value that earlier releases assumed.

Where ranks share shards, their number goes before the key in L1, whose entries then have another
size. An object says itself how many shards it has, so its name leaves that out.
"""

import functools
import hashlib
from collections.abc import Iterable
from typing import AnyStr, Generic

import msgspec

from kvshm.transport.protocol.messages import KEY_BYTES, Namespace

_DIGEST_BYTES = 14


@functools.lru_cache(64)
def key_prefixes(namespace: Namespace) -> tuple[bytes, ...]:
    """What the keys of each group start with."""
    groups = [[it.entry_blocks, it.window_chunks, it.block_bytes] for it in namespace.groups]
    ranks = [namespace.ranks] if namespace.ranks else []
    encoded = msgspec.msgpack.encode([namespace.identity, namespace.chunk_tokens, groups, *ranks])
    digest = hashlib.sha256(encoded).digest()[:_DIGEST_BYTES]
    sharing = namespace.replicas.to_bytes(2) if namespace.replicas > 1 else b""
    return tuple(sharing + digest + number.to_bytes() for number in range(len(groups)))


def stored_key(key: bytes) -> bytes:
    """The part of an entry's key that names it in L2, which leaves out the number of replicas."""
    return key[-(_DIGEST_BYTES + 1 + KEY_BYTES) :]


def entry_key(prefix: bytes, keys: bytes, chunk: int) -> bytes:
    """The key of one chunk's entry. `keys` are a prompt's chunk hashes, as a message has them."""
    return prefix + keys[chunk * KEY_BYTES : (chunk + 1) * KEY_BYTES]


class Prefixes(Generic[AnyStr]):
    """Like a tuple for `startswith`, but a match takes no longer with thousands than with one."""

    def __init__(self, prefixes: Iterable[AnyStr]) -> None:
        self._prefixes: set[AnyStr] = set(prefixes)
        self._lengths = {len(prefix) for prefix in self._prefixes}

    def match(self, key: AnyStr) -> bool:
        return any(key[:length] in self._prefixes for length in self._lengths)
