import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.vllm
@pytest.mark.parametrize("release", ["0.32", "0.35"])
def test_the_gpu_hooks_suit_vllm(release):
    env = os.environ | {"VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    if release == "0.35":
        env["PYTHONPATH"] = str(Path(sys.prefix, "extras", "vllm-0.35"))
    checks = Path(__file__).with_name("vllm_hooks.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", checks]
    result = subprocess.run(command, cwd=checks.parents[2], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert ("1 skipped" in result.stdout) == (release == "0.32")  # so the release was that one
