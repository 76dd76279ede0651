"""The two real servers, started by their own commands on free loopback ports."""

import http.client
import re
import socket
import sys
import time
from pathlib import Path

from benchmarks.support.remote import ROOT, Process
from kvshm.server.config import MIN_POOL_BYTES
from kvshm.transport.client.channel import Outage
from kvshm.transport.client.session import ask_once
from kvshm.transport.protocol import messages
from kvshm.transport.protocol.address import Address

GIB = 1 << 30
LMCACHE_PYTHON = ROOT / ".venv-lmcache/bin/python"
NO_LMCACHE = "LMCache is not installed; run scripts/install-lmcache.sh"
_START_TIMEOUT_S = 300


def cpu_seconds(pid):
    """Of all of a process's threads, by the kernel's own clock: /proc counts in 10 ms ticks."""
    return time.clock_gettime(~pid << 3 | 2)  # the id that clock_getcpuclockid gives


def free_ports(count):
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in listeners]
    for listener in listeners:
        listener.close()
    return ports


class _Server(Process):
    def __init__(self, command, port=None):
        self.port, self._http_port = free_ports(2)
        self.port = port or self.port
        self.url = f"tcp://127.0.0.1:{self.port}"
        flags = "--host", "127.0.0.1", "--port", self.port, "--http-port", self._http_port
        self.started_at = time.perf_counter()
        super().__init__([*command, *flags])
        self.pid = self.process.pid
        try:
            self.ready_s = self.wait_until(self._answers)
        except BaseException:
            self.__exit__()
            raise

    def wait_until(self, condition, poll_s=0.005):
        """Returns the seconds since the launch."""
        while not condition():
            if self.process.poll() is not None:
                raise self.failure("the server exited")
            if time.perf_counter() > self.started_at + _START_TIMEOUT_S:
                raise self.failure(f"the server was not ready in {_START_TIMEOUT_S} s")
            time.sleep(poll_s)
        return time.perf_counter() - self.started_at

    def resident_bytes(self, kinds=("Anon", "File")):
        """Without shared memory, which is the pool."""
        status = Path(f"/proc/{self.pid}/status").read_text()
        return sum(int(re.search(rf"Rss{kind}:\s*(\d+)", status)[1]) << 10 for kind in kinds)


class KVShmServer(_Server):
    def __init__(self, pool_bytes, chunk_size=256, module="kvshm", flags=(), port=None):
        # The watermark is the way to a pool under the least that --l1-size-gb takes.
        size_bytes = max(pool_bytes, MIN_POOL_BYTES)
        super().__init__(
            [
                *(sys.executable, "-m", module, "server", "--chunk-size", chunk_size),
                *("--l1-size-gb", size_bytes / GIB),
                *("--eviction-trigger-watermark", pool_bytes / size_bytes),
                *flags,
            ],
            port,
        )
        self.pool_bytes = pool_bytes

    def status(self):
        return ask_once(Address.parse(self.url), messages.Status(), messages.Report, 60).status

    def wait_for_pool(self):
        return self.wait_until(lambda: self.status()["ready_bytes"] >= self.pool_bytes, 0.02)

    def _answers(self):
        try:
            return self.status()
        except Outage:
            return False


class LMCacheServer(_Server):
    """At its fastest for CPU workers: a shared-memory pool, allocated at start, and no metrics."""

    def __init__(self, pool_bytes):
        super().__init__(
            [
                *(LMCACHE_PYTHON.with_name("lmcache"), "server", "--http-host", "127.0.0.1"),
                *("--l1-size-gb", pool_bytes / GIB, "--eviction-policy", "LRU"),
                *("--supported-transfer-mode", "auto", "--no-l1-use-lazy"),
                *("--shm-name", f"peer{time.time_ns()}", "--disable-observability"),
            ]
        )
        self.pool_bytes = pool_bytes

    def clear(self):
        if (status := self._request("POST", "/cache/clear")) != 200:
            raise self.failure(f"clearing LMCache gave HTTP {status}")

    def _answers(self):
        try:
            return self._request("GET", "/healthcheck") == 200
        except ConnectionError:
            return False

    def _request(self, method, path):
        connection = http.client.HTTPConnection("127.0.0.1", self._http_port, timeout=60)
        try:
            connection.request(method, path)
            return connection.getresponse().status
        finally:
            connection.close()
