"""Times one release of kvshm: a line of JSON in for each turn, and one out.

It is run as a script by that release's own Python, so it uses only what release 0.1.0 has.
"""

import contextlib
import json
import statistics
import sys
import threading
import time

import numpy as np
import torch

import kvshm
from kvshm._bench.geometry import LLAMA_8B, Geometry
from kvshm._bench.workload import PagedKV, check_moved

TINY = Geometry(1, 1, 4)


class Timer(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self._setting = None

    def queue(self, pool_bytes, chunk_tokens, size_bytes, count):
        """Bytes a second, storing and loading, for `count` transfers that are all asked at once."""
        tokens = count * size_bytes // LLAMA_8B.token_bytes
        client, kv = self._set_up(LLAMA_8B, tokens, pool_bytes, chunk_tokens)
        return [count * size_bytes / seconds for seconds in _round_trip(client, kv, tokens, count)]

    def tiny(self, spin, repeats):
        """Median seconds of a store and of a load of almost no bytes."""
        client, kv = self._set_up(TINY, 256, 32 << 20, 256)
        wait = _spin_until_done if spin else lambda future: future.result()
        samples = [_round_trip(client, kv, 256, 1, wait) for _ in range(repeats)]
        return [statistics.median(column) for column in zip(*samples, strict=True)]

    def pool(self, pool_bytes):
        """Seconds until all of it is ready, from when the server listens and from its launch."""
        self.close()
        self._setting = None
        # A hypervisor may have taken free memory back, and its faults would outweigh all else.
        np.ones(pool_bytes, np.uint8)
        launched_at = time.perf_counter()
        with kvshm.serve(pool_bytes / (1 << 30)) as server:
            listening_at = time.perf_counter()
            with kvshm.connect(server.url) as client:
                _wait_for_pool(client)
            return [time.perf_counter() - start for start in (listening_at, launched_at)]

    def _set_up(self, *setting):
        if setting != self._setting:
            self.close()
            geometry, tokens, pool_bytes, chunk_tokens = self._setting = setting
            server = self.enter_context(kvshm.serve(pool_bytes / (1 << 30), chunk_tokens))
            self._kv = PagedKV(geometry, tokens)
            self._client = self.enter_context(kvshm.connect(server.url, "bench", "mapped"))
            self._client.register(self._kv.layers, geometry.block_size)
            _wait_for_pool(self._client)
            while any(thread.name == "kvshm-fault-in" for thread in threading.enumerate()):
                time.sleep(0.01)
        return self._client, self._kv


def _round_trip(client, kv, tokens, count, wait=lambda future: future.result()):
    prompt, seconds = kv.fresh_prompt(tokens), []
    for transfer, blocks in (client.store, prompt.sources), (client.retrieve, prompt.destinations):
        parts = list(zip(prompt.tokens.reshape(count, -1), blocks.reshape(count, -1), strict=True))
        start = time.perf_counter()
        futures = [transfer(*part) for part in parts]
        moved = sum(map(wait, reversed(futures)))
        seconds.append(time.perf_counter() - start)
        check_moved(moved, prompt, "mapped")
    kv.check(prompt, "mapped")
    return seconds


def _spin_until_done(future):
    while not future.done():
        for _ in range(100):
            pass
    return future.result()


def _wait_for_pool(client):
    while (status := client.stats())["ready_bytes"] < status["capacity_bytes"]:
        time.sleep(0.02)


if __name__ == "__main__":
    torch.set_num_threads(1)
    with Timer() as timer:
        for line in sys.stdin:
            name, *arguments = json.loads(line)
            print(json.dumps(getattr(timer, name)(*arguments)), flush=True)
