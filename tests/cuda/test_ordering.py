"""Copies wait for the engine's compute, and futures wait for the copies."""

import contextlib

import numpy as np
import pytest

import kvshm
from kvshm.transport.client.connection import SILENCE_S
from kvshm.transport.copy.plan import Pieces, pair
from kvshm.transport.cuda import copier
from kvshm.transport.cuda.driver import device_at
from tests.cuda import stand_in
from tests.cuda.helpers import CUDA_IPC, WAIT_S, assert_round_trip
from tests.support.memory import shuffled, tokens_of
from tests.support.routes import GPU_ROUTES
from tests.support.servers import wait_until

pytestmark = pytest.mark.cuda
both_routes = pytest.mark.parametrize("route", GPU_ROUTES)
COMPUTE_S = 0.3
TOKENS = tokens_of(0, 256)


def assert_still_open(future, seconds):
    with pytest.raises(TimeoutError):
        future.result(seconds)


@both_routes
def test_a_store_waits_for_the_compute_that_writes_its_blocks(route, server):
    kv = route.kv()
    computed = ~kv.read()
    with route.client(server, kv) as client:
        kv.buffer.compute(computed, COMPUTE_S)
        assert client.store(TOKENS, range(16)).result(WAIT_S) == 256
        kv.scramble(1)
        assert client.retrieve(TOKENS, range(16)).result(WAIT_S) == 256
    assert np.array_equal(kv.contents(range(16)), kv.by_block(computed)[:16])


@both_routes
def test_a_load_waits_for_zeroing_that_was_queued_before_it(route, server):
    kv = route.kv()
    contents = kv.contents(range(16))
    with route.client(server, kv) as client:
        client.store(TOKENS, range(16)).result(WAIT_S)
        kv.buffer.compute(np.zeros_like(kv.read()), COMPUTE_S)
        assert client.retrieve(TOKENS, range(16, 32)).result(WAIT_S) == 256
    assert np.array_equal(kv.contents(range(16, 32)), contents)


@both_routes
@pytest.mark.stand_in
def test_nothing_is_done_or_visible_until_its_dma_has_ended(route, server, copying):
    kv = route.kv()
    expected = kv.expecting(range(16, 32), kv.contents(range(16)))
    with route.client(server, kv) as client:
        for operation, first, cached in ((client.store, 0, 0), (client.retrieve, 16, 256)):
            copying.hold_copies = 1
            try:
                future = operation(TOKENS, range(first, first + 16))
                wait_until(lambda: copying.queued_copies)
                assert_still_open(future, 0.2)
                assert client.lookup(TOKENS) == cached  # which the control loop is free to answer
            finally:
                copying.hold_copies = 0
            assert future.result(WAIT_S) == 256
    assert np.array_equal(kv.read(), expected)


@both_routes
@pytest.mark.stand_in
def test_a_load_does_not_queue_behind_a_store(route, server, copying):
    kv = route.kv(order="BLHNC")  # so that each transfer is one batch
    with route.client(server, kv) as client:
        client.store(TOKENS, range(16)).result(WAIT_S)
        copying.hold_copies = 1
        try:
            futures = client.store(tokens_of(1, 256), range(16)), client.retrieve(TOKENS, range(16))
            wait_until(lambda: copying.queued_copies == 2)
            assert copying.streams == 2
        finally:
            copying.hold_copies = 0
        assert [future.result(WAIT_S) for future in futures] == [256, 256]


@both_routes
@pytest.mark.stand_in
def test_batches_are_bounded_and_leave_no_event_or_context_behind(route, server, copying):
    kv = route.kv(order="LHNBC", layers=8, width=8)  # 256 pieces a block
    with route.client(server, kv) as client:
        assert_round_trip(client, kv)
        assert copying.largest_batch == copier.BATCH_PIECES < 32 * 256
        events = copying.events, stand_in.panel().events
        assert_round_trip(client, kv, seed=1)
        assert (copying.events, stand_in.panel().events) == events  # they are used again
    assert (copying.events, stand_in.panel().events) == (0, 0)
    assert stand_in.library().stand_in_thread_state() == 0
    wait_until(lambda: (copying.streams, stand_in.panel().registered_bytes) == (0, 0))


@both_routes
@pytest.mark.stand_in
def test_batches_start_small_and_double_so_that_the_dma_starts_early(route, server, copying):
    kv = route.kv(order="LHNBC", layers=8, width=8)
    with route.client(server, kv) as client:
        copying.batches = copying.batched_copies = 0
        assert client.store(TOKENS, range(16)).result(WAIT_S) == 256
        sizes = [16, 32, 64, 128, *[256] * 15, 16]
        assert (copying.batches, copying.batched_copies) == (len(sizes), sum(sizes))


@pytest.mark.stand_in
def test_a_load_stays_open_while_a_stopped_server_could_still_write(server):
    kv, panel = CUDA_IPC.kv(), stand_in.panel(server.process.pid)
    blocks = shuffled(kv, 1, 16)
    expected = kv.expecting(blocks, kv.contents(range(16)))
    with CUDA_IPC.client(server, kv) as client:
        client.store(TOKENS, range(16)).result(WAIT_S)
        panel.hold_copies = 1
        try:
            load = client.retrieve(TOKENS, blocks)
            wait_until(lambda: panel.queued_copies)
            server.pause()
            assert_still_open(load, SILENCE_S + 1)  # past the point where the session is given up
            server.resume()
            assert_still_open(load, 0.5)  # it answers now, but its DMA is still queued
        finally:
            panel.hold_copies = 0
            server.resume()
        error = load.exception(WAIT_S)
        # By the bytes, as the driver may by now be busy with the next session's test copy.
        assert np.array_equal(kv.read(), expected)
        assert isinstance(error, kvshm.Error) or load.result() == 256
        wait_until(lambda: client.lookup(TOKENS))
        assert_round_trip(client, kv, seed=1)


@both_routes
@pytest.mark.stand_in
def test_the_next_copies_are_queued_while_one_runs(route, server, copying):
    kv = route.kv(order="BLHNC", width=1024, layers=2)  # 2 MiB a chunk: a slot, and one batch
    with route.client(server, kv) as client:
        if route.transport == "ring":
            copying.hold_copies = 1
            stores = [client.store(tokens_of(0, 1024), range(64))]
        else:
            copying.copy_delay_us = 300_000  # under which the others arrive
            stores = [client.store(tokens_of(seed, 256), range(16)) for seed in range(4)]
        try:
            wait_until(lambda: copying.queued_copies >= (4 if route.transport == "ring" else 2))
        finally:
            copying.hold_copies = copying.copy_delay_us = 0
        assert sum(store.result(WAIT_S) for store in stores) == 1024


@pytest.mark.stand_in
def test_a_fault_fails_every_plan_in_flight_as_the_driver_does_not_say_whose_it_was():
    kv, panel, page = CUDA_IPC.kv(), stand_in.panel(), np.zeros(64, np.uint8)
    plan = pair(Pieces.single(page.ctypes.data, 64), Pieces.single(kv.buffer.data_ptr(), 64))
    panel.allow_pageable = 1
    with device_at(0).current(), contextlib.closing(copier.CudaCopier(device_at(0))) as submit:
        panel.fail("dma", stand_in.ECC_UNCORRECTABLE, after=1)
        waits = submit(plan), submit(plan)
        wait_until(lambda: not panel.queued_copies)
        for wait in waits:
            with pytest.raises(kvshm.Error, match="ECC_UNCORRECTABLE"):
                wait()
        submit(plan)()
