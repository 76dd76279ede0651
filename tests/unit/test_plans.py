"""Descriptions, plans and both host copiers, against numpy and torch."""

from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvshm import Error
from kvshm.connector.tensors import describe
from kvshm.transport.copy import host_copy, paged
from kvshm.transport.copy.plan import Direction, Pieces, Plan, Span, pair
from tests.support.memory import PagedKV

SMALL_KVS = [
    PagedKV(order=order, layers=2, blocks=6, heads=1, block_size=2, width=2)
    for order in ("LBHNC", "BLHNC", "LHNBC")
]


def stream(addresses, sizes):
    return [
        byte for at, size in zip(addresses, sizes, strict=True) for byte in range(at, at + size)
    ]


@st.composite
def scattered(draw, size_bytes=60):
    cuts = sorted(draw(st.sets(st.integers(1, size_bytes - 1))))
    sizes = np.diff([0, *cuts, size_bytes])
    starts = draw(st.lists(st.integers(0, 999), min_size=len(sizes), max_size=len(sizes)))
    return Pieces(np.array(starts), sizes)


@given(scattered(), scattered())
def test_a_plan_pairs_each_byte_with_its_twin_in_the_fewest_pieces(destination, source):
    plan = pair(destination, source)
    assert stream(plan.destinations, plan.sizes) == stream(*destination)
    assert stream(plan.sources, plan.sizes) == stream(*source)
    assert len(plan.sizes) == len({*destination.sizes.cumsum(), *source.sizes.cumsum()})


@given(scattered(), st.integers(0, 20), st.integers(1, 40))
def test_a_split_keeps_the_stream_and_crosses_no_edge(pieces, origin, step):
    split = pieces.split(origin, step)
    assert stream(*split) == stream(*pieces)
    assert ((split.addresses - origin) % step + split.sizes <= step).all() and split.sizes.all()


def test_streams_of_different_lengths_and_extents_outside_the_pool_are_refused():
    with pytest.raises(Error, match="has 11 bytes and the other 10"):
        pair(Pieces.single(0, 10), Pieces.single(0, 11))
    for extent in ([-1, 8], [0, 0], [96, 5], [2**63 - 1, 2**63 - 1], [0]):
        with pytest.raises(Error, match="outside L1"):
            Pieces.from_extents(np.array(extent).tobytes(), Span(4096, 100))


@given(st.permutations(range(4)), st.lists(st.integers(1, 2), min_size=4, max_size=4), st.data())
def test_a_block_of_any_strided_tensor_is_exactly_its_own_bytes(order, steps, data):
    tensor = torch.zeros(4, 4, 4, 4, dtype=torch.int16).permute(order)
    tensor = tensor[tuple(slice(step - 1, None, step) for step in steps)]
    block_ids = data.draw(st.lists(st.integers(0, len(tensor) - 1), unique=True))
    pieces = describe([[(tensor, 1)]], len(tensor)).memory.pieces([np.array(block_ids, np.int64)])
    expected = [
        byte
        for block in block_ids
        for byte in sorted(
            tensor[block][index].data_ptr() + n
            for index in np.ndindex(tensor.shape[1:])
            for n in (0, 1)
        )
    ]
    assert stream(*pieces) == expected


@st.composite
def transfers(draw):
    """Sound ones mostly, but with any one thing wrong now and then."""
    kvs = draw(st.lists(st.sampled_from(SMALL_KVS), min_size=1, max_size=3))
    memory = describe([[(tensor, 1) for tensor in kv.tensors] for kv in kvs], 6).memory
    block_ids = [np.array(draw(st.lists(st.integers(0, 5), min_size=1)), np.int64) for _ in kvs]
    size_bytes = sum(len(ids) * kv.block_bytes for ids, kv in zip(block_ids, kvs, strict=True))
    extents = np.stack(draw(scattered(size_bytes)), axis=1)
    if fault := draw(st.sampled_from([0, 0, 0, -1, 6, 1 << 62, -(1 << 63)])):
        target = draw(st.sampled_from([extents.reshape(-1), *block_ids]))
        target[draw(st.integers(0, len(target) - 1))] = fault
    span = Span(1 << 40, 1000 + size_bytes, draw(st.sampled_from([0, 7, 64])))
    return memory, (draw(st.sampled_from(Direction)), block_ids, extents.tobytes(), span)


@settings(max_examples=300)
@given(transfers())
def test_the_c_planner_and_the_plain_one_agree(transfer):
    memory, arguments = transfer

    def outcome():
        try:
            return [column.tolist() for column in memory.plan(*arguments)]
        except Error as error:
            return str(error)

    native = outcome()
    _, block_ids, extents, span = arguments
    refused = paged._native_plan(memory.groups, 6, block_ids, extents, *span) is None
    assert refused == isinstance(native, str)
    with mock.patch.object(paged, "_native_plan", None):
        assert outcome() == native


def test_adjacent_layers_and_blocks_merge():
    kv = PagedKV(order="BLHNC")
    memory = describe([[(tensor, 1) for tensor in kv.tensors]], kv.blocks).memory
    sizes = memory.pieces([np.array([4, 5, 6, 2, 9, 10])]).sizes
    assert (sizes // kv.block_bytes).tolist() == [3, 1, 2]


@pytest.mark.parametrize("copier", ["native", "fallback"])
@pytest.mark.parametrize("largest_bytes", [100, 5000, 3 << 20])
def test_a_copier_writes_its_pieces_and_nothing_else(copier, largest_bytes, monkeypatch):
    if copier == "fallback":
        monkeypatch.setattr(host_copy, "_native", None)
    else:
        assert host_copy.FALLBACK_NOTICE is None
    random = np.random.default_rng(largest_bytes)
    sizes = random.integers(1, largest_bytes, 12 if largest_bytes > 5000 else 300)
    starts = (sizes + random.integers(0, 70, len(sizes))).cumsum() - sizes
    source = np.frombuffer(random.bytes(int(starts[-1] + sizes[-1]) + 70), np.uint8)
    origins = random.integers(0, len(source) - sizes)
    target, expected = np.zeros_like(source), np.zeros_like(source)
    for start, origin, size in zip(starts, origins, sizes, strict=True):
        expected[start : start + size] = source[origin : origin + size]
    plan = Plan(starts + target.ctypes.data, origins + source.ctypes.data, sizes)
    host_copy.start_helpers()
    for wait in [host_copy.submit(plan.part(*span)) for span in ((0, 5), (5, 7), (7, None))]:
        wait()
    assert np.array_equal(target, expected)
