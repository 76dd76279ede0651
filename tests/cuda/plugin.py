"""Gives each test that is marked `cuda` a driver, and says at the end which one it was."""

import os
from pathlib import Path

import pytest

from tests.cuda import stand_in

_DRIVER = pytest.StashKey[str]()


@pytest.fixture(scope="session")
def stand_in_environment(tmp_path_factory):
    return stand_in.build(tmp_path_factory.mktemp("stand-in"))


@pytest.fixture(autouse=True)
def cuda_driver(request):
    """The processes that the test starts inherit the same driver."""
    if not request.node.get_closest_marker("cuda"):
        yield
        return
    import torch
    from cuda import bindings

    binding = f"cuda-python {bindings.__version__}"
    if not stand_in.active() and _has_gpu():
        request.config.stash[_DRIVER] = f"a real GPU, {torch.cuda.get_device_name()}, {binding}"
        if request.node.get_closest_marker("stand_in"):
            pytest.skip("it steers the stand-in driver; CUDA_VISIBLE_DEVICES= runs it")
        yield
        return
    if request.node.get_closest_marker("hardware"):
        pytest.skip("it needs a real GPU")
    request.config.stash[_DRIVER] = f"the stand-in driver, NOT a GPU, {binding}"
    with pytest.MonkeyPatch.context() as patch:
        for name, value in request.getfixturevalue("stand_in_environment").items():
            patch.setenv(name, value)
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        stand_in.library()
        yield
        _check_and_reset_panels()


def pytest_configure(config):
    config.addinivalue_line("markers", "stand_in: steers the stand-in driver, so not for a GPU")
    config.addinivalue_line("markers", "hardware: needs a real GPU, so not for the stand-in")


def pytest_terminal_summary(terminalreporter, config):
    if _DRIVER in config.stash:
        terminalreporter.write_line(f"The CUDA tests ran on {config.stash[_DRIVER]}.")


def _has_gpu():
    import torch

    # torch would load NVIDIA's driver to answer, after which the stand-in could not be loaded.
    return os.environ.get("CUDA_VISIBLE_DEVICES") != "" and torch.cuda.is_available()


def _check_and_reset_panels():
    misuses = 0
    for path in Path(os.environ[stand_in.DIRECTORY_VARIABLE]).glob("[0-9]*"):
        panel = stand_in.panel(path.name)
        misuses += panel.misuses
        panel.misuses = 0
        panel.reset()
        if int(path.name) != os.getpid():
            path.unlink()
    assert not misuses, "a process misused the driver: see where libcuda.c counts misuses"
