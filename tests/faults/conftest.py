import contextlib

import pytest

from tests.faults import engine, traps
from tests.faults.children import Child, Server


@pytest.fixture
def server(tmp_path):
    with contextlib.closing(Server(tmp_path / "server.log")) as server:
        yield server


@pytest.fixture
def start_client(server):
    """Start a child with an `Engine` that has not registered yet."""
    with contextlib.ExitStack() as stack:

        def start(route, *arguments):
            child = stack.enter_context(contextlib.closing(Child()))
            child.run(traps.watch_client)
            child.run(engine.create, server.url, route, *arguments)
            return child

        yield start
