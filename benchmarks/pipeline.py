"""What the control plane costs: queues of transfers, tiny ones, and making a pool ready.

With --released, another release's Python, that one takes turns with this one. The last table is a
model on the tests' stand-in driver, and says nothing of a real GPU's speed.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch

import kvshm
from benchmarks.support import parts
from benchmarks.support.parts import Table, Target
from kvshm._bench import figures
from kvshm._bench.flat import FlatCopy
from kvshm._bench.geometry import LLAMA_8B
from tests.cuda import stand_in
from tests.cuda.buffers import device_buffer

MIB, GIB = 1 << 20, 1 << 30
NOW, RELEASED = "This release", "Released"
# name: MiB in a transfer, transfers, tokens in a chunk, and the share of the limit to reach
QUEUES = {
    "A queue of 4 MiB": (4, 128, 32, 0.5),
    "A queue of 32 MiB": (32, 16, 256, 0.9),
    "32 MiB alone": (32, 1, 256, 0.75),
    "256 MiB alone": (256, 1, 256, 0.95),
}
KEPT_SHARE = 0.9  # of the released speed, for each of those
ROUNDS = 30  # a lone transfer varies by a third; even, so that each release goes first as often
PACE_BYTES_PER_S = 50e9
WAYS = "store", "load"


class Release(subprocess.Popen):
    def __init__(self, python):
        script = Path(__file__).with_name("support") / "transfer_timer.py"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        # From elsewhere, or its server would import this checkout.
        super().__init__([os.path.abspath(python), "-P", script], cwd="/", text=True, **pipes)

    def turn(self, *request):
        print(json.dumps(request), file=self.stdin, flush=True)
        return json.loads(self.stdout.readline())


def medians(turns, rounds, warm_rounds=0):
    samples = parts.take_turns(turns, rounds, warm_rounds)
    return {name: np.median(values, axis=0).tolist() for name, values in samples.items()}


def queues(releases, rounds, quick):
    threads = min(4, figures.cores())
    flat, rows, targets = FlatCopy(threads), [], []
    limits = {n: partial(flat.bytes_per_s, n) for n in {1, threads}} | {0: flat.own_bytes_per_s}
    for name, (mib, count, chunk_tokens, share) in QUEUES.items():
        parts.say(f"    {name}")
        request = "queue", 2 * GIB, chunk_tokens, mib * MIB, min(count, 2) if quick else count
        turns = {label: partial(each.turn, *request) for label, each in releases.items()}
        rates = medians(turns | limits, rounds, warm_rounds=1)
        limit = max(rates[each] for each in limits)
        for column, way in enumerate(WAYS):
            shares = [rates[label][column] / limit for label in releases]
            rows.append([name, way, rates[NOW][column] / 1e9, limit / 1e9, *shares])
            targets.append(
                Target(f"{name}, {way}, share of the limit", shares[0], "at least", share)
            )
            kept = shares[0] / shares[1] if RELEASED in releases else None
            targets.append(
                Target(f"{name}, {way}, of the released speed", kept, "at least", KEPT_SHARE)
            )
    header = ["Transfers", "Direction", "GB/s", "Limit, GB/s", *releases]
    return Table("mapped, as a share of the fastest flat copy", header, rows), targets


def latencies(releases, rounds, quick):
    pool_name, pool_bytes = ("64 MiB", 64 * MIB) if quick else ("10 GiB", 10 * GIB)
    cases = {
        "Almost no bytes, idle": (("tiny", False, 100), WAYS),
        "Almost no bytes, beside a spinning thread": (("tiny", True, 11), WAYS),
        f"A pool of {pool_name} made ready": (
            ("pool", pool_bytes),
            ("once listening", "from launch"),
        ),
    }
    rows = []
    for name, (request, columns) in cases.items():
        parts.say(f"    {name}")
        turns = {label: partial(each.turn, *request) for label, each in releases.items()}
        seconds = medians(turns, min(rounds, 3) if request[0] == "pool" else rounds)
        for column, way in enumerate(columns):
            rows.append([name, way, *(1e3 * seconds[label][column] for label in releases)])
    return Table("Times, ms", ["Measure", "", *releases], rows), []


def dma_model(rounds, count):
    """From the first call to the last result, the share that the paced bus was busy."""
    rows, targets, blocks = [], [], 256
    with tempfile.TemporaryDirectory() as directory:
        os.environ.update(stand_in.build(Path(directory)))
        stand_in.adopt(directory)
        layer_bytes = blocks * LLAMA_8B.piece_bytes
        buffer, shape = device_buffer(LLAMA_8B.layers * layer_bytes), (blocks, LLAMA_8B.piece_bytes)
        layers = [
            buffer.tensor(torch.uint8, shape, (shape[1], 1), number * layer_bytes)
            for number in range(LLAMA_8B.layers)
        ]
        for route in "cuda_ipc", "mapped":
            with kvshm.serve(2) as server, kvshm.connect(server.url, "bench", route) as client:
                client.register(layers)
                panels = [stand_in.panel(path.name) for path in Path(directory).glob("[0-9]*")]
                for panel in panels:
                    panel.pace_bytes_per_s = int(PACE_BYTES_PER_S)
                while sum(panel.registered_bytes for panel in panels) < 2 * GIB:
                    time.sleep(0.01)
                shares = medians({route: partial(_busy_shares, client, blocks, count)}, rounds, 1)
            for panel in panels:
                panel.reset()
                panel.registered_bytes = 0
            rows.append([route, *shares[route]])
            name = f"Model: DMA busy on {route}, the lower direction"
            targets.append(Target(name, min(shares[route]), "at least", 0.95))
    title = "A model, not a GPU: DMA busy in a queue of 32 MiB, on the stand-in paced at 50 GB/s"
    return Table(title, ["Route", "Store", "Load"], rows), targets


def _busy_shares(client, blocks, count):
    random, shares = np.random.default_rng(), []
    fresh = random.integers(0, 1 << 40, (count, 256))
    cached = np.resize(fresh[-32:], fresh.shape)
    for transfer, prompts in (client.store, fresh), (client.retrieve, cached):
        block_ids = [random.permutation(blocks)[:16] for _ in prompts]
        start = time.perf_counter()
        futures = list(map(transfer, prompts, block_ids))
        moved = sum(future.result() for future in reversed(futures))
        shares.append(
            moved * LLAMA_8B.token_bytes / PACE_BYTES_PER_S / (time.perf_counter() - start)
        )
    return shares


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--released", metavar="PYTHON", help="with another release installed")
    parser.add_argument("--quick", action="store_true", help="small sizes: a check, not a result")
    parser.add_argument("--only-queues", action="store_true", help="leave out the other tables")
    options = parser.parse_args()
    rounds = 1 if options.quick else ROUNDS
    pythons = {NOW: sys.executable} | ({RELEASED: options.released} if options.released else {})
    with contextlib.ExitStack() as stack:
        releases = {label: stack.enter_context(Release(path)) for label, path in pythons.items()}
        results = [queues(releases, rounds, options.quick)]
        if not options.only_queues:
            results.append(latencies(releases, rounds, options.quick))
    if not options.only_queues:
        results.append(dma_model(rounds, 2 if options.quick else 256))
    hardware = figures.hardware()
    print(f"{hardware['cpu']}, {hardware['cores']} cores; medians of {rounds} rounds\n")
    for table, _ in results:
        print(table.markdown())
    print(parts.targets_table([each for _, targets in results for each in targets]).markdown())


if __name__ == "__main__":
    main()
