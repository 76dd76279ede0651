"""Replay a request trace through the real server: hit rate by capacity, and bytes written."""

import collections
import contextlib
import heapq
import itertools
import json
import math
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

import kvshm
from benchmarks.support import parts
from benchmarks.support.parts import Table, Target
from benchmarks.support.remote import Remote
from benchmarks.support.servers import KVShmServer
from kvshm._bench.figures import cores
from kvshm._bench.geometry import LLAMA_8B

CHUNK_TOKENS = 512  # the trace has one id for as many
PIECE_TOKENS = 8192  # a step of chunked prefill
WAYS = {"whole": "kvshm", "pieces": "kvshm, stored in pieces", "uncapped": "kvshm, no prompt cap"}
_ENTRY_BYTES = 4096  # hit rates do not depend on it


class Request(NamedTuple):
    input_length: int
    output_length: int
    hash_ids: list

    @property
    def chunks(self):
        return self.hash_ids[: self.input_length // CHUNK_TOKENS]


def read(path, limit=None):
    try:
        with open(path) as lines:
            rows = map(json.loads, itertools.islice(filter(str.strip, lines), limit))
            requests = [Request(*(row[name] for name in Request._fields)) for row in rows]
        if any(request.chunks for request in requests):
            return requests
        problem = f"no prompt fills a chunk of {CHUNK_TOKENS} tokens"
    except (OSError, ValueError, KeyError, TypeError) as error:
        problem = repr(error)
    raise parts.Skipped(
        f"{path} is not a trace ({problem}); each line needs JSON with {', '.join(Request._fields)}"
    )


def measure(options):
    if not options.trace:
        raise parts.Skipped("give --trace PATH, such as Mooncake's conversation_trace.jsonl")
    limit, capacities = (300, (1000,)) if options.quick else (None, (1000, 3000, 10000, 30000))
    requests = read(options.trace, limit)
    prompts = [request.chunks for request in requests]

    def replay(job):
        with Remote("benchmarks.trace:Replay", *job) as remote:
            outcome = remote.call("run", options.trace.resolve(), limit)
        parts.say(f"    {job[0]} chunks, {job[1]}")
        return outcome

    jobs = list(itertools.product(capacities, WAYS))
    with ThreadPoolExecutor(min(cores(), len(jobs))) as pool:  # nothing here is timed
        outcomes = dict(zip(jobs, pool.map(replay, jobs), strict=True))
    rows = {
        str(capacity): {way: outcomes[capacity, way] for way in WAYS}
        | {"lru": {"hits": lru_hits(prompts, capacity)}}
        | {"optimum": {"hits": optimum_hits(prompts, capacity)}}
        for capacity in capacities
    }
    return {"requests": len(requests), "chunks": sum(map(len, prompts)), "by_capacity": rows}


class Replay:
    """Each request is retrieved, checked and stored. A chunk's bytes are its id in the trace."""

    def __init__(self, capacity, way):
        self._capacity, self._way = capacity, way
        self._stack = contextlib.ExitStack()
        self._server = self._stack.enter_context(KVShmServer(capacity * _ENTRY_BYTES, CHUNK_TOKENS))
        self._server.wait_for_pool()

    def run(self, path, limit):
        import torch

        requests = read(path, limit)
        blocks = np.arange(max(r.input_length + r.output_length for r in requests) // CHUNK_TOKENS)
        kv = np.zeros((len(blocks), _ENTRY_BYTES // 8), np.int64)
        hits = 0
        with kvshm.connect(self._server.url, "trace", "mapped", self._way == "uncapped") as client:
            client.register([torch.from_numpy(kv)], CHUNK_TOKENS)
            for number, request in enumerate(requests):
                prompt = np.repeat(request.hash_ids, CHUNK_TOKENS)[: request.input_length]
                ids = np.array(request.chunks, np.int64)[:, None]
                kv[: len(ids)] = -1
                found = client.retrieve(prompt, blocks).result() // CHUNK_TOKENS
                if (kv[:found] != ids[:found]).any():
                    raise RuntimeError(f"request {number} got wrong bytes")
                hits += found
                kv[: len(ids)] = ids
                # Sampled output is never the same twice.
                tokens = np.concatenate([prompt, np.full(request.output_length, -1 - number)])
                steps = range(PIECE_TOKENS, len(prompt), PIECE_TOKENS)
                for end in (*(steps if self._way == "pieces" else ()), len(tokens)):
                    client.store(tokens[:end], blocks, prompt_len=len(prompt)).result()
            status = client.stats()
        if status["capacity_bytes"] != self._capacity * _ENTRY_BYTES:
            raise RuntimeError(f"the pool is {status['capacity_bytes']} bytes, not as asked")
        return {"hits": hits, "written": status["stored_chunks_total"]}

    def close(self):
        self._stack.close()


def _prefix_hits(chunks, cache):
    return sum(1 for _ in itertools.takewhile(cache.__contains__, chunks))


def lru_hits(prompts, capacity):
    """The reference: the whole pool, and a prompt's tail goes before its head."""
    cache, hits = collections.OrderedDict(), 0
    for chunks in prompts:
        hits += _prefix_hits(chunks, cache)
        for chunk in reversed(chunks):
            cache[chunk] = None
            cache.move_to_end(chunk)
        while len(cache) > capacity:
            cache.popitem(last=False)
    return hits


def optimum_hits(prompts, capacity):
    """Evict what is next used farthest ahead, which takes knowing the future."""
    next_uses, upcoming = [], {}
    for number in reversed(range(len(prompts))):
        next_uses.append([upcoming.get(chunk, math.inf) for chunk in prompts[number]])
        upcoming.update(dict.fromkeys(prompts[number], number))
    cache, farthest, hits = {}, [], 0
    for chunks, uses in zip(prompts, reversed(next_uses), strict=True):
        hits += _prefix_hits(chunks, cache)
        for depth, (chunk, use) in enumerate(zip(chunks, uses, strict=True)):
            cache[chunk] = use
            heapq.heappush(farthest, (-use, -depth, chunk))
        while len(cache) > capacity:
            use, _, chunk = heapq.heappop(farthest)
            if cache.get(chunk) == -use:
                del cache[chunk]
    return hits


def tables(result):
    rows = result["by_capacity"]
    labels = WAYS | {"lru": "Reference LRU", "optimum": "Optimum"}
    rates = [
        [label, *(f"{row[way]['hits'] / result['chunks']:.4f}" for row in rows.values())]
        for way, label in labels.items()
    ]
    chunk_tib = CHUNK_TOKENS * LLAMA_8B.token_bytes / (1 << 40)
    written = [
        [label]
        + [
            f"{row[way]['written']} ({row[way]['written'] * chunk_tib:.2f})"
            for row in rows.values()
        ]
        for way, label in WAYS.items()
    ]
    header = ["Capacity in chunks", *rows]
    return [
        Table(f"Hit rate over {result['requests']} requests", header, rates),
        Table("Chunks written (and TiB, at Llama-3.1-8B's size)", header, written),
    ]


def targets(result):
    rows = result["by_capacity"].values()
    return [
        Target(
            f"Trace hits that differ from the reference LRU's: {WAYS[way]}",
            sum(abs(row[way]["hits"] - row["lru"]["hits"]) for row in rows),
            "at most",
            0,
        )
        for way in ("whole", "pieces")
    ]


if __name__ == "__main__":
    parts.main()
