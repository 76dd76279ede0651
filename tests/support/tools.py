"""The programs that the long tests take from conda-forge."""

import os
import sys
from pathlib import Path


def tool(name):
    path = Path(os.environ.get("KVSHM_TEST_TOOLS", Path(sys.prefix, "extras/tools")), "bin", name)
    assert path.exists(), f"`make test-full` installs {name}"
    return path
