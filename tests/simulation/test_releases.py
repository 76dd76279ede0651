"""Runs the `check_*` files once on each vLLM release. A process can import only one release."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import releases

pytestmark = pytest.mark.vllm

_HERE = Path(__file__).parent
_SEEDS = 10_000 // len(releases.RELEASES)
# Two at a time, since each process keeps one core busy.
_PAIRS = list(zip(releases.RELEASES[:5], releases.RELEASES[5:], strict=True))


@contextlib.contextmanager
def _checking(release, seeds):
    env = os.environ | {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    env |= {"KVSHM_TEST_VLLM": release, "KVSHM_TEST_SEEDS": seeds, **releases.environment(release)}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--timeout=1200"]
    files = sorted(_HERE.glob("check_*.py"))
    with subprocess.Popen([*command, *files], cwd=_HERE.parents[1], env=env) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.timeout(600)
def test_the_connector_holds_on_vllms_own_scheduler_and_tensors():
    with _checking("0.32", "0,300") as installed, _checking("0.35", "0,300") as newest:
        assert (installed.wait(), newest.wait()) == (0, 0)


@pytest.mark.full
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("pair", _PAIRS, ids="-".join)
def test_every_release_passes_the_checks_and_a_thousand_seeds_of_its_own(pair):
    with contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(_checking(release, f"{first},{_SEEDS}"))
            for release in pair
            for first in [_SEEDS * releases.RELEASES.index(release)]
        ]
        assert [process.wait() for process in processes] == [0, 0]
