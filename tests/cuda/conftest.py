import pytest

from tests.cuda import stand_in


@pytest.fixture
def copying(route, server):
    """The driver's panel in the process that runs this route's DMA."""
    return stand_in.panel(server.process.pid if route.transport == "cuda_ipc" else None)
