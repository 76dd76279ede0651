"""Namespaces of a test's own, for default ports, `--host 0.0.0.0` and a private /dev/shm."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest

_INSIDE = "KVSHM_TEST_OWN_NETWORK"
# SIOCSIFFLAGS with IFF_UP, since `ip` is not everywhere.
_LOOPBACK_UP = (
    "import fcntl, socket, struct; "
    'fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))'
)


def isolated(command, network=True, shm=None):
    """The command, with a loopback of its own and no other interface, or with its own /dev/shm."""
    steps = [f"'{sys.executable}' -c '{_LOOPBACK_UP}'"] * network
    steps += [f"mount -t tmpfs -o size={shm} tmpfs /dev/shm"] * bool(shm)
    unshare = ["unshare", "--map-root-user", *["--net"] * network, *["--mount"] * bool(shm)]
    wrapper = [*unshare, "sh", "-c", " && ".join([*steps, 'exec "$@"']), "sh"]
    if (trial := subprocess.run([*wrapper, "true"], capture_output=True, text=True)).returncode:
        pytest.skip(f"this host allows no such namespace: {trial.stderr}")
    return [*wrapper, *map(str, command)]


def in_own_network(test=None, shm=None):
    """Run the test in a second pytest, which has a loopback of its own and no other interface."""
    if test is None:
        return functools.partial(in_own_network, shm=shm)
    if _INSIDE in os.environ:
        return test

    @functools.wraps(test)
    def outside(**_):
        node = os.environ["PYTEST_CURRENT_TEST"].rpartition(" ")[0]
        command = isolated([sys.executable, "-m", "pytest", "-q", "-m", "", node], shm=shm)
        env, root = os.environ | {_INSIDE: "1"}, Path(__file__).parents[2]
        result = subprocess.run(command, cwd=root, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        assert "1 passed" in result.stdout

    return outside
