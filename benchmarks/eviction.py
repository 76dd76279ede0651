"""`adaptive` beside LRU, through real servers: hits on made-up traffic, and time per operation."""

import argparse
import contextlib
import statistics
import time
from functools import partial

import numpy as np
import torch

import kvshm
from benchmarks import trace
from benchmarks.support import parts
from benchmarks.support.servers import KVShmServer, cpu_seconds
from benchmarks.workloads import WORKLOADS, Traffic

POLICIES = "LRU", "adaptive"
OPERATIONS = "lookup", "retrieve", "store"
_ENTRY_BYTES = 64  # and a token a chunk, so that the index is what takes the time
_FILL_CHUNKS = 256
_TIMED_CHUNKS = 32
_BATCH = 64


def hits(quick):
    count, capacities = (200, (300,)) if quick else (6000, (300, 1000, 3000))
    rows = []
    for name in WORKLOADS:
        prompts = getattr(Traffic(), name)(count)
        requests = [trace.Request(len(ids) * trace.CHUNK_TOKENS, 0, ids) for ids in prompts]
        rows.append([name])
        for capacity in capacities:
            with contextlib.closing(trace.Replay(capacity, "adaptive")) as replay:
                found = trace.lru_hits(prompts, capacity), replay.play(requests)["hits"]
            rows[-1].append(" / ".join(f"{it / sum(map(len, prompts)):.3f}" for it in found))
    return parts.Table("Hit rate, LRU / adaptive", ["Capacity in chunks", *capacities], rows)


class _Pool:
    """A full one. A prompt's tokens are all its number."""

    def __init__(self, stack, entries, policy):
        flags = "--eviction-policy", policy
        server = stack.enter_context(KVShmServer(entries * _ENTRY_BYTES, 1, flags=flags))
        server.wait_for_pool()
        self._pid, self._blocks = server.pid, np.arange(_FILL_CHUNKS)
        self._client = stack.enter_context(kvshm.connect(server.url))
        self._client.register([torch.zeros(_FILL_CHUNKS, _ENTRY_BYTES, dtype=torch.uint8)], 1)
        self._filled = self._prompts = entries // _FILL_CHUNKS
        self._random = np.random.default_rng(0)
        for number in range(self._filled):
            self._client.store(np.full(_FILL_CHUNKS, number), self._blocks).result()

    def batch(self, operation):
        """The caller's seconds, and those of the server's processor."""
        if operation == "store":
            numbers, self._prompts = self._prompts + np.arange(_BATCH), self._prompts + _BATCH
        else:
            numbers = self._random.integers(self._filled, size=_BATCH)
        call, before = getattr(self._client, operation), self._clocks()
        for number in numbers:
            tokens = np.full(_TIMED_CHUNKS, number)
            done = call(tokens) if operation == "lookup" else call(tokens, self._blocks).result()
            if done != _TIMED_CHUNKS:
                raise RuntimeError(f"a {operation} gave {done} tokens, not {_TIMED_CHUNKS}")
        return self._clocks() - before

    def _clocks(self):
        return np.array([time.perf_counter(), cpu_seconds(self._pid)])


def cost(quick):
    sizes, rounds = ((10_240,), 1) if quick else ((10_240, 102_400, 1_024_000), 10)
    rows = []
    for entries in sizes:
        rows.append([entries])
        with contextlib.ExitStack() as stack:
            pools = {policy: _Pool(stack, entries, policy) for policy in POLICIES}
            for operation in OPERATIONS:  # stores come last, since they evict what the others find
                turns = {name: partial(pool.batch, operation) for name, pool in pools.items()}
                lru, adaptive = parts.take_turns(turns, 2 * rounds, warm_rounds=1).values()
                # In pairs, since the policy's lessons fall in every other batch.
                pairs = [np.reshape(it, (rounds, 2, 2)).sum(1) for it in (adaptive, lru)]
                ratios = map(statistics.median, np.divide(*pairs).T)
                rows[-1].append("{:.2f} ({:.2f})".format(*ratios))
    title = f"Time for {_TIMED_CHUNKS} chunks, adaptive / LRU (and the server's processor time)"
    return parts.Table(title, ["Entries", *map(str.capitalize, OPERATIONS)], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["hits", "cost"])
    parser.add_argument("--quick", action="store_true", help="small sizes: a check, not a result")
    options = parser.parse_args()
    for measure in hits, cost:
        if options.only in (None, measure.__name__):
            print(measure(options.quick).markdown(), flush=True)


if __name__ == "__main__":
    main()
