"""An object in a process of its own, which may be another environment's."""

import os
import pkgutil
import socket
import subprocess
import sys
import tempfile
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# No telemetry, and listeners on loopback only.
QUIET = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LMCACHE_TRACK_USAGE": "false",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
_TIMEOUT_S = 900


class Process:
    """A child whose output is kept, to be shown if it fails."""

    def __init__(self, command, env=None, pass_fds=()):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115 (closed with the process)
        self.process = subprocess.Popen(
            list(map(str, command)),
            cwd=ROOT,
            env=os.environ | QUIET | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            pass_fds=pass_fds,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        self._log.close()

    @property
    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    def failure(self, what):
        return RuntimeError(f"{what}\nThe end of its output:\n{self.log[-3000:]}")

    def stop(self):
        self.process.terminate()
        self._reap()

    def _reap(self):
        try:
            self.process.wait(30)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


class Remote(Process):
    """`factory`, as "module:name", is called with `arguments`; the result must have `close`."""

    def __init__(self, factory, *arguments, python=sys.executable, env=None):
        ours, theirs = socket.socketpair()
        with theirs:
            super().__init__([python, "-m", __name__, theirs.fileno()], env, [theirs.fileno()])
        self._factory = factory
        self._connection = Connection(ours.detach())
        self._connection.send((factory, arguments))
        self._starting = True

    def ready(self):
        """Several can start side by side, but nothing is timed until all are ready."""
        if self._starting:
            self._starting = False
            self.finish()
        return self

    def call(self, method, *arguments):
        self.begin(method, *arguments)
        return self.finish()

    def begin(self, method, *arguments):
        self.ready()._connection.send((method, arguments))

    def finish(self):
        if not self._connection.poll(_TIMEOUT_S):
            raise self.failure(f"{self._factory} gave no answer in {_TIMEOUT_S} s")
        try:
            error, result = self._connection.recv()
        except (EOFError, ConnectionError):
            raise self.failure(f"{self._factory} exited") from None
        if error:
            raise self.failure(f"{self._factory} failed:\n{error}")
        return result

    def stop(self):
        self._connection.close()
        self._reap()


def call_all(remotes, method, *arguments):
    for remote in remotes:
        remote.begin(method, *arguments)
    return [remote.finish() for remote in remotes]


def _serve(connection):
    served = None
    try:
        while True:
            name, arguments = connection.recv()
            try:
                if served is None:
                    served, result = pkgutil.resolve_name(name)(*arguments), None
                else:
                    result = getattr(served, name)(*arguments)
            except Exception:
                connection.send((traceback.format_exc(), None))
            else:
                connection.send((None, result))
    except (EOFError, ConnectionError):
        pass  # the parent is done with it
    finally:
        if served is not None:
            served.close()


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
