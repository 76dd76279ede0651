"""Pools of 1 and 10 GiB: the time to first service, and the speed once the pool is full."""

import contextlib
import time
from functools import partial

from benchmarks.support import parts
from benchmarks.support.parts import Table
from benchmarks.support.servers import GIB, KVShmServer
from benchmarks.throughput import CHUNK_TOKENS, DIRECTIONS, HEADLINE_TOKENS
from kvshm._bench.figures import spread
from kvshm._bench.geometry import LLAMA_8B
from kvshm.shm_layout import room


def measure(options):
    from benchmarks.support.carriers import KVShm
    from kvshm._bench.workload import PagedKV

    sizes, tokens, rounds = (
        ((0.125, 0.5), 512, 2) if options.quick else ((1, 10), HEADLINE_TOKENS, 9)
    )
    if min(room.limits()).room_bytes < (sum(sizes) + 1) * GIB:
        raise parts.Skipped(f"it needs {sum(sizes) + 1} GiB free, in memory and in /dev/shm")
    kv, rows, turns = PagedKV(LLAMA_8B, tokens), {}, {}
    with contextlib.ExitStack() as stack:
        for size_gib in sizes:
            parts.say(f"    {size_gib} GiB")
            server = stack.enter_context(KVShmServer(int(size_gib * GIB)))
            carrier = stack.enter_context(KVShm("mapped", kv, server.url, server.pid))
            carrier.round_trip(CHUNK_TOKENS)
            rows[str(size_gib)] = {
                "ready_s": server.ready_s,
                "first_service_s": time.perf_counter() - server.started_at,
                "reserved_s": server.wait_for_pool(),
            }
            carrier.prepare(tokens)
            while not server.status()["evicted_chunks_total"]:
                carrier.prompt.tokens[0] += 1  # a new first token changes every key
                carrier.timed("store")
            turns[str(size_gib)] = partial(carrier.round_trip, tokens)
        for name, samples in parts.take_turns(turns, rounds, warm_rounds=1).items():
            rows[name] |= parts.summarize_fields(samples)
    return {"by_gib": rows}


def tables(result):
    header = ["GiB", "Answers after, s", "First chunk stored and back, s", "All reserved, s"]
    rows = [
        [size, row["ready_s"], row["first_service_s"], row["reserved_s"]]
        + [spread(row[f"{way}_bytes_per_s"], 1e-9) for way in DIRECTIONS]
        for size, row in result["by_gib"].items()
    ]
    return [Table("By pool size", [*header, "Store when full, GB/s", "Retrieve, GB/s"], rows)]


def targets(result):
    return []


if __name__ == "__main__":
    parts.main()
