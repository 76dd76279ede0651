"""Namespaces of a test's own, standing in for containers."""

import contextlib
import functools
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.servers import KVSHM, wait_until

ROOT = Path(__file__).parents[2]
_IS_ROOT = os.geteuid() == 0
_UNSHARE = ["unshare", *([] if _IS_ROOT else ["--map-root-user"])]


def unshare(*flags):
    """A command prefix. The test is skipped where the namespaces are not permitted."""
    if reason := _obstacle(flags):
        pytest.skip(f"unshare {' '.join(flags)} does not work here: {reason}")
    return [*_UNSHARE, *flags]


class Sandbox(contextlib.ExitStack):
    """A mount namespace, and any others, that a sleeping process keeps for commands to enter."""

    def __init__(self, log_directory, setup, *flags):
        super().__init__()
        self._log_directory, self._started = log_directory, 0
        script = f"set -e; {setup}; echo ready; exec sleep 600"
        command = [*unshare("--mount", *flags), "sh", "-c", script]
        holder = self._own(subprocess.Popen(command, stdout=subprocess.PIPE))
        if holder.stdout.readline() != b"ready\n":
            self.close()
            pytest.skip(f"`{setup}` does not work here")
        user = [] if _IS_ROOT else ["--user", "--preserve-credentials"]
        self.enter = ["nsenter", "-t", str(holder.pid), *user, "--mount", *flags, f"--wd={ROOT}"]
        self.shm = Path(f"/proc/{holder.pid}/root/dev/shm")

    def run(self, *command):
        command = [*self.enter, *map(str, command)]
        return subprocess.run(command, capture_output=True, text=True, timeout=100)

    def start(self, *command):
        self._started += 1
        log_path = self._log_directory / f"sandbox-{self._started}.log"
        with open(log_path, "w") as log:
            process = subprocess.Popen([*self.enter, *map(str, command)], stdout=log, stderr=log)
        process.log = log_path.read_text
        return self._own(process)

    def start_server(self, size_mib, *flags, prefix=()):
        return self.start(*prefix, *server_command(size_mib, *flags))

    def shm_names(self):
        return sorted(os.listdir(self.shm))

    def _own(self, process):
        self.enter_context(process)
        self.callback(process.send_signal, signal.SIGKILL)
        return process


def private_shm(size_mib):
    return f"mount -t tmpfs -o size={size_mib}m,mode=1777 tmpfs /dev/shm"


def server_command(size_mib, *flags):
    sizes = ["--l1-size-gb", size_mib / 1024]
    return [*KVSHM, "server", "--port", 0, "--http-port", 0, *sizes, *flags]


def said(process, pattern):
    def find():
        exited = process.poll() is not None
        match = re.search(pattern, process.log())
        assert match or not exited, process.log()
        return match

    return wait_until(find, 60)


def url_of(server):
    return "tcp://127.0.0.1:" + said(server, r"listening on tcp://\S+:(\d+)")[1]


def visit(url, *steps):
    return [sys.executable, "-m", "tests.faults.visitor", url, *steps]


def assert_one_message(result, *phrases):
    """A failure that is neither a signal nor a traceback."""
    assert result.returncode == 1 and "Traceback" not in result.stderr, result.stderr
    assert all(phrase in result.stderr for phrase in phrases), result.stderr
    assert result.stderr.count(phrases[0]) == 1


@functools.cache
def _obstacle(flags):
    try:
        subprocess.run(["nsenter", "--version"], capture_output=True, timeout=60)
        result = subprocess.run([*_UNSHARE, *flags, "true"], capture_output=True, timeout=60)
    except FileNotFoundError as error:
        return str(error)
    return result.returncode and result.stderr.decode().strip()
