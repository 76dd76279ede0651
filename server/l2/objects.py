"""An entry as an L2 object. Users keep these, so version 1 must open in every later release.

    0       8         12      16    48             52             56              64
    | magic | version | shards| key | chunk_tokens | entry_blocks | payload_bytes |
    64         80                       4096
    | checksum | block_bytes by shard... | shard 0 | shard 1 ...

Integers are little-endian. The checksum is the payload's XXH3-128, in its canonical byte order.
"""

import io
import itertools
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import xxhash
from numpy.typing import NDArray

from kvshm.server.cache.cache import shard_span
from kvshm.server.cache.keys import stored_key
from kvshm.shm_layout import arena
from kvshm.transport.protocol.messages import KEY_BYTES, Group

Bytes = NDArray[np.uint8]

HEADER_BYTES = 4096
PREFIX = b"kvshm-l2" + (1).to_bytes(4, "little")
NAME = re.compile(r"[0-9a-f]{2}/[0-9a-f]{62}\.kv1")

_FIELDS = struct.Struct("<I32sIIQ16s")
_CHECKSUM = slice(64, 80)
_STEP_BYTES = 1 << 20  # read and hashed while it is still in the processor's cache


class BadObject(Exception):
    """What was read is not the entry that was asked for. The message says what is wrong."""

    def __init__(self, fault: str, ours: bool) -> None:
        super().__init__(fault)
        self.ours = ours  # else it is not for this release to delete


def name_of(key: bytes) -> str:
    return f"{key[-1]:02x}/{stored_key(key).hex()}.kv1"


def name_start(namespace: bytes) -> str:
    """What follows the folder in the names of a namespace's objects; nothing, for all of them."""
    rest = bytes(1 + KEY_BYTES)
    return stored_key(namespace + rest)[: -len(rest)].hex()


def is_ours(start: bytes) -> bool:
    """Whether an object that starts so is of this version, even if cut off or zeroed by a crash."""
    start = start[: len(PREFIX)]
    return PREFIX.startswith(start) or not any(start)


@dataclass(frozen=True, slots=True)
class Object:
    """One entry's object, and how its bytes move between that and L1."""

    key: bytes
    chunk_tokens: int
    group: Group

    @property
    def name(self) -> str:
        return name_of(self.key)

    @property
    def size_bytes(self) -> int:
        return HEADER_BYTES + self.group.entry_blocks * sum(self.group.shard_block_bytes)

    def pack(self, pool: Bytes, extents: bytes) -> Bytes:
        packed: Bytes = np.concatenate(
            [np.zeros(HEADER_BYTES, np.uint8), *itertools.chain(*self._shards(pool, extents))]
        )
        header = self._header(
            self.group.shard_block_bytes, xxhash.xxh3_128_digest(packed[HEADER_BYTES:].data)
        )
        packed[:HEADER_BYTES] = memoryview(header)
        return packed

    def unpack(
        self,
        source: io.RawIOBase,
        pool: Bytes,
        extents: bytes,
        note_bytes: Callable[[int], None] = lambda count: None,
    ) -> None:
        """Read into L1, and note the payload as it comes. It is right only if this returns."""
        header = b""
        while len(header) < HEADER_BYTES and (more := source.read(HEADER_BYTES - len(header))):
            header += more
        if not is_ours(header):
            raise BadObject("is foreign, or of an unknown version", ours=False)
        shards = self._shards(pool, extents)
        if header == self._header(self.group.block_bytes, header[_CHECKSUM]):
            # It has a shard for each rank, as release 0.1.0 wrote. Each replica lands on the last.
            shards = [shard for shard in shards for _ in range(self.group.replicas)]
        elif header != self._header(self.group.shard_block_bytes, header[_CHECKSUM]):
            raise BadObject("has a damaged header, or another entry's", ours=True)
        checksum = xxhash.xxh3_128()
        for part in itertools.chain(*shards):
            view = part.data
            while view:
                count = source.readinto(view[:_STEP_BYTES])
                if not count:
                    raise BadObject("is cut off", ours=True)
                checksum.update(view[:count])
                note_bytes(count)
                view = view[count:]
        if checksum.digest() != header[_CHECKSUM] or source.read(1):
            raise BadObject("fails its checksum", ours=True)

    def _header(self, sizes: tuple[int, ...], checksum: bytes) -> bytes:
        blocks = self.group.entry_blocks
        fields = _FIELDS.pack(
            len(sizes),
            stored_key(self.key),
            self.chunk_tokens,
            blocks,
            blocks * sum(sizes),
            checksum,
        )
        return (PREFIX + fields + struct.pack(f"<{len(sizes)}Q", *sizes)).ljust(HEADER_BYTES, b"\0")

    def _shards(self, pool: Bytes, extents: bytes) -> list[list[Bytes]]:
        """Without the padding between them, which holds other entries' old bytes."""
        spans = (shard_span(self.group, n) for n in range(len(self.group.shard_block_bytes)))
        return [
            [
                pool[at : at + size]
                for at, size in arena.EXTENT.iter_unpack(arena.cut(extents, *span))
            ]
            for span in spans
        ]
