"""A server in a child process, for programs that want no second command."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import SupportsFloat

from kvshm.shm_layout.errors import Error

_STOP_TIMEOUT_S = 10.0


class _DefaultSize(float):
    """A size that the caller has not chosen, so that a kept pool's own goes before it."""


_DEFAULT_SIZE_GB = _DefaultSize(1.0)


class Server:
    """A running server, made by `kvshm.serve`. It exits on `close`, or with this process."""

    url: str

    def __init__(self, l1_size_gb: float | str, chunk_size: int, **options: object) -> None:
        self._parent_pid = os.getpid()
        if l1_size_gb is None or chunk_size is None:
            name = "l1_size_gb" if l1_size_gb is None else "chunk_size"
            raise Error(f"{name} is None; give a number, or leave it out")
        settings = {"l1_size_gb": l1_size_gb, "chunk_size": chunk_size, **options}
        told = json.dumps([settings, l1_size_gb is not _DEFAULT_SIZE_GB], default=_plain)
        # The child must run this very kvshm, wherever it was imported from.
        start = (
            f"import sys; sys.path[:] = {[str(Path(entry)) for entry in sys.path]!r}; "
            "from kvshm.server.process.child import main; main()"
        )
        self._process = subprocess.Popen(
            [sys.executable, "-c", start, str(os.getpid())],
            env=os.environ | {"_KVSHM_OPTIONS": told},  # any user can read a command line
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the parent, which may still need the server
        )
        assert self._process.stdout
        try:
            with self._process.stdout as output:
                answer = json.loads(output.readline() or "{}")
            if "url" not in answer:
                reason = answer.get("error", "the server exited at start; its error is above")
                for name in settings:  # the server speaks of its flags
                    reason = re.sub(rf"--{name.replace('_', '-')}(?![\w-])", name, reason)
                raise Error(reason)
        except BaseException:
            self.close()
            raise
        self.url = answer["url"]

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if os.getpid() != self._parent_pid:
            return
        self._process.terminate()
        try:
            self._process.wait(_STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


def _plain(value: object) -> float | str:
    return float(value) if isinstance(value, SupportsFloat) else str(value)


def serve(
    l1_size_gb: float | str = _DEFAULT_SIZE_GB,
    chunk_size: int = 256,
    *,
    host: str = "127.0.0.1",
    port: int = 0,
    eviction_policy: str = "LRU",
    eviction_trigger_watermark: float = 1.0,
    retained_share: float = 0.5,
    keep_l1: str | None = None,
    http_host: str = "127.0.0.1",
    http_port: int = 0,
    shm_group: str | int | None = None,
    l2: str | os.PathLike[str] | None = None,
    l2_size_gb: float | str | None = None,
    l2_deadline_s: float | None = None,
    log_level: str = "warning",
) -> Server:
    """Start a server, by default on a free loopback port, and return once it is ready.

    The keywords are the flags of `kvshm server`.
    """
    if isinstance(l2, os.PathLike):
        l2 = Path(l2).expanduser().absolute()
    return Server(**locals())
