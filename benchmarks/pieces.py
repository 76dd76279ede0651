"""Store and retrieve 256 MiB in shuffled pieces of 4 KiB to 2 MiB, beside the flat copy."""

import contextlib
import dataclasses
from functools import partial

from benchmarks.support import parts
from benchmarks.support.servers import KVShmServer
from benchmarks.throughput import FLAT, flat_turn, rates_table
from kvshm._bench.geometry import Geometry

_TOKENS = 2048
_SMALLEST = Geometry(layers=512, kv_heads=1, head_dim=64)  # pieces of 4 KiB, 256 MiB in all


def measure(options):
    from benchmarks.support.carriers import ROUTES, KVShm
    from kvshm._bench.flat import FlatCopy
    from kvshm._bench.workload import PagedKV

    tokens, rounds, factors = _TOKENS, 7, (1, 4, 16, 64, 256, 512)
    if options.quick:
        tokens, rounds, factors = 256, 1, (1, 512)
    flat, sizes = FlatCopy(2), {}
    with KVShmServer(2 * tokens * _SMALLEST.token_bytes) as server:
        server.wait_for_pool()
        for factor in factors:
            geometry = dataclasses.replace(_SMALLEST, layers=512 // factor, kv_heads=factor)
            parts.say(f"    pieces of {geometry.piece_bytes >> 10} KiB")
            kv = PagedKV(geometry, tokens)
            turns = {name: partial(flat_turn, flat, threads) for name, threads in FLAT.items()}
            with contextlib.ExitStack() as stack:
                for route in ROUTES:
                    carrier = stack.enter_context(KVShm(route, kv, server.url, server.pid))
                    turns[route] = partial(carrier.round_trip, tokens)
                samples = parts.take_turns(turns, rounds, warm_rounds=2)
            summaries = {name: parts.summarize_fields(s) for name, s in samples.items()}
            sizes[str(geometry.piece_bytes >> 10)] = summaries
    return {"by_piece_kib": sizes}


def tables(result):
    return [rates_table("By piece size", "KiB", result["by_piece_kib"])]


def targets(result):
    return []


if __name__ == "__main__":
    parts.main()
