"""Real Valkey servers on loopback, alone and as a cluster."""

import subprocess
from pathlib import Path

import valkey

from tests.support.servers import free_port, wait_until
from tests.support.tools import tool

_SLOTS = 16384


class Node:
    """One process. `client` reaches it without TLS, as a user of its own."""

    def __init__(self, folder, *flags):
        self.port = free_port()
        self._folder = Path(folder, f"valkey-{self.port}")
        self._folder.mkdir()
        self._command = [tool("valkey-server"), "--bind", "127.0.0.1", "--port", self.port]
        self._command += ["--save", "", *flags]
        self._command += ["--user", "test", "on", ">test", "~*", "&*", "+@all"]
        self.client = valkey.Valkey("127.0.0.1", self.port, username="test", password="test")
        self.start()

    def start(self):
        log_path = self._folder / "log"
        with open(log_path, "w") as log:
            command = list(map(str, self._command))
            self.process = subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log)

        def is_ready():
            assert self.process.poll() is None, log_path.read_text()
            return "Ready to accept connections tcp" in log_path.read_text()

        wait_until(is_ready)

    def kill(self):
        self.process.kill()
        self.process.wait(20)


class Store:
    """A standalone server, or a cluster of several."""

    def __init__(self, folder, nodes=1, flags=()):
        self.nodes = []
        try:
            bus_ports = [free_port() for _ in range(nodes)]
            for port in bus_ports:
                own = ("--cluster-enabled", "yes", "--cluster-port", port) if nodes > 1 else ()
                self.nodes.append(Node(folder, *own, *(flags() if callable(flags) else flags)))
            if nodes > 1:
                self._join(bus_ports[0])
        except BaseException:
            self.close()
            raise
        self.endpoint = f"127.0.0.1:{self.nodes[0].port}"
        self.url = f"valkey://{self.endpoint}/fleet"

    def keys(self):
        """Each key, with the client of its node."""
        return {key: node.client for node in self.nodes for key in sorted(node.client.keys())}

    def configure(self, name, value):
        for node in self.nodes:
            node.client.config_set(name, value)

    def wait_until_up(self):
        def is_up(node):
            return node.client.execute_command("CLUSTER INFO")["cluster_state"] == "ok"

        wait_until(lambda: len(self.nodes) == 1 or all(map(is_up, self.nodes)), 60)

    def close(self):
        for node in self.nodes:
            node.kill()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _join(self, bus_port):
        count = len(self.nodes)
        for number, node in enumerate(self.nodes):
            slots = number * _SLOTS // count, (number + 1) * _SLOTS // count - 1
            node.client.execute_command("CLUSTER ADDSLOTSRANGE", *slots)
            node.client.execute_command("CLUSTER MEET", "127.0.0.1", self.nodes[0].port, bus_port)
        self.wait_until_up()
