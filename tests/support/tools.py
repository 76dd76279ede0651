"""The programs that the long tests take from conda-forge."""

import os
import sys
from pathlib import Path

FOLDER = Path(os.environ.get("KVSHM_TEST_TOOLS", Path(sys.prefix, "extras/tools")), "bin")


def tool(name):
    path = FOLDER / name
    assert path.exists(), f"`make test-full` installs {name}"
    return path
