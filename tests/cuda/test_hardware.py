"""What only NVIDIA's driver and torch's allocators can show."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.cuda.helpers import WAIT_S
from tests.support.memory import tokens_of
from tests.support.routes import GPU_ROUTES

pytestmark = [pytest.mark.cuda, pytest.mark.hardware]

ROUND_TRIP = """
import logging, sys, types
logging.basicConfig(level="INFO")
from tests.cuda.helpers import AUTO, assert_round_trip
kv = AUTO.kv()
with AUTO.client(types.SimpleNamespace(url=sys.argv[1]), kv) as client:
    assert_round_trip(client, kv)
"""


@pytest.mark.parametrize("allocator", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_memory_that_torch_maps_itself_takes_mapped(server, allocator):
    result = subprocess.run(
        [sys.executable, "-c", ROUND_TRIP, server.url],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTORCH_CUDA_ALLOC_CONF": allocator},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert "on mapped (cuda_ipc failed: CUDA IPC cannot export this memory" in result.stderr


@pytest.mark.parametrize("route", GPU_ROUTES)
def test_a_store_waits_for_compute_on_a_stream_other_than_the_default(route, server):
    kv, tokens = route.kv(), tokens_of(0, 256)
    computed = ~kv.read()
    with route.client(server, kv) as client:
        with torch.cuda.stream(torch.cuda.Stream()):
            kv.buffer.compute(computed, 0.3)
            stored = client.store(tokens, range(16))
        assert stored.result(WAIT_S) == 256
        kv.scramble(1)
        assert client.retrieve(tokens, range(16)).result(WAIT_S) == 256
    assert np.array_equal(kv.contents(range(16)), kv.by_block(computed)[:16])


@pytest.mark.parametrize("route", GPU_ROUTES)
def test_a_graph_capture_survives_a_registration_and_copies_beside_it(route, server):
    """vLLM captures its graphs while the connector's threads connect."""
    kv, tokens = route.kv(), tokens_of(0, 256)
    expected = kv.expecting(range(16, 32), kv.contents(range(16)))
    counter, graph, side = (
        torch.zeros(1, device="cuda"),
        torch.cuda.CUDAGraph(),
        torch.cuda.Stream(),
    )

    def use_the_cache():
        with torch.cuda.stream(side), route.client(server, kv) as client:
            client.store(tokens, range(16)).result(WAIT_S)
            return client.retrieve(tokens, range(16, 32)).result(WAIT_S)

    with ThreadPoolExecutor(1) as pool, torch.cuda.graph(graph, capture_error_mode="global"):
        counter += 1
        assert pool.submit(use_the_cache).result(WAIT_S) == 256
        counter += 1
    graph.replay()
    assert counter.item() == 2
    assert np.array_equal(kv.read(), expected)
