"""Replay a request trace through the real server: hit rate by capacity, and bytes written."""

import collections
import contextlib
import gzip
import heapq
import itertools
import json
import math
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from benchmarks.support import parts
from benchmarks.support.parts import Table, Target
from benchmarks.support.remote import Remote
from benchmarks.support.servers import KVShmServer
from kvshm._bench.figures import cores
from kvshm._bench.geometry import LLAMA_8B
from kvshm.shm_layout.errors import Error
from kvshm.shm_layout.pool import Pool
from kvshm.transport.client.session import Session
from kvshm.transport.protocol import messages as m
from kvshm.transport.protocol.address import Address

CHUNK_TOKENS = 512  # the trace has one id for as many
PIECE_TOKENS = 8192  # a step of chunked prefill
WAYS = {
    "whole": "kvshm",
    "pieces": "kvshm, stored in pieces",
    "uncapped": "kvshm, no prompt cap",
    "adaptive": "kvshm, adaptive eviction",
}
_ENTRY_BYTES = 4096  # hit rates do not depend on it
_NAMESPACE = m.Namespace(b"trace", CHUNK_TOKENS, (m.Group(1, 0, (_ENTRY_BYTES,)),))
_TIMEOUT_S = 60


class Request(NamedTuple):
    input_length: int
    output_length: int
    hash_ids: list

    @property
    def chunks(self):
        return self.hash_ids[: self.input_length // CHUNK_TOKENS]


def read(path, limit=None):
    try:
        with (gzip.open if str(path).endswith(".gz") else open)(path, "rt") as lines:
            rows = map(json.loads, itertools.islice(filter(str.strip, lines), limit))
            requests = [Request(*(row[name] for name in Request._fields)) for row in rows]
        if any(request.chunks for request in requests):
            return requests
        problem = f"no prompt fills a chunk of {CHUNK_TOKENS} tokens"
    except (OSError, EOFError, ValueError, KeyError, TypeError) as error:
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
        parts.say(f"    {job[0]} chunks, {job[1]}: {outcome['hits']} hits")
        return outcome

    jobs = [(capacity, way) for way in WAYS for capacity in capacities]
    with ThreadPoolExecutor(2 * cores()) as pool:  # nothing here is timed
        outcomes = dict(zip(jobs, pool.map(replay, jobs), strict=True))
    rows = {
        str(capacity): {way: outcomes[capacity, way] for way in WAYS}
        | {"lru": {"hits": lru_hits(prompts, capacity)}}
        | {"optimum": {"hits": optimum_hits(prompts, capacity)}}
        for capacity in capacities
    }
    return {"requests": len(requests), "chunks": sum(map(len, prompts)), "by_capacity": rows}


class Replay:
    """Each request is retrieved, checked and stored. A chunk's key and bytes are its id.

    This speaks the `mapped` protocol itself. It need not wait for every reply, as `kvshm.Client`
    does, and so gets through the trace several times sooner.
    """

    def __init__(self, capacity, way):
        self._way = way
        with contextlib.ExitStack() as stack:
            flags = "--eviction-policy", "adaptive" if way == "adaptive" else "LRU"
            server = KVShmServer(capacity * _ENTRY_BYTES, CHUNK_TOKENS, flags=flags)
            self._server = stack.enter_context(server)
            self._server.wait_for_pool()
            if (size_bytes := self._server.status()["capacity_bytes"]) != capacity * _ENTRY_BYTES:
                raise RuntimeError(f"a pool of {size_bytes} bytes does not hold {capacity} chunks")
            self._session = Session(Address.parse(self._server.url), _TIMEOUT_S)
            stack.callback(self._session.end, Error("the replay is over"))
            self._session.call(m.Register("trace", "trace", "mapped", 0, (_ENTRY_BYTES,)), m.Done)
            self._channel = stack.enter_context(contextlib.closing(self._session.open_channel()))
            self._pool = Pool.open(self._session.epoch)
            self.close = stack.pop_all().close
        self._entries = self._pool.array.view(np.int64).reshape(-1, _ENTRY_BYTES // 8)
        self._owed = []  # releases and commits, which go ahead of the next request

    def run(self, path, limit):
        return self.play(read(path, limit))

    def play(self, requests):
        hits, sampled = 0, itertools.count(-1, -1)  # sampled output is never the same twice
        uncapped = self._way == "uncapped"
        for request in requests:
            chunks = request.chunks
            total = (request.input_length + request.output_length * uncapped) // CHUNK_TOKENS
            ids = np.array([*chunks, *itertools.islice(sampled, total - len(chunks))], np.int64)
            keys = ids.repeat(m.KEY_BYTES // 8).tobytes()
            retrieve = m.Retrieve(_NAMESPACE, keys[: len(chunks) * m.KEY_BYTES], [0])
            step = PIECE_TOKENS // CHUNK_TOKENS if self._way == "pieces" else max(total, 1)
            for start in range(0, total, step):
                end = min(start + step, total)
                offer = keys[: end * m.KEY_BYTES], [list(range(start, end))]
                store = m.Store(_NAMESPACE, *offer, request.input_length, uncapped)
                if start:
                    (reserved,) = self._exchange((store, m.Reserved))
                else:
                    found, reserved = self._exchange((retrieve, m.Found), (store, m.Reserved))
                    hits += self._read(found, ids)
                if reserved.lease:
                    self._entries[_rows(reserved.extents)] = ids[reserved.chunks[0], None]
                    self._owed.append((m.Commit(reserved.lease), m.Done))
        self._exchange()
        return {"hits": hits, "written": self._server.status()["stored_chunks_total"]}

    def _read(self, found, ids):
        if found.lease:
            if (self._entries[_rows(found.extents)] != ids[: found.chunks, None]).any():
                raise RuntimeError(f"the prompt that begins with {ids[:3]} got wrong bytes")
            self._owed.append((m.Release(found.lease, used=True), m.Done))
        return found.chunks

    def _exchange(self, *requests):
        """Each is a message and the type of its answer. Returns the answers."""
        owed, self._owed = self._owed, []
        for body, _ in (*owed, *requests):
            self._channel.send(body)
        answers = []
        for _, expected in (*owed, *requests):
            if not (reply := self._channel.receive(_TIMEOUT_S)):
                raise self._server.failure("the server gave no answer")
            answers.append(self._session.unpack(reply, expected))
        return answers[len(owed) :]


def _rows(extents):
    """Entries are all one size, so each is one extent."""
    return np.frombuffer(extents, "<i8")[::2] // _ENTRY_BYTES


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
