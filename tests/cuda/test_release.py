"""The server opens each allocation once, on the right GPU, and lets go when its worker does."""

import functools
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import kvshm
from tests.cuda import stand_in
from tests.cuda.buffers import device_buffer
from tests.cuda.helpers import CUDA_IPC, WAIT_S, assert_round_trip
from tests.support.memory import PagedKV, tokens_of
from tests.support.servers import wait_until

pytestmark = pytest.mark.cuda
RELEASE_S = 2.0  # what an engine's restart may count on


@pytest.fixture
def worker(server):
    command = [sys.executable, "-m", "tests.cuda.worker", server.url]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], bufsize=0, **pipes) as process:
        try:
            assert process.stdout.readline() == b"registered\n"
            yield process
        finally:
            process.kill()


def test_a_killed_worker_is_let_go_within_two_seconds(server, worker):
    panel = stand_in.panel(server.process.pid) if stand_in.active() else None
    assert server.status()["clients"] == 1 and (not panel or panel.open_handles == 1)
    worker.kill()
    worker.wait()
    # A client leaves the status only once its handles are closed.
    wait_until(lambda: not (panel.open_handles if panel else server.status()["clients"]), RELEASE_S)
    assert "closing the route" not in server.log


@pytest.mark.stand_in
def test_a_killed_workers_copy_is_drained_first_and_never_shows(server, worker):
    panel = stand_in.panel(server.process.pid)
    panel.hold_copies = 1
    try:
        worker.stdin.write(b"store\n")
        wait_until(lambda: panel.queued_copies)
        worker.kill()
        worker.wait()
        time.sleep(0.5)  # several of the server's checks
        assert panel.open_handles == 1 and server.status()["used_bytes"] > 0
    finally:
        panel.hold_copies = 0
    wait_until(lambda: server.status()["clients"] == 0)
    assert (panel.open_handles, panel.streams, server.status()["used_bytes"]) == (0, 0, 0)


def test_layers_in_separate_allocations_are_each_opened_once(server):
    parts = [CUDA_IPC.kv(width=640, seed=seed) for seed in range(3)]  # torch pools smaller ones
    layers = [tensor for layer in zip(*(p.tensors for p in parts), strict=True) for tensor in layer]
    expected = [part.expecting(range(16, 32), part.contents(range(16))) for part in parts]
    with kvshm.connect(server.url, "model", "cuda_ipc") as client:
        client.register(layers)
        client.register(layers)  # the old session has them open while the new one starts
        assert client.store(tokens_of(0, 256), range(16)).result(WAIT_S) == 256
        assert client.retrieve(tokens_of(0, 256), range(16, 32)).result(WAIT_S) == 256
        assert not stand_in.active() or stand_in.panel(server.process.pid).open_handles == 3
    assert all(map(np.array_equal, (part.read() for part in parts), expected))
    # At once, since the caller may free the tensors next.
    assert not stand_in.active() or stand_in.panel(server.process.pid).open_handles == 0


def test_gpus_are_matched_by_uuid_in_any_visible_order(start_server):
    if not stand_in.active() and torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    if stand_in.active():
        order = "3,1,0"
    else:
        order = ",".join(f"GPU-{torch.cuda.get_device_properties(n).uuid}" for n in (1, 0))
    server = start_server(env={"CUDA_VISIBLE_DEVICES": order})
    first, second = (PagedKV(functools.partial(device_buffer, device=n), seed=n) for n in (0, 1))
    with CUDA_IPC.client(server, first) as writer, CUDA_IPC.client(server, second) as reader:
        assert_round_trip(writer, first)
        assert reader.retrieve(tokens_of(0, 512), range(32)).result(WAIT_S) == 512
    assert np.array_equal(second.contents(range(32)), first.contents(range(32)))
    assert not stand_in.active() or stand_in.panel(server.process.pid).contexts == 0b11
