"""Namespaces of a test's own, for default ports, `--host 0.0.0.0` and a private /dev/shm."""

import subprocess
import sys

import pytest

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
