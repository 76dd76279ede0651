"""Runs the `check_*` files once on each vLLM release. A process can import only one release."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

_HERE = Path(__file__).parent
_RELEASES = {"0.32": None, "0.35": Path(sys.prefix) / "extras" / "vllm-0.35"}


def _check_on(release, files, **variables):
    env = os.environ | {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1"} | variables
    env["KVSHM_TEST_VLLM"] = release
    if folder := _RELEASES[release]:
        assert folder.is_dir(), "run `scripts/install.sh extras .venv`"
        env["PYTHONPATH"] = str(folder)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--timeout=0"]
    assert subprocess.run([*command, *files], cwd=_HERE.parents[1], env=env).returncode == 0


@pytest.mark.vllm
@pytest.mark.timeout(600)
@pytest.mark.parametrize("release", _RELEASES)
def test_the_connector_holds_on_vllms_own_scheduler_and_tensors(release):
    _check_on(release, sorted(_HERE.glob("check_*.py")))


@pytest.mark.vllm
@pytest.mark.full
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(("release", "first"), [("0.32", 0), ("0.35", 5000)])
def test_ten_thousand_seeds_pass(release, first):
    _check_on(release, [_HERE / "check_seeds.py"], KVSHM_TEST_SEEDS=f"{first},5000")


@pytest.mark.parametrize("version", ["0.26.0", "0.31.9+cpu", "0.36.0rc1", "1.0.0", "dev"])
def test_an_unsupported_vllm_is_told_the_supported_range(tmp_path, version):
    (tmp_path / "vllm.py").write_text(f"__version__ = {version!r}")
    result = subprocess.run(
        [sys.executable, "-c", "import kvshm.connector.vllm.connector"],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert f"kvshm supports vLLM 0.32 to 0.35, and this is {version};" in result.stderr
