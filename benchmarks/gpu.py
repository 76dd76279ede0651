"""The GPU routes through the public client, as a share of one flat pinned copy in the same run.

For each route: one transfer, one a quarter its size, and a queue of chunks. On cuda_ipc, for each
size of piece: stores, loads and both at once, and how much a matrix product slows while both run
beside it. It needs a real GPU, 4 times --mib of its memory and 12 times of host memory.
"""

import argparse
import contextlib
import itertools
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch

import kvshm
from benchmarks.support import parts
from benchmarks.support.parts import Table, Target, ratio
from kvshm._bench.figures import spread, summarize
from kvshm.shm_layout.mapping import Mapping
from kvshm.transport.cuda import driver
from tests.cuda import stand_in
from tests.cuda.buffers import device_buffer

PIECES_KIB = 16, 32, 64, 128, 256, 512, 1024, 2048
WAYS = {"store": ("store",), "load": ("load",), "both": ("store", "load")}
TARGET_SHARE, TARGET_FROM_KIB = 0.95, 64
# For one transfer, a quarter of it, and a queue of chunks.
ROUTE_SHARES = {"cuda_ipc": (0.95, 0.9, 0.85), "mapped": (0.95, 0.9, 0.85), "ring": (0.4, 0.4, 0.4)}
_CHUNK_BYTES = 32 << 20
_BLOCK_BYTES = 2 << 20  # as in Llama 8B; smaller pieces mean more layers
_BLOCK_TOKENS, _CHUNK_TOKENS = 16, 256
_WAIT_S = 60


class FlatCopy(contextlib.ExitStack):
    """The baseline: for each direction, one copy to or from one registration, on its own stream."""

    def __init__(self, size_bytes):
        super().__init__()
        self._size_bytes, self._device = size_bytes, driver.device_at(0)
        self._gpu, self._host = device_buffer(2 * size_bytes), Mapping(2 * size_bytes)
        gpu, host = self._gpu.tensor(torch.uint8, (1,), (1,), 0).data_ptr(), self._host.address
        self._ends = {"store": (host, gpu), "load": (gpu + size_bytes, host + size_bytes)}
        self.enter_context(self._device.current())
        driver.call("cuMemHostRegister", host, 2 * size_bytes, 0)
        self.callback(driver.call, "cuMemHostUnregister", host)
        self._streams = {way: driver.call("cuStreamCreate", 1) for way in self._ends}
        for stream in self._streams.values():
            self.callback(driver.call, "cuStreamDestroy", stream)

    def rate(self, ways):
        start = time.perf_counter()
        for way in ways:
            driver.call("cuMemcpyAsync", *self._ends[way], self._size_bytes, self._streams[way])
        for way in ways:
            driver.call("cuStreamSynchronize", self._streams[way])
        return len(ways) * self._size_bytes / (time.perf_counter() - start)


class PagedCopy:
    """Stores from the even blocks and loads into the odd ones, shuffled, so no pieces merge."""

    def __init__(self, client, buffer, size_bytes, piece_bytes):
        self._client, self._buffer, self._size_bytes = client, buffer, size_bytes
        blocks = size_bytes // _BLOCK_BYTES
        self._shape = _BLOCK_BYTES // piece_bytes, 2 * blocks, piece_bytes
        layers = [
            buffer.tensor(
                torch.uint8, self._shape[1:], (piece_bytes, 1), n * 2 * blocks * piece_bytes
            )
            for n in range(self._shape[0])
        ]
        client.register(layers, _BLOCK_TOKENS)
        random = np.random.default_rng(0)
        self._sources = 2 * random.permutation(blocks)
        self._targets = 2 * random.permutation(blocks) + 1
        self._firsts = itertools.count(1)
        self._cached = np.zeros(blocks * _BLOCK_TOKENS, np.int64)

    def rate(self, ways):
        fresh = self._cached + next(self._firsts)
        self._client.store(self._cached, self._sources).result(_WAIT_S)  # if it was evicted
        calls = {
            "store": partial(self._client.store, fresh, self._sources),
            "load": partial(self._client.retrieve, self._cached, self._targets),
        }
        start = time.perf_counter()
        moved = [future.result(_WAIT_S) for future in [calls[way]() for way in ways]]
        seconds = time.perf_counter() - start
        if moved != [len(fresh)] * len(ways):
            raise RuntimeError(f"{moved} tokens were moved, of {len(fresh)} each")
        return len(ways) * self._size_bytes / seconds

    def queue_rates(self, part_bytes, count):
        """Bytes a second, storing and then loading, for transfers that are all asked at once."""
        blocks, rates = part_bytes // _BLOCK_BYTES, []
        prompts = [
            self._cached[: blocks * _BLOCK_TOKENS] + next(self._firsts) for _ in range(count)
        ]
        for call, ids in (
            (self._client.store, self._sources),
            (self._client.retrieve, self._targets),
        ):
            start = time.perf_counter()
            futures = list(map(call, prompts, ids[: blocks * count].reshape(count, blocks)))
            moved = sum(future.result(_WAIT_S) for future in reversed(futures))
            rates.append(part_bytes * count / (time.perf_counter() - start))
            if moved != sum(map(len, prompts)):
                raise RuntimeError(f"{moved} tokens were moved, of {sum(map(len, prompts))}")
        return rates

    def check(self):
        pages = self._buffer.read().reshape(self._shape)
        if not all(np.array_equal(layer[self._sources], layer[self._targets]) for layer in pages):
            raise RuntimeError("the loaded blocks differ from the stored ones")


class MatrixProduct:
    """On a stream of its own, so that the transfers' fences do not wait for it."""

    def __init__(self, device, side, repeats):
        self._stream = torch.cuda.Stream() if device == "cuda" else None
        self._repeats = repeats
        with self._on_stream():
            self._matrix = torch.randn(side, side, device=device).half()

    def seconds(self):
        with self._on_stream():
            start = time.perf_counter()
            for _ in range(self._repeats):
                product = self._matrix @ self._matrix
            product[0, 0].item()
            return time.perf_counter() - start

    def seconds_beside(self, work):
        stop = threading.Event()

        def repeat():
            while not stop.is_set():
                work()

        with ThreadPoolExecutor(1) as pool:
            background = pool.submit(repeat)
            try:
                return self.seconds()
            finally:
                stop.set()
                background.result()

    def _on_stream(self):
        return torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext()


def measure(size_bytes, pieces_kib, rounds, product):
    results = {}
    buffer = device_buffer(2 * size_bytes)
    contents = np.frombuffer(np.random.default_rng(0).bytes(2 * size_bytes), np.uint8)
    with (
        kvshm.serve(4 * size_bytes / (1 << 30), _CHUNK_TOKENS) as server,
        kvshm.connect(server.url, "benchmark", "cuda_ipc") as client,
        FlatCopy(size_bytes) as flat,
    ):
        for kib in pieces_kib:
            parts.say(f"    pieces of {kib} KiB")
            buffer.write(contents)
            paged = PagedCopy(client, buffer, size_bytes, kib << 10)
            _wait_until_pinned(client)
            turns = {"alone": product.seconds}
            turns["beside"] = partial(product.seconds_beside, partial(paged.rate, WAYS["both"]))
            for name, ways in WAYS.items():
                turns[name] = partial(paged.rate, ways)
                turns[f"flat {name}"] = partial(flat.rate, ways)
            samples = parts.take_turns(turns, rounds, warm_rounds=1)
            paged.check()
            results[kib] = {name: summarize(values) for name, values in samples.items()}
    return results


def measure_routes(size_bytes, rounds):
    """By route and shape: the median bytes a second of each direction, then of its flat copy."""
    results, buffer = {}, device_buffer(2 * size_bytes)
    contents = np.frombuffer(np.random.default_rng(0).bytes(2 * size_bytes), np.uint8)
    quarter_bytes = max(1, size_bytes // 4 // _CHUNK_BYTES) * _CHUNK_BYTES
    shapes = {
        f"one of {size_bytes >> 20} MiB": (size_bytes, 1),
        f"a smaller one of {quarter_bytes >> 20} MiB": (quarter_bytes, 1),
        f"a queue of {_CHUNK_BYTES >> 20} MiB": (_CHUNK_BYTES, size_bytes // _CHUNK_BYTES),
    }
    for route in ROUTE_SHARES:
        parts.say(f"    {route}")
        with (
            kvshm.serve(4 * size_bytes / (1 << 30), _CHUNK_TOKENS) as server,
            kvshm.connect(server.url, "benchmark", route) as client,
            FlatCopy(size_bytes) as flat,
        ):
            buffer.write(contents)
            paged = PagedCopy(client, buffer, size_bytes, TARGET_FROM_KIB << 10)
            turns = {name: partial(paged.queue_rates, *shape) for name, shape in shapes.items()}
            turns["flat"] = lambda: [flat.rate([way]) for way in ("store", "load")]
            # The first rounds go through the pool, which pins all of it.
            samples = parts.take_turns(turns, rounds, warm_rounds=2)
            paged.check()
        rates = {name: np.median(values, axis=0).tolist() for name, values in samples.items()}
        results[route] = {name: (*rates[name], *rates["flat"]) for name in shapes}
    return results


def route_tables(results):
    rows, targets = [], []
    for route, by_shape in results.items():
        for (shape, rates), limit in zip(by_shape.items(), ROUTE_SHARES[route], strict=True):
            shares = rates[0] / rates[2], rates[1] / rates[3]
            rows.append([route, shape, rates[0] / 1e9, rates[1] / 1e9, *shares])
            targets.append(
                Target(f"{route}, {shape}, the lower share", min(shares), "at least", limit)
            )
    header = ["Route", "Transfers", "Store, GB/s", "Load, GB/s", "Store's share", "Load's share"]
    return [Table("Each route, in pieces of 64 KiB", header, rows), parts.targets_table(targets)]


def _wait_until_pinned(client):
    while (status := client.stats())["pinned_bytes"] < status["capacity_bytes"]:
        if status["pinning_failure"]:
            raise RuntimeError(f"L1 could not be pinned: {status['pinning_failure']}")
        time.sleep(0.05)


def tables(results):
    def share(row, way):
        return ratio(row[way], row[f"flat {way}"])

    rates = [
        [kib, way, spread(row[way], 1e-9), spread(row[f"flat {way}"], 1e-9), share(row, way)]
        for kib, row in results.items()
        for way in WAYS
    ]
    slowdowns = [[kib, ratio(row["beside"], row["alone"])] for kib, row in results.items()]
    large = [row for kib, row in results.items() if kib >= TARGET_FROM_KIB]
    targets = [
        Target(
            f"Lowest share of the flat copy, {way}, from {TARGET_FROM_KIB} KiB",
            min(share(row, way) for row in large),
            "at least",
            TARGET_SHARE,
        )
        for way in WAYS
    ]
    header = ["Piece, KiB", "Direction", "kvshm", "Flat copy", "Share"]
    return [
        Table("cuda_ipc, GB/s: median (quartiles)", header, rates),
        Table("A matrix product beside both directions", ["Piece, KiB", "Time / alone"], slowdowns),
        parts.targets_table(targets),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=1024, help="in a transfer; a multiple of 32")
    parser.add_argument("--quick", action="store_true", help="one round: a check, not a result")
    options = parser.parse_args()
    if options.mib <= 0 or options.mib % 32:
        parser.error("--mib must be a multiple of 32, the size of a chunk")
    if stand_in.active() or not torch.cuda.is_available():
        parts.say("no bandwidth to report: this needs a real GPU, and a torch built for CUDA")
        sys.exit(parts.SKIPPED_STATUS)
    product = MatrixProduct("cuda", side=8192, repeats=100)
    size_bytes, rounds = options.mib << 20, 1 if options.quick else 9
    by_route, by_piece = (
        measure_routes(size_bytes, rounds),
        measure(size_bytes, PIECES_KIB, rounds, product),
    )
    version = driver.call("cuDriverGetVersion")
    print(f"{torch.cuda.get_device_name()}, driver API {version}, {options.mib} MiB a transfer\n")
    for table in *route_tables(by_route), *tables(by_piece):
        print(table.markdown())


if __name__ == "__main__":
    main()
