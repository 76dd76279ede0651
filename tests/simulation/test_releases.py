"""Runs the `check_*` files once on each vLLM release. A process can import only one release."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

_HERE = Path(__file__).parent
_RELEASES = {"0.32": None, "0.35": Path(sys.prefix) / "extras" / "vllm-0.35"}


@contextlib.contextmanager
def _checking(release, files, **variables):
    env = os.environ | {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    env |= {"KVSHM_TEST_VLLM": release, **variables}
    if folder := _RELEASES[release]:
        assert folder.is_dir(), "run `scripts/install.sh extras .venv`"
        env["PYTHONPATH"] = str(folder)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--timeout=0"]
    with subprocess.Popen([*command, *files], cwd=_HERE.parents[1], env=env) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.vllm
@pytest.mark.timeout(600)
def test_the_connector_holds_on_each_releases_own_scheduler_and_tensors():
    files = sorted(_HERE.glob("check_*.py"))
    with _checking("0.32", files) as oldest, _checking("0.35", files) as newest:
        assert (oldest.wait(), newest.wait()) == (0, 0)


@pytest.mark.vllm
@pytest.mark.full
@pytest.mark.timeout(3600)
def test_ten_thousand_seeds_pass():
    files = [_HERE / "check_seeds.py"]
    with (
        _checking("0.32", files, KVSHM_TEST_SEEDS="0,5000") as oldest,
        _checking("0.35", files, KVSHM_TEST_SEEDS="5000,5000") as newest,
    ):
        assert (oldest.wait(), newest.wait()) == (0, 0)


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
