import os

import pytest
from hypothesis import settings

from tests.support.servers import ServerProcess

pytest_plugins = ["tests.cuda.plugin"]

# Inherited by every process that a test starts: no telemetry, and listeners on loopback only.
os.environ.update(
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    LMCACHE_TRACK_USAGE="false",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
)

# The install compiles nothing ahead, and each of hundreds of processes would compile it all anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_itemcollected(item):
    """Under pytest-xdist one worker runs a whole group, so the engines' hosts start only once."""
    if "hosts" in item.fixturenames:
        item.add_marker(pytest.mark.xdist_group("engines"))


def pytest_collection_modifyitems(items):
    """Groups are the long items. They go first, so that the short ones even out the workers."""
    items.sort(key=lambda item: not item.get_closest_marker("xdist_group"))


@pytest.fixture
def start_server(tmp_path):
    """Start real `kvshm server` processes, which end with the test."""
    servers = []

    def start(*flags, **options):
        servers.append(ServerProcess(tmp_path / f"server-{len(servers)}.log", *flags, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.close()


@pytest.fixture
def server(start_server):
    return start_server()
