"""How long one client's lookups take while another makes the server work on millions of entries."""

import multiprocessing
import time

import numpy as np

import kvshm
from benchmarks.support import parts
from benchmarks.support.parts import Table, Target
from benchmarks.support.servers import KVShmServer
from kvshm.transport.client.session import ask_once
from kvshm.transport.protocol.address import Address
from kvshm.transport.protocol.messages import Clear, Done

_ENTRY_BYTES = 512
_PROMPT_CHUNKS = 1 << 18  # the most that a request can name


def measure(options):
    import torch

    prompts, chunks = (2, 1 << 14) if options.quick else (12, _PROMPT_CHUNKS)
    pool_bytes = max(prompts * chunks * _ENTRY_BYTES, 32 << 20)
    blocks, rows = np.arange(chunks), {}
    with (
        KVShmServer(pool_bytes, 1) as server,
        kvshm.connect(server.url, "small") as small,
        kvshm.connect(server.url, "large") as large,
    ):
        server.wait_for_pool()
        small.register([torch.zeros(chunks, _ENTRY_BYTES, dtype=torch.uint8)], 1)
        large.register([torch.zeros(1, pool_bytes * 2 // 3, dtype=torch.uint8)], 1)

        def fill():
            for number in range(prompts):
                small.store(np.full(chunks, number), blocks).result()

        def read():
            tokens = np.full(chunks, prompts - 1)
            if not small.lookup(tokens) == small.retrieve(tokens, blocks).result() == chunks:
                raise RuntimeError("the last prompt is not whole")

        for name, work in {
            f"Filling with {prompts * chunks:,} entries, {chunks:,} in a request": fill,
            f"Looking up and loading {chunks:,}": read,
            "Evicting two thirds of them for one entry": lambda: large.store([1], [0]).result(),
            "Filling again": fill,
            "Clearing": lambda: ask_once(Address.parse(server.url), Clear(), Done, 300),
        }.items():
            rows[name] = _beside_lookups(server.url, work)
            parts.say(f"    {name}: {rows[name]}")
    return rows


def _beside_lookups(url, work):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_look_up, args=(url, theirs))
    process.start()
    ours.recv()
    start = time.perf_counter()
    try:
        work()
    finally:
        ours.send(None)
    seconds, lookups = time.perf_counter() - start, ours.recv()
    process.join()
    return {"seconds": seconds, "lookups": len(lookups), "longest_s": max(lookups)}


def _look_up(url, pipe):
    import torch

    with kvshm.connect(url, "bystander") as client:
        client.register([torch.zeros(1, _ENTRY_BYTES)], 1)
        client.lookup(range(32))
        pipe.send(None)
        seconds = []
        while not seconds or not pipe.poll(0.002):
            start = time.perf_counter()
            client.lookup(range(32))
            seconds.append(time.perf_counter() - start)
        pipe.send(seconds)


def tables(result):
    rows = [
        [name, row["seconds"], row["lookups"], row["longest_s"] * 1e3]
        for name, row in result.items()
    ]
    header = ["Work", "Seconds", "Lookups beside it", "Longest, ms"]
    return [Table("Another client's lookups", header, rows)]


def targets(result):
    longest_ms = max(row["longest_s"] for row in result.values()) * 1e3
    return [Target("Longest lookup beside large work, ms", longest_ms, "under", 50)]


if __name__ == "__main__":
    parts.main()
