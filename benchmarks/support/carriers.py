"""The ways to get paged KV into another process's memory and back, all timed and checked alike."""

import time

import torch
import zmq

import kvshm
from benchmarks.support.remote import Remote
from benchmarks.support.servers import cpu_seconds
from kvshm._bench.workload import check_moved

ROUTES = "mapped", "ring"


class Carrier:
    """A subclass has `store` and `retrieve`, which return the tokens moved, and `close`."""

    def __init__(self, name, kv, server_pid):
        self.name, self.kv, self._server_pid = name, kv, server_pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def round_trip(self, tokens):
        self.prepare(tokens)
        sample = {}
        size_bytes = tokens * self.kv.geometry.token_bytes
        for direction in ("store", "retrieve"):
            start, end, cpu_s = self.timed(direction)
            sample[f"{direction}_bytes_per_s"] = size_bytes / (end - start)
            sample[f"{direction}_cpu_s_per_gib"] = cpu_s * (1 << 30) / size_bytes
        self.check()
        return sample

    def prepare(self, tokens):
        self.prompt = self.kv.fresh_prompt(tokens)

    def timed(self, direction):
        """The start and end on the clock that processes share, and both sides' CPU time."""
        if direction == "retrieve":
            self.before_retrieve()
        cpu_before_s, start = self._cpu_seconds(), time.monotonic()
        moved_tokens = getattr(self, direction)()
        end, cpu_s = time.monotonic(), self._cpu_seconds() - cpu_before_s
        check_moved(moved_tokens, self.prompt, self.name)
        return start, end, cpu_s

    def before_retrieve(self):
        """For what must come first, but is not charged to the retrieve."""

    def check(self):
        self.kv.check(self.prompt, self.name)

    def _cpu_seconds(self):
        return time.process_time() + cpu_seconds(self._server_pid)


class KVShm(Carrier):
    def __init__(self, route, kv, url, server_pid):
        super().__init__(route, kv, server_pid)
        self.client = kvshm.connect(url, "bench", route)
        self.client.register(kv.layers, kv.geometry.block_size)

    def store(self):
        return self.client.store(self.prompt.tokens, self.prompt.sources).result()

    def retrieve(self):
        return self.client.retrieve(self.prompt.tokens, self.prompt.destinations).result()

    def close(self):
        self.client.close()


class Zmq(Carrier):
    """The payload in the socket: no key, index or copy but ZMQ's own, over a Unix socket.

    Each block of each layer is a frame, sent from where it lies and received into place.
    """

    def __init__(self, kv, max_tokens):
        self._peer = Remote(
            "benchmarks.support.zmq_peers:Sink", max_tokens * kv.geometry.token_bytes
        )
        super().__init__("ZMQ", kv, self._peer.process.pid)
        self._socket = zmq.Context.instance().socket(zmq.PAIR)
        self._socket.sndbuf = self._socket.rcvbuf = 4 << 20
        self._socket.copy_threshold = 0
        self._socket.connect(self._peer.call("address"))
        self._layers = [layer.flatten(1).view(torch.uint8).numpy() for layer in kv.layers]

    def store(self):
        self._socket.send_json(["store", *self._shape()])
        for layer in self._layers:
            for block in self.prompt.sources:
                self._socket.send(layer[block], copy=False)
        self._socket.recv()
        return len(self.prompt.tokens)

    def retrieve(self):
        self._socket.send_json(["retrieve", *self._shape()])
        for layer in self._layers:
            for block in self.prompt.destinations:
                self._socket.recv_into(layer[block])
        return len(self.prompt.tokens)

    def close(self):
        self._socket.close(0)
        self._peer.__exit__()

    def _shape(self):
        return len(self._layers) * len(self.prompt.sources), self.kv.geometry.piece_bytes
