"""kvshm's own time to plan and submit one cuda_ipc copy of 10,000 pieces.

This times the server's real end of the route over the real cuda-python, with its fence. Beneath
is the tests' stand-in driver, whose batch call returns at once: a real driver's time comes on top.
"""

import argparse
import contextlib
import multiprocessing
import os
import tempfile
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from benchmarks.support import parts
from benchmarks.support.parts import Table, Target
from kvshm._bench.figures import hardware, spread, summarize
from kvshm.shm_layout.mapping import Mapping
from kvshm.shm_layout.pool import SLICE_BYTES
from kvshm.transport.copy.paged import PagedMemory, Regions, Strided
from kvshm.transport.copy.plan import Direction, Span
from kvshm.transport.cuda import driver, ipc
from kvshm.transport.cuda.pinning import Pinner
from kvshm.transport.protocol.messages import Register
from kvshm.transport.routes import cuda_ipc
from kvshm.transport.routes.route import ServerResources
from tests.cuda import stand_in

PIECES = 10_000
LAYOUTS = {"25 layers apart, 400 blocks": 25, "layers adjacent, 10,000 blocks": 1}  # regions
TARGET_MS = 0.5
_PIECE_BYTES = 64 << 10  # no byte is ever touched, so this takes no memory
_CHUNK_BLOCKS = 16


def measure(rounds):
    results = {}
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ.update(stand_in.build(directory))
        stand_in.adopt(str(directory))
        panel = stand_in.panel()
        panel.skip_batches = 1
        # A process cannot open its own handles.
        worker = stack.enter_context(multiprocessing.get_context("spawn").Pool(1))
        pages = Mapping(2 * PIECES * _PIECE_BYTES)
        pool = SimpleNamespace(address=pages.address, ready_bytes=len(pages.array))
        pinner = Pinner(Span(pool.address, pool.ready_bytes, SLICE_BYTES), "L1")
        for offset in range(0, pool.ready_bytes, SLICE_BYTES):
            pinner.pin(offset, driver.device_at(0))
        resources = ServerResources(0, 0, None, pool, lambda device: pinner, lambda: None, stack)
        random = np.random.default_rng(0)
        for layout, regions in LAYOUTS.items():
            export, sizes = worker.apply(_export, [regions]), (regions * _PIECE_BYTES,)
            server, _ = cuda_ipc.open_server(
                Register("", "", "cuda_ipc", 0, sizes, export), resources
            )
            blocks, chunk_bytes = PIECES // regions, _CHUNK_BLOCKS * regions * _PIECE_BYTES
            chunks = blocks // _CHUNK_BLOCKS
            offsets = random.permutation(2 * chunks)[:chunks] * chunk_bytes
            extents = np.stack([offsets, np.full(chunks, chunk_bytes)], 1).tobytes()
            block_ids = (2 * random.permutation(blocks)).tobytes()  # no two are neighbours
            copy = partial(_timed_copy, server, extents, block_ids, panel)
            turns = {direction.value: partial(copy, direction) for direction in Direction}
            samples = parts.take_turns(turns, rounds, warm_rounds=5)
            results[layout] = {name: summarize(seconds) for name, seconds in samples.items()}
    return results


def _export(regions):
    device, blocks = driver.device_at(0), 2 * PIECES // regions
    with device.current():
        base = int(driver.call("cuMemAlloc", regions * blocks * _PIECE_BYTES))
    shape, strides = (blocks, _PIECE_BYTES), (_PIECE_BYTES, 1)
    layers = [
        Strided(base + n * blocks * _PIECE_BYTES, shape, strides, 1, base) for n in range(regions)
    ]
    return ipc.export_memory(PagedMemory((Regions.of(layers),), blocks, on_gpu=True), device)


def _timed_copy(server, extents, block_ids, panel, direction):
    """From the bytes of a request and its lease, as the server's thread has them."""
    before, start = panel.batched_copies, time.perf_counter()
    server.begin(direction, 1, extents, [np.frombuffer(block_ids, "<i8")])()
    seconds = time.perf_counter() - start
    if (submitted := panel.batched_copies - before) != PIECES:
        raise RuntimeError(f"{submitted} pieces reached the driver in batches, not {PIECES}")
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="few rounds: a check, not a result")
    results = measure(3 if parser.parse_args().quick else 1000)
    rows = [[name, *(spread(s, 1e3) for s in ways.values())] for name, ways in results.items()]
    title = f"Own time for {PIECES:,} pieces on {hardware()['cpu']}, ms: median (quartiles)"
    print(Table(title, ["Layout", "Store", "Load"], rows).markdown())
    worst_ms = 1e3 * max(s["median"] for ways in results.values() for s in ways.values())
    target = Target("Planning and submitting, slowest case, ms", worst_ms, "under", TARGET_MS)
    print(parts.targets_table([target]).markdown())


if __name__ == "__main__":
    main()
