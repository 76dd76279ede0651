"""Store and retrieve by transfer size, beside the flat copy, ZMQ and LMCache."""

import contextlib
import time
from functools import partial

from benchmarks.support import parts
from benchmarks.support.parts import Table, Target, ratio
from benchmarks.support.peer import Peer
from benchmarks.support.servers import LMCACHE_PYTHON, NO_LMCACHE, KVShmServer
from kvshm._bench.figures import spread
from kvshm._bench.geometry import LLAMA_8B

CHUNK_TOKENS = 256
HEADLINE_TOKENS = 2048
FLAT = {"flat copy, 1 thread": 1, "flat copy, 2 threads": 2}
DIRECTIONS = "store", "retrieve"


def measure(options):
    from benchmarks.support.carriers import ROUTES, KVShm, Zmq
    from kvshm._bench.flat import FlatCopy
    from kvshm._bench.workload import PagedKV

    rounds_by_tokens = {256: 15, 512: 7, 1024: 7, HEADLINE_TOKENS: 15, 4096: 5}
    if options.quick:
        rounds_by_tokens = {256: 2, 512: 2}
    most = max(rounds_by_tokens)
    with contextlib.ExitStack() as stack:
        peer = Peer(stack, LLAMA_8B, most) if LMCACHE_PYTHON.exists() else parts.say(NO_LMCACHE)
        server = stack.enter_context(KVShmServer(2 * most * LLAMA_8B.token_bytes))
        server.wait_for_pool()
        kv, flat = PagedKV(LLAMA_8B, most), FlatCopy(2)
        carriers = [stack.enter_context(KVShm(r, kv, server.url, server.pid)) for r in ROUTES]
        carriers.append(stack.enter_context(Zmq(kv, most)))
        round_trips = {carrier.name: carrier.round_trip for carrier in carriers}
        parts.take_turns({name: partial(trip, most) for name, trip in round_trips.items()}, 2)
        if peer:
            peer.warm(CHUNK_TOKENS)
            round_trips["LMCache"] = partial(_peer_turn, peer)
        sizes = {}
        for tokens, rounds in rounds_by_tokens.items():
            parts.say(f"    {tokens} tokens")
            turns = {name: partial(flat_turn, flat, threads) for name, threads in FLAT.items()}
            turns |= {name: partial(trip, tokens) for name, trip in round_trips.items()}
            samples = parts.take_turns(turns, rounds, warm_rounds=1)
            sizes[str(tokens)] = {name: parts.summarize_fields(s) for name, s in samples.items()}
    return {"headline_tokens": min(most, HEADLINE_TOKENS), "by_tokens": sizes}


def flat_turn(flat, threads):
    from kvshm._bench.flat import THREAD_BYTES

    cpu_before_s = time.process_time()
    rate = flat.bytes_per_s(threads)
    cpu = (time.process_time() - cpu_before_s) * (1 << 30) / (threads * THREAD_BYTES)
    return {f"{way}_bytes_per_s": rate for way in DIRECTIONS} | {
        f"{way}_cpu_s_per_gib": cpu for way in DIRECTIONS
    }


def _peer_turn(peer, tokens):
    sample = peer.round_trip(tokens)
    time.sleep(0.05)  # its torch threads spin for a while, and would slow the next in turn
    return sample


def mib(tokens):
    return int(tokens) * LLAMA_8B.token_bytes >> 20


def rates_table(title, label, rows_by_label):
    """A column for each carrier, and a row for each label and direction."""
    names = list(next(iter(rows_by_label.values())))
    rows = [
        [key, way, *(spread(row[name][f"{way}_bytes_per_s"], 1e-9) for name in names)]
        for way in DIRECTIONS
        for key, row in rows_by_label.items()
    ]
    return Table(f"{title}: GB/s, median (quartiles)", [label, "Direction", *names], rows)


def tables(result):
    sizes, tokens = result["by_tokens"], result["headline_tokens"]
    chunk_bytes = CHUNK_TOKENS * LLAMA_8B.token_bytes
    headline = [
        [name]
        + [spread(row[f"{way}_bytes_per_s"], 1e-9) for way in DIRECTIONS]
        + [row[f"{way}_cpu_s_per_gib"]["median"] for way in DIRECTIONS]
        for name, row in sizes[str(tokens)].items()
    ]
    one_chunk = [
        [name, *(1e3 * chunk_bytes / row[f"{way}_bytes_per_s"]["median"] for way in DIRECTIONS)]
        for name, row in sizes[str(CHUNK_TOKENS)].items()
        if name not in FLAT
    ]
    return [
        Table(
            f"{mib(tokens)} MiB in shuffled pieces of 64 KiB",
            ["", "Store, GB/s", "Retrieve, GB/s", "Store, CPU s/GiB", "Retrieve, CPU s/GiB"],
            headline,
        ),
        rates_table("By transfer size", "MiB", {mib(n): row for n, row in sizes.items()}),
        Table(
            f"One chunk of {mib(CHUNK_TOKENS)} MiB", ["", "Store, ms", "Retrieve, ms"], one_chunk
        ),
    ]


def targets(result):
    tokens = result["headline_tokens"]
    rows = result["by_tokens"][str(tokens)]

    def target(route, way, baseline, least):
        field = f"{way}_bytes_per_s"
        value = ratio(rows[route][field], rows.get(baseline, {}).get(field))
        return Target(f"`{route}` {way}, {mib(tokens)} MiB / {baseline}", value, "at least", least)

    one_thread, two_threads = FLAT
    shares = [
        ("mapped", two_threads, 0.9),
        ("ring", two_threads, 0.5),
        ("mapped", one_thread, 0.8),
        ("ring", one_thread, 0.5),
    ]
    return [
        *(target(route, way, flat, least) for route, flat, least in shares for way in DIRECTIONS),
        target("mapped", "store", "LMCache", 10),
        target("mapped", "retrieve", "LMCache", 3),
    ]


if __name__ == "__main__":
    parts.main()
