import itertools
import random

import numpy as np
import pytest

from kvshm.shm_layout.arena import EXTENT, Arena, cut, total_bytes


def test_the_arena_spans_holes_and_joins_them_again():
    arena = Arena()
    arena.grow(400)
    parts = [arena.allocate(100) for _ in range(4)]
    arena.free(parts[0])
    arena.free(parts[2])
    spanning = arena.allocate(150)
    assert list(EXTENT.iter_unpack(spanning)) == [(200, 100), (0, 50)]
    assert list(EXTENT.iter_unpack(cut(spanning, 90, 120))) == [(290, 10), (0, 20)]
    for extents in (parts[3], spanning, parts[1]):
        arena.free(extents)
    assert arena.allocate(400) == EXTENT.pack(0, 400)


@pytest.mark.parametrize("sizes", [(1_000_000, 700_032), (300_032, 200_000), (924_672, 16_384)])
def test_mixed_sizes_keep_pieces_large_and_the_pool_full(sizes):
    arena, chance, held, pieces = Arena(), random.Random(0), [], []
    arena.grow(64 << 20)
    for turn in range(8000):
        size_bytes = chance.choice(sizes)
        while arena.free_bytes < size_bytes:
            arena.free(held.pop(chance.randrange(len(held) // 4)))
        held.append(arena.allocate(size_bytes))
        assert total_bytes(held[-1]) == size_bytes
        if turn > 6000 and size_bytes == sizes[0]:
            pieces += [size for _, size in EXTENT.iter_unpack(held[-1])]
            assert arena.used_bytes >= 0.95 * arena.size_bytes
    assert np.median(pieces) >= 64 << 10
    assert arena.used_bytes == sum(map(total_bytes, held))
    spans = sorted(EXTENT.iter_unpack(b"".join(held)))
    assert all(at + size <= after for (at, size), (after, _) in itertools.pairwise(spans))
    for extents in held:
        arena.free(extents)
    assert arena.allocate(64 << 20) == EXTENT.pack(0, 64 << 20)
