"""One to eight client processes that store at once, and then retrieve at once."""

import contextlib
from functools import partial

from benchmarks.support import parts
from benchmarks.support.remote import Remote, call_all
from benchmarks.support.servers import KVShmServer
from benchmarks.throughput import DIRECTIONS, FLAT, flat_turn, rates_table
from kvshm._bench.geometry import LLAMA_8B


def measure(options):
    from benchmarks.support.carriers import ROUTES
    from kvshm._bench.flat import FlatCopy

    tokens, rounds, counts = (256, 1, (1, 2)) if options.quick else (1024, 5, (1, 2, 4, 8))
    flat, results = FlatCopy(2), {}
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(KVShmServer(max(counts) * tokens * LLAMA_8B.token_bytes))
        server.wait_for_pool()
        arguments = "benchmarks.support.client_process:Routes", tokens, server.url, server.pid
        clients = [stack.enter_context(Remote(*arguments)) for _ in range(max(counts))]
        for route in ROUTES:
            _all_at_once(clients, route, tokens)
        for count in counts:
            parts.say(f"    {count} at once")
            turns = {name: partial(flat_turn, flat, threads) for name, threads in FLAT.items()}
            turns |= {r: partial(_all_at_once, clients[:count], r, tokens) for r in ROUTES}
            samples = parts.take_turns(turns, rounds)
            results[str(count)] = {name: parts.summarize_fields(s) for name, s in samples.items()}
    return {"mib_each": tokens * LLAMA_8B.token_bytes >> 20, "by_clients": results}


def _all_at_once(clients, route, tokens):
    call_all(clients, "on", route, "prepare", tokens)
    sample = {}
    for way in DIRECTIONS:
        starts, ends, _ = zip(*call_all(clients, "on", route, "timed", way), strict=True)
        size_bytes = len(clients) * tokens * LLAMA_8B.token_bytes
        sample[f"{way}_bytes_per_s"] = size_bytes / (max(ends) - min(starts))
    call_all(clients, "on", route, "check")
    return sample


def tables(result):
    title = f"By clients, {result['mib_each']} MiB each, in total"
    return [rates_table(title, "Clients", result["by_clients"])]


def targets(result):
    return []


if __name__ == "__main__":
    parts.main()
