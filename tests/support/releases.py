"""The vLLM releases that the tests run on. A process can import only one of them."""

import os
import sys
from pathlib import Path

import pytest

RELEASES = tuple(f"0.{minor}" for minor in range(26, 37))
INSTALLED = "0.32"  # in the environment itself; each other release has a folder
_IN_MAKE_TEST = "0.29", "0.32", "0.36"
_EXTRAS = Path(sys.prefix) / "extras"


def environment(release, engines=False):
    """The variables that select a release. Pass `engines` if it is to run a model."""
    if release == INSTALLED:
        return {}
    folders = [_EXTRAS / f"vllm-{release}"]
    if release == "0.26" and engines:  # its kernels were built for that torch
        folders.append(_EXTRAS / "torch-2.11")
    target = "test" if release in _IN_MAKE_TEST else "test-full"
    for folder in folders:
        assert folder.is_dir(), f"{folder} is missing; run `make {target}`, which installs it"
    return {"PYTHONPATH": os.pathsep.join(map(str, folders)), "VLLM_TARGET_DEVICE": "cpu"}


def sharing_environment(release, engines=False):
    """The same, for processes that must share entries. Before 0.29 vLLM's hashes need a seed."""
    return environment(release, engines) | ({"PYTHONHASHSEED": "0"} if release < "0.29" else {})


def params(releases=RELEASES):
    return [
        pytest.param(release, marks=() if release in _IN_MAKE_TEST else pytest.mark.full)
        for release in releases
    ]
