"""Both releases of cuda-python, over drivers with and without the batch call."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cuda import stand_in
from tests.cuda.helpers import CUDA_IPC, assert_round_trip

pytestmark = [pytest.mark.cuda, pytest.mark.stand_in]

OLD_BINDING = Path(sys.prefix, "extras", "cuda-12.9")
LOOP = {"KVSHM_CUDA_COPY": "loop"}
# cuda-python, the driver's version, more of the environment, and whether copies go in batches
SETUPS = [
    pytest.param("12.9", 12040, {}, False, id="12.9-on-12.4"),
    pytest.param("12.9", 12090, {}, True, id="12.9-on-12.9"),
    pytest.param("12.9", 13000, {}, True, id="12.9-on-13.0"),
    pytest.param("13", 12040, {}, False, id="13-on-12.4"),
    pytest.param("13", 12080, {}, True, id="13-on-12.8"),
    pytest.param("13", 13000, {"STAND_IN_CUDA_NULL_BATCH": "1"}, False, id="13-null-batch"),
    pytest.param("13", 13000, LOOP, False, id="13-loop"),
]


def environment(binding, version, more):
    variables = {"STAND_IN_CUDA_VERSION": str(version), **more}
    if binding == "12.9":
        if not OLD_BINDING.is_dir():
            pytest.skip("cuda-python 12.9 is not installed; `make test-cuda` installs it")
        variables["PYTHONPATH"] = str(OLD_BINDING)
    return variables


def run_tests(variables, *arguments):
    """In another process, since a process keeps its binding and its driver for life."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "cuda"]
    result = subprocess.run(
        [*command, *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize(("binding", "version", "more", "batched"), [SETUPS[1], *SETUPS[3:]])
def test_the_server_copies_in_batches_where_it_can(start_server, binding, version, more, batched):
    server, kv = start_server(env=environment(binding, version, more)), CUDA_IPC.kv()
    with CUDA_IPC.client(server, kv) as client:
        assert_round_trip(client, kv)
    panel = stand_in.panel(server.process.pid)
    assert (panel.batches > 0, panel.single_copies > 0) == (batched, not batched)
    if binding == "12.9":
        assert str(OLD_BINDING.resolve()) in Path(f"/proc/{server.process.pid}/maps").read_text()


@pytest.mark.full
def test_a_worker_on_the_oldest_of_everything_keeps_its_bytes_and_its_order():
    # With this setting the binding reads stream 0 as another stream than torch does.
    more = {"CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM": "1"}
    output = run_tests(
        environment("12.9", 12040, more),
        *("tests/conformance/test_routes.py", "tests/cuda/test_ordering.py"),
        *("-k", "lie_elsewhere or store_waits"),
    )
    assert "cuda-python 12.9" in output and "6 passed" in output


@pytest.mark.full
@pytest.mark.timeout(300)
@pytest.mark.parametrize(("binding", "version", "more", "batched"), SETUPS)
def test_the_conformance_suite_passes(binding, version, more, batched):
    output = run_tests(environment(binding, version, more), "tests/conformance/test_routes.py")
    assert f"cuda-python {binding}." in output
