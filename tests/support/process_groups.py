"""Ending an engine with all of its processes, and with what vLLM keeps in /dev/shm."""

import contextlib
import os
import re
import signal
from pathlib import Path

# kvshm's own segments are the server's, and a name that ends in " (deleted)" is gone already.
_OF_VLLM = re.compile(r" (/dev/shm/(?!\S*kvshm-)\S+)$", re.MULTILINE)


@contextlib.contextmanager
def ending_group(leader_pid):
    """The block may stop the processes gently. Whatever is left after it is killed.

    vLLM never removes the files through which its ranks talk. They are known by who maps them, so
    those of another engine on this host stay.
    """
    paths = _mapped_files(leader_pid)
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(leader_pid, signal.SIGKILL)
        for path in paths:
            path.unlink(missing_ok=True)


def _mapped_files(leader_pid):
    found = set()
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # it has just ended
            if os.getpgid(int(process.name)) == leader_pid:
                found.update(map(Path, _OF_VLLM.findall((process / "maps").read_text())))
    return found
