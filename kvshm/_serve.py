"""A server in a child process, for programs that want no second command."""

import json
import os
import subprocess
import sys
from pathlib import Path

from kvshm.connector.values import parse_count
from kvshm.shm_layout.errors import Error

_STOP_TIMEOUT_S = 10.0


class Server:
    """A running server, made by `kvshm.serve`. It exits on `close`, or with this process."""

    url: str

    def __init__(self, l1_size_gb: float, chunk_size: int) -> None:
        self._parent_pid = os.getpid()
        try:
            size_gb = float(l1_size_gb)
        except (TypeError, ValueError):
            raise Error(f"l1_size_gb is {l1_size_gb!r}; give a number of GiB") from None
        settings = {
            "l1_size_gb": size_gb,
            "chunk_size": parse_count(chunk_size, "chunk_size"),
            "parent_pid": self._parent_pid,
        }
        # The child must run this very kvshm, wherever it was imported from.
        start = (
            f"import sys; sys.path[:] = {[str(Path(entry)) for entry in sys.path]!r}; "
            "from kvshm.server.child import main; main()"
        )
        self._process = subprocess.Popen(
            [sys.executable, "-c", start, json.dumps(settings)],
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
                for name in "l1_size_gb", "chunk_size":  # the server speaks of its flags
                    reason = reason.replace("--" + name.replace("_", "-"), name)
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


def serve(l1_size_gb: float = 1.0, chunk_size: int = 256) -> Server:
    """Start a server on a free loopback port, and return once it is ready."""
    return Server(l1_size_gb, chunk_size)
