import contextlib

import pytest

from tests.faults import engine, traps
from tests.faults.children import Child, Server
from tests.support.kept import own_name


@pytest.fixture
def kept():
    """Whether the server keeps its pool. Tests override it."""
    return False


@pytest.fixture
def server(tmp_path, kept):
    with (
        own_name() as name,
        contextlib.closing(Server(tmp_path / "server.log", name if kept else None)) as server,
    ):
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
