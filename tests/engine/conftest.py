import functools

import pytest

from tests.engine.harness import Host
from tests.engine.models import write_model


@pytest.fixture(scope="session")
def hosts(tmp_path_factory):
    with Host(tmp_path_factory.mktemp("host")) as one, Host(tmp_path_factory.mktemp("host")) as two:
        yield one, two


@pytest.fixture(scope="session")
def host(hosts):
    return hosts[0]


@pytest.fixture(scope="session")
def other_host(hosts):
    """For an engine that must share nothing with the first but the server, as after a restart."""
    return hosts[1]


@pytest.fixture(scope="session")
def model_named(host, tmp_path_factory):
    return functools.cache(lambda name: host.run(write_model, name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def llama(model_named):
    return model_named("llama")


@pytest.fixture(scope="session")
def uncached(host, llama):
    """A Llama engine with no connector: the source of right answers."""
    with host.start(llama) as engine:
        yield engine
