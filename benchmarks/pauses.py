"""How long a request waits for its hit or its miss, while the server works on millions of entries.

The request looks its prompt up through the library, and on a hit loads it. An engine stops waiting
for a lookup sooner than the library does, so these waits are the longer ones.
"""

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
_EVICTING = "Evicting two thirds of them for one entry"
_TOKENS = range(32)  # of the request, and also its blocks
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
            _EVICTING: lambda: large.store([1], [0]).result(),
            "Filling again": fill,
            "Clearing": lambda: ask_once(Address.parse(server.url), Clear(), Done, 300),
        }.items():
            rows[name] = _beside_requests(server.url, work)
            parts.say(f"    {name}: {rows[name]}")
    return rows


def _beside_requests(url, work):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_make_requests, args=(url, theirs))
    process.start()
    ours.recv()
    start = time.perf_counter()
    try:
        work()
    finally:
        ours.send(None)
    seconds, (waits, hits) = time.perf_counter() - start, ours.recv()
    process.join()
    return {"seconds": seconds, "requests": len(waits), "hits": hits, "longest_s": max(waits)}


def _make_requests(url, pipe):
    import torch

    with kvshm.connect(url, "bystander") as client:
        client.register([torch.zeros(len(_TOKENS), _ENTRY_BYTES, dtype=torch.uint8)], 1)
        client.store(_TOKENS, _TOKENS).result()
        pipe.send(None)
        waits, hits = [], 0
        while not waits or not pipe.poll(0.002):
            start = time.perf_counter()
            is_hit = client.lookup(_TOKENS) == len(_TOKENS)
            if is_hit:
                load = client.retrieve(_TOKENS, _TOKENS)
                is_hit = not load.exception() and load.result() == len(_TOKENS)
            waits.append(time.perf_counter() - start)
            hits += is_hit
            if not is_hit:  # as after computing the prompt
                client.store(_TOKENS, _TOKENS).exception()
        pipe.send((waits, hits))


def tables(result):
    rows = [
        [name, row["seconds"], row["requests"], row["hits"], row["longest_s"] * 1e3]
        for name, row in result.items()
    ]
    header = ["Work", "Seconds", "Requests beside it", "Hits", "Longest wait, ms"]
    return [Table("Another client's requests", header, rows)]


def targets(result):
    longest_ms = result[_EVICTING]["longest_s"] * 1e3
    return [
        Target("Longest wait for a hit or a miss beside eviction, ms", longest_ms, "under", 1000)
    ]


if __name__ == "__main__":
    parts.main()
