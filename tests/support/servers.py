"""The real `kvshm` command, as a black box."""

import contextlib
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import ANY

from kvshm.shm_layout import key, segment
from kvshm.transport.client.channel import greet
from kvshm.transport.client.session import ask_once
from kvshm.transport.protocol import messages
from kvshm.transport.protocol.address import Address

KVSHM = [sys.executable, "-m", "kvshm"]
ANY_UPTIME = {"uptime_seconds": ANY}  # all that changes in the status of an idle server
SMALL = ("server", "--port", 0, "--http-port", 0, "--l1-size-gb", 0.0625)


def run_kvshm(*arguments, **options):
    command = [*KVSHM, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=100, **options)


def assert_refused(result, pattern):
    assert result.returncode != 0
    assert re.fullmatch(f"(.* INFO .*\n)*kvshm: .*{pattern}.*\n", result.stderr), result.stderr


def wait_until(condition, timeout_s=20):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout_s} s"
        time.sleep(0.01)
    return result


def free_port():
    """Not one that the kernel hands out: an engine would sometimes get it while it lies idle."""
    handed_out_from = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    while True:
        port = 10_000 + secrets.randbelow(max(handed_out_from - 10_000, 1000))
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


class ServerProcess:
    def __init__(
        self,
        log_path,
        *flags,
        size_gb=1 / 16,
        chunk_size=256,
        env=None,
        host="localhost",
        launcher=(),
    ):
        self.log_path, self._host = log_path, host
        self.port = free_port()
        self._env = os.environ | (env or {})
        self._flags = [
            "--l1-size-gb",
            size_gb,
            "--chunk-size",
            chunk_size,
            "--http-port",
            0,
            *flags,
        ]
        self._launcher = launcher  # a command that ends by executing its arguments
        self._epochs = []
        self.start()

    def start(self):
        """Also starts it again, on the same port, after `kill` or `stop`."""
        with open(self.log_path, "w") as log:
            command = [
                *self._launcher,
                *KVSHM,
                "server",
                *map(str, ["--port", self.port, *self._flags]),
            ]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=self._env)

        def listening():
            assert self.process.poll() is None, self.log
            return re.search(r"listening on tcp://\S+:(\d+)", self.log)

        self.port = int(wait_until(listening, 60)[1])
        self.address = Address(self._host, self.port)
        self.url = self.address.url
        _, self.epoch, _ = greet(self.address)
        self._epochs.append(self.epoch)

    @property
    def log(self):
        return self.log_path.read_text()

    def status(self):
        return ask_once(self.address, messages.Status(), messages.Report, 20).status

    def clear(self):
        return ask_once(self.address, messages.Clear(), messages.Done, 20).chunks

    def shm_names(self):
        """What this server's runs, and no other's, have in /dev/shm."""
        patterns = ["*" + segment.name_of(epoch, "*") for epoch in self._epochs]
        return sorted(path.name for pattern in patterns for path in segment.DIRECTORY.glob(pattern))

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.wait(20)

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        self.resume()
        return self.process.wait(20)

    def close(self):
        try:
            self.stop()
        finally:
            self.kill()
            for epoch in self._epochs:
                key.unlink_epoch(epoch)
