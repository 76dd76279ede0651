"""Full pools of ten thousand to a million entries: time per operation, memory and pauses."""

import contextlib
import time
from functools import partial

import numpy as np

import kvshm
from benchmarks.support import parts, watched_server
from benchmarks.support.parts import Table, Target, ratio
from benchmarks.support.servers import KVShmServer
from kvshm._bench.figures import spread, summarize

OPERATIONS = "lookup", "retrieve", "store"
_CHUNK_TOKENS = 4  # tiny chunks, so that the index is what takes the time
_ENTRY_WORDS = 32
_FILL_CHUNKS = 256  # in each prompt that fills the pool
_TIMED_CHUNKS = 32  # as in a prompt of 8,192 tokens
_BATCH = 25


def measure(options):
    sizes, rounds = ((10_240, 20_480), 2) if options.quick else ((10_240, 102_400, 1_024_000), 40)
    with contextlib.ExitStack() as stack:
        pools = {str(entries): _FullPool(stack, entries) for entries in sizes}
        rows = {name: dict(pool.filling) for name, pool in pools.items()}
        for operation in OPERATIONS:  # stores come last, since they evict what the others ask for
            turns = {name: partial(pool.batch, operation) for name, pool in pools.items()}
            for name, batches in parts.take_turns(turns, rounds, warm_rounds=1).items():
                rows[name][operation] = summarize(np.concatenate(batches))
        for name, pool in pools.items():
            rows[name] |= pool.collections()
    return {"by_entries": rows}


class _FullPool:
    def __init__(self, stack, entries):
        import torch

        parts.say(f"    filling {entries} entries")
        self._server = stack.enter_context(
            KVShmServer(entries * _ENTRY_WORDS * 8, _CHUNK_TOKENS, watched_server.__name__)
        )
        self._server.wait_for_pool()
        self._random = np.random.default_rng(0)
        self._kv = np.zeros((_FILL_CHUNKS, _ENTRY_WORDS), np.int64)
        self._blocks = np.arange(_FILL_CHUNKS)
        self._client = stack.enter_context(kvshm.connect(self._server.url, "growth"))
        self._client.register([torch.from_numpy(self._kv)], _CHUNK_TOKENS)
        self._prompts = 0
        self._pauses_at_start = len(watched_server.pauses(self._server.log))
        empty_bytes = self._server.resident_bytes(["Anon"])
        seconds = [self.store(_FILL_CHUNKS) for _ in range(entries // _FILL_CHUNKS)]
        if (chunks := self._server.status()["chunks"]) != entries:
            raise RuntimeError(f"the pool holds {chunks} entries, not {entries}")
        self.filling = {
            "index_bytes_per_entry": (self._server.resident_bytes(["Anon"]) - empty_bytes) / chunks,
            "filling_store": summarize(seconds),
        }

    def batch(self, operation):
        return [getattr(self, operation)(_TIMED_CHUNKS) for _ in range(_BATCH)]

    def store(self, chunks):
        tokens, self._kv[:chunks] = self._prompt(self._prompts, chunks)
        self._prompts += 1
        return _timed(lambda: self._client.store(tokens, self._blocks).result(), len(tokens))

    def lookup(self, chunks):
        tokens, _ = self._prompt(self._random.integers(self._prompts), chunks)
        return _timed(lambda: self._client.lookup(tokens), len(tokens))

    def retrieve(self, chunks):
        tokens, words = self._prompt(self._random.integers(self._prompts), chunks)
        self._kv[:chunks] = -1
        seconds = _timed(lambda: self._client.retrieve(tokens, self._blocks).result(), len(tokens))
        if (self._kv[:chunks] != words).any():
            raise RuntimeError("a retrieve returned wrong bytes")
        return seconds

    def collections(self):
        pauses = watched_server.pauses(self._server.log)
        if not self._pauses_at_start:
            raise RuntimeError("no collection was seen even during imports, so none would be later")
        pauses = pauses[self._pauses_at_start :]
        return {"collections": len(pauses), "longest_pause_s": max(pauses, default=0.0)}

    def _prompt(self, number, chunks):
        words = number * _FILL_CHUNKS + self._blocks[:chunks, None]
        return np.full(chunks * _CHUNK_TOKENS, number), words


def _timed(call, expected_tokens):
    start = time.perf_counter()
    tokens = call()
    seconds = time.perf_counter() - start
    if tokens != expected_tokens:
        raise RuntimeError(f"an operation gave {tokens} tokens, not {expected_tokens}")
    return seconds


def tables(result):
    header = [
        "Entries",
        *(f"{operation.capitalize()}, µs" for operation in OPERATIONS),
        "Index bytes an entry",
        "Longest collector pause, ms",
        "Longest store while filling, ms",
    ]
    rows = [
        [
            entries,
            *(spread(row[operation], 1e6) for operation in OPERATIONS),
            row["index_bytes_per_entry"],
            row["longest_pause_s"] * 1e3,
            row["filling_store"]["max"] * 1e3,
        ]
        for entries, row in result["by_entries"].items()
    ]
    return [Table(f"Operations on {_TIMED_CHUNKS} chunks in a full pool", header, rows)]


def targets(result):
    rows = result["by_entries"]
    (fewest, small), *_, (most, large) = rows.items()
    pause_ms = max(row["longest_pause_s"] for row in rows.values()) * 1e3
    return [
        *(
            Target(
                f"Time of a {name} at {most} entries / at {fewest}",
                ratio(large[name], small[name]),
                "at most",
                1.5,
            )
            for name in OPERATIONS
        ),
        Target(f"Index bytes an entry, at {most}", large["index_bytes_per_entry"], "under", 400),
        Target("Longest collector pause, ms", pause_ms, "at most", 10),
    ]


if __name__ == "__main__":
    parts.main()
