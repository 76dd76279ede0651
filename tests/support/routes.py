"""The routes that the shared suites run over."""

import contextlib
from typing import NamedTuple

import pytest

import kvshm
from tests.support.memory import HostBuffer, PagedKV


class Route(NamedTuple):
    transport: str
    on_gpu: bool = False

    def kv(self, **layout):
        return PagedKV(HostBuffer, **layout)

    @contextlib.contextmanager
    def client(self, server, kv, namespace="model", **options):
        with kvshm.connect(server.url, namespace, self.transport, **options) as client:
            client.register(kv.tensors, kv.block_size)
            yield client


ROUTES = [
    pytest.param(Route("mapped"), id="mapped"),
    pytest.param(Route("ring"), id="ring"),
]
