"""The routes that the shared suites run over."""

import contextlib
from typing import NamedTuple

import pytest

import kvshm
from tests.cuda.buffers import device_buffer
from tests.support.memory import HostBuffer, PagedKV


class Route(NamedTuple):
    transport: str
    on_gpu: bool = False

    def kv(self, **layout):
        return PagedKV(device_buffer if self.on_gpu else HostBuffer, **layout)

    @contextlib.contextmanager
    def client(self, server, kv, namespace="model", **options):
        with kvshm.connect(server.url, namespace, self.transport, **options) as client:
            client.register(kv.tensors, kv.block_size)
            yield client


GPU_ROUTES = [
    pytest.param(Route("cuda_ipc", on_gpu=True), id="cuda_ipc", marks=pytest.mark.cuda),
    pytest.param(Route("mapped", on_gpu=True), id="gpu_mapped", marks=pytest.mark.cuda),
    pytest.param(Route("ring", on_gpu=True), id="gpu_ring", marks=pytest.mark.cuda),
]
ROUTES = [
    pytest.param(Route("mapped"), id="mapped"),
    pytest.param(Route("ring"), id="ring"),
    *GPU_ROUTES,
]
