"""Gives each test that is marked `cuda` a driver, and says at the end which one it was."""

import os
from pathlib import Path

import pytest

from tests.cuda import stand_in

_DRIVER = "cuda_driver"  # a property of each test's report, which also comes back from a worker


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
        driver = f"a real GPU, {torch.cuda.get_device_name()}, {binding}"
        request.node.user_properties.append((_DRIVER, driver))
        if request.node.get_closest_marker("stand_in"):
            pytest.skip("it steers the stand-in driver; CUDA_VISIBLE_DEVICES= runs it")
        yield
        return
    if request.node.get_closest_marker("hardware"):
        pytest.skip("it needs a real GPU")
    request.node.user_properties.append((_DRIVER, f"the stand-in driver, NOT a GPU, {binding}"))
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


def pytest_terminal_summary(terminalreporter):
    reports = (report for group in terminalreporter.stats.values() for report in group)
    properties = (pair for report in reports for pair in getattr(report, "user_properties", ()))
    for driver in sorted({value for name, value in properties if name == _DRIVER}):
        terminalreporter.write_line(f"The CUDA tests ran on {driver}.")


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
