"""`hit_rate_by_size` beside real replays at other sizes, and what it costs a lookup."""

import argparse
import contextlib
import statistics
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch

import kvshm
from benchmarks import trace
from benchmarks.support import parts
from benchmarks.support.servers import KVShmServer, cpu_seconds
from kvshm.server.status.miss_analysis import MULTIPLES
from kvshm.transport.protocol import messages as m

_CHUNK_TOKENS = 256
_LENGTHS = 2048, 8192, 131072
_PROMPTS = 200
_BATCH = 256  # as many as the server works through at once


class _Replay(trace.Replay):
    """Each request is looked up first."""

    def curve(self):
        return [row["hit_rate"] for row in self._server.status()["hit_rate_by_size"]]

    def _exchange(self, *requests):
        if requests and isinstance(first := requests[0][0], m.Retrieve):
            self._owed.append((m.Lookup(first.namespace, first.keys), m.Done))
        return super()._exchange(*requests)


def accuracy(path, capacity):
    requests = trace.read(path)
    chunks, replayed = sum(len(request.chunks) for request in requests), []
    for multiple in MULTIPLES:
        with contextlib.closing(_Replay(int(multiple * capacity), "whole")) as replay:
            replayed.append(replay.play(requests)["hits"] / chunks)
            if multiple == 1:
                told = replay.curve()
    rows = [["In the status", *told], ["Replayed", *replayed]]
    rows = [[name, *(f"{rate:.4f}" for rate in rates)] for name, *rates in rows]
    return parts.Table(f"{path.name}, from {capacity} chunks", ["Times the pool", *MULTIPLES], rows)


def _lookups(stack, module, tokens):
    """Of prompts that share their first chunk, in no order, and back to back."""
    server = stack.enter_context(KVShmServer(64 << 20, _CHUNK_TOKENS, module))
    server.wait_for_pool()
    client, chunks = stack.enter_context(kvshm.connect(server.url)), tokens // _CHUNK_TOKENS
    client.register([torch.zeros(chunks, 64, dtype=torch.uint8)], _CHUNK_TOKENS)
    own, lookups, random = client._registered(), [], np.random.default_rng(0)
    for number in range(_PROMPTS):
        prompt = np.where(np.arange(tokens) < _CHUNK_TOKENS, 0, number)
        client.store(prompt, range(chunks)).result()
        lookups.append(m.Lookup(own.namespace, own.keys(prompt)))  # as vLLM has its hashes ready

    def batch():
        session, before = own.link.get(), np.array([time.perf_counter(), cpu_seconds(server.pid)])
        for number in random.integers(_PROMPTS, size=_BATCH):
            if session.look_up(lookups[number]) != chunks:
                raise RuntimeError("a lookup missed")
        return (np.array([time.perf_counter(), cpu_seconds(server.pid)]) - before) / _BATCH

    return batch


def cost(rounds):
    rows = []
    for tokens in _LENGTHS:
        with contextlib.ExitStack() as stack:
            modules = "kvshm", "benchmarks.support.blind_server"
            turns = {module: _lookups(stack, module, tokens) for module in modules}
            with_it, without = map(np.array, parts.take_turns(turns, rounds, 2).values())
        ratios = map(statistics.median, (with_it / without).T)
        rows.append(
            [tokens, 1e6 * np.median(without[:, 0]), *map(partial(round, ndigits=3), ratios)]
        )
    header = ["Tokens", "Round trip without, µs", "With / without", "Server's processor time"]
    return parts.Table("What it costs a lookup", header, rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", type=Path, help="check the curve on it, and time nothing")
    parser.add_argument("--capacity", type=int, default=3000, help="in chunks")
    parser.add_argument("--rounds", type=int, default=60)
    options = parser.parse_args()
    table = accuracy(options.trace, options.capacity) if options.trace else cost(options.rounds)
    print(table.markdown())


if __name__ == "__main__":
    main()
