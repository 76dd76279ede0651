import numpy as np
import pytest

from kvshm.shm_layout.pool import SLICE_BYTES
from tests.cuda import stand_in
from tests.cuda.helpers import CUDA_IPC, WAIT_S, assert_round_trip
from tests.support.memory import tokens_of
from tests.support.routes import Route
from tests.support.servers import wait_until

pytestmark = pytest.mark.cuda


def test_l1_is_pinned_once_a_worker_brings_a_gpu_and_says_so(start_server):
    server, kv = start_server(size_gb=5 / 32), CUDA_IPC.kv()  # two slices and a half
    assert server.status()["pinned_bytes"] == 0
    with CUDA_IPC.client(server, kv) as client:
        assert_round_trip(client, kv)
        wait_until(lambda: "pinned 0.1562 GiB of L1's 0.1562 GiB" in server.log)
    status = server.status()  # and it stays pinned for the next engine
    assert (status["pinned_bytes"], status["pinning_failure"]) == (160 << 20, None)
    assert not stand_in.active() or stand_in.panel(server.process.pid).registered_bytes == 160 << 20


def test_a_piece_across_two_registrations_is_split(start_server):
    server = start_server(size_gb=1 / 8)
    kv = CUDA_IPC.kv(order="BLHNC", width=2500, blocks=144)  # one run of 66 MiB
    tokens, contents = tokens_of(0, 144 * 16), kv.read()
    assert len(contents) > SLICE_BYTES and SLICE_BYTES % (16 * kv.block_bytes)
    with CUDA_IPC.client(server, kv) as client:
        wait_until(lambda: server.status()["ready_bytes"] == 2 * SLICE_BYTES)
        assert client.store(tokens, range(144)).result(WAIT_S) == len(tokens)
        kv.buffer.write(np.zeros_like(contents))
        assert client.retrieve(tokens, range(144)).result(WAIT_S) == len(tokens)
    assert np.array_equal(kv.read(), contents)


@pytest.mark.stand_in
def test_when_pinning_fails_the_server_says_why_and_goes_on(start_server):
    server = start_server(size_gb=1 / 8)
    panel = stand_in.panel(server.process.pid)
    panel.allow_pageable = 1
    panel.fail("cuMemHostRegister", stand_in.OUT_OF_MEMORY, after=1, times=1000)
    kv = CUDA_IPC.kv(order="BLHNC", width=2500, blocks=144)
    tokens, contents = tokens_of(0, 144 * 16), kv.read()
    with CUDA_IPC.client(server, kv) as client:
        assert client.store(tokens, range(144)).result(WAIT_S) == len(tokens)
        kv.buffer.write(np.zeros_like(contents))
        assert client.retrieve(tokens, range(144)).result(WAIT_S) == len(tokens)
        status = client.stats()
    assert np.array_equal(kv.read(), contents)
    assert status["pinned_bytes"] <= SLICE_BYTES
    assert "CUDA_ERROR_OUT_OF_MEMORY" in status["pinning_failure"]
    assert server.log.count("cannot pin all of L1 (cuMemHostRegister failed with CUDA_ERROR") == 1


@pytest.mark.stand_in
def test_rings_that_cannot_be_pinned_still_work(server, caplog):
    route, panel = Route("ring", on_gpu=True), stand_in.panel()
    panel.allow_pageable = 1
    panel.fail("cuMemHostRegister", stand_in.OUT_OF_MEMORY, times=2)
    kv = route.kv()
    with route.client(server, kv) as client:
        assert_round_trip(client, kv)
    assert "cannot pin all of the store ring" in caplog.text
    assert stand_in.panel(server.process.pid).contexts == 0  # the ring costs the server no context
