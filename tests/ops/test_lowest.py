"""kvshm on the lowest release of each dependency that it declares."""

import os
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

pytestmark = [pytest.mark.full, pytest.mark.timeout(1200)]

ROOT = Path(__file__).parents[2]
LOWEST = Path(os.environ.get("KVSHM_TEST_LOWEST", Path(sys.prefix, "extras/lowest")))
TESTS = (
    "conformance/test_library.py",
    "conformance/test_routes.py",
    "bench/test_command.py",
    "l2/test_bucket.py",
    "l2/test_directory.py",
    *(f"ops/test_{name}.py" for name in ("commands", "http", "server_command", "surroundings")),
)


def test_the_library_the_routes_l2_and_the_commands_work():
    found = {canonicalize_name(d.name): d.version for d in distributions(path=[str(LOWEST)])}
    command = [sys.executable, ROOT / "scripts/requirements.py", "lowest"]
    for pin in map(Requirement, subprocess.check_output(command, text=True).split()):
        assert found[canonicalize_name(pin.name)] in pin.specifier, "`make test-full` installs it"
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not full and not vllm"]
    command += [f"tests/{name}" for name in TESTS]
    env = os.environ | {"PYTHONPATH": str(LOWEST)}
    assert subprocess.run(command, cwd=ROOT, env=env).returncode == 0
