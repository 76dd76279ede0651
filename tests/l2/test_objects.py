"""Objects of ranks that share shards, and those that release 0.1.0 wrote for the same ranks."""

import io

import numpy as np
import pytest

from kvshm.server.cache.cache import entry_bytes
from kvshm.server.cache.keys import key_prefixes
from kvshm.server.l2.objects import HEADER_BYTES, BadObject, Object
from kvshm.shm_layout import arena
from kvshm.transport.protocol import messages as m

FIRST, SECOND = np.random.default_rng(0).integers(0, 256, (2, 128), np.uint8)


def of_four_ranks(replicas):
    group = m.Group(1, 0, (128,) * 4, replicas)
    (prefix,) = key_prefixes(m.Namespace(b"model", 16, (group,)))
    return Object(prefix + bytes(range(16)), 16, group)


def packed(replicas, *shards):
    pool = np.concatenate(shards)
    return of_four_ranks(replicas).pack(pool, arena.EXTENT.pack(0, len(pool))).tobytes()


def unpacked(replicas, data):
    reader = of_four_ranks(replicas)
    pool = np.zeros(entry_bytes(reader.group), np.uint8)
    reader.unpack(io.BytesIO(data), pool, arena.EXTENT.pack(0, len(pool)))
    return pool.tobytes()


def test_shared_shards_are_written_once_under_the_same_name():
    data = packed(2, FIRST, SECOND)
    assert of_four_ranks(2).name == of_four_ranks(1).name
    assert data[HEADER_BYTES:] == unpacked(2, data) == FIRST.tobytes() + SECOND.tobytes()


def test_an_object_with_a_shard_for_each_rank_fills_shared_shards():
    data = packed(1, FIRST, FIRST, SECOND, SECOND)
    assert unpacked(2, data) == FIRST.tobytes() + SECOND.tobytes()


@pytest.mark.parametrize("replicas", [1, 4])
def test_ranks_that_share_otherwise_do_not_take_shared_shards(replicas):
    with pytest.raises(BadObject, match="another entry's"):
        unpacked(replicas, packed(2, FIRST, SECOND))
