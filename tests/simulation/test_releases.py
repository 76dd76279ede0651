"""Runs the `check_*` files once on each vLLM release. A process can import only one release.

Each file is a test here, whose failure names the checks in it that failed.
"""

import functools
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.support import releases

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(3600)]

_HERE = Path(__file__).parent
_FILES = sorted(_HERE.glob("check_*.py"))
_SEEDS = 1000  # for each release, in a long run


def _run(release, first_seed, seeds, *marks):
    """A run is a group, so one worker starts it, and it keeps that worker's core busy."""
    name = f"{release}-{seeds}-seeds"
    marks = [pytest.mark.xdist_group(name), *marks]
    return pytest.param(release, range(first_seed, first_seed + seeds), id=name, marks=marks)


_RUNS = [
    *(_run(release, 0, 300) for release in ("0.32", "0.36")),
    *(
        _run(release, number * _SEEDS, _SEEDS, pytest.mark.full)
        for number, release in enumerate(releases.RELEASES)
    ),
]


@pytest.fixture(scope="module")
def results_of(tmp_path_factory):
    """The first test that asks for a run waits for all of its files."""

    @functools.cache
    def run(release, seeds):
        path = tmp_path_factory.mktemp("simulation") / "results.xml"
        env = {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        env |= {"KVSHM_TEST_VLLM": release, "KVSHM_TEST_SEEDS": f"{seeds.start},{len(seeds)}"}
        env = os.environ | env | releases.environment(release)
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--timeout=1200"]
        command += [f"--junit-xml={path}", "-o", "junit_logging=all", *_FILES]
        try:
            done = subprocess.run(command, cwd=_HERE.parents[1], env=env, timeout=3 * len(seeds))
        except subprocess.TimeoutExpired:
            return "timed out", path  # an exception would have each file's test start it again
        return done.returncode, path

    return run


@pytest.mark.parametrize("file", [path.stem for path in _FILES])
@pytest.mark.parametrize(("release", "seeds"), _RUNS)
def test_the_connector_holds_on_vllms_own_scheduler_and_tensors(results_of, release, seeds, file):
    code, path = results_of(release, seeds)
    assert code in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED), "see the first test's output"
    # A file that is skipped whole has its own name where a check's would be.
    checks = [
        case
        for case in ElementTree.parse(path).iter("testcase")
        if file in f"{case.get('classname')}.{case.get('name')}".split(".")
    ]
    assert checks, f"{file} did not run"
    failures = [
        "\n".join([f"{file}.py::{check.get('name')} failed:", *check.itertext()])
        for check in checks
        if check.find("failure") is not None or check.find("error") is not None
    ]
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
