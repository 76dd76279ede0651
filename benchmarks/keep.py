"""--keep-l1: how soon a restarted server gives hits, and what its records cost a store."""

import contextlib
import logging
import secrets
import signal
import time
from functools import partial

import numpy as np

import kvshm
from benchmarks.support import parts
from benchmarks.support.parts import Table, Target, ratio
from benchmarks.support.servers import GIB, KVShmServer
from kvshm._bench.figures import spread, summarize
from kvshm.shm_layout import room, segment

ENTRIES = 100_000
ENTRY_BYTES = 10 * GIB // ENTRIES // 64 * 64
CHUNK_TOKENS = 256
PROMPT_CHUNKS = 32
# name: bytes in a chunk, chunks in a store, and rounds
STORES = {
    "32 chunks of 105 KiB": (ENTRY_BYTES, PROMPT_CHUNKS, 200),
    "1 chunk of 32 MiB": (32 << 20, 1, 60),
}
_PAIRS = 4  # of servers: two processes that run the same code still differ by a few percent


def measure(options):
    logging.getLogger("kvshm").setLevel(logging.ERROR)  # the outages are meant
    entries, restarts = (1024, 1) if options.quick else (ENTRIES, 3)
    if min(room.limits()).room_bytes < entries * ENTRY_BYTES + GIB:
        raise parts.Skipped("it needs 11 GiB free, in memory and in /dev/shm")
    stores = {
        name: _store_times(chunk_bytes, chunks, 2 if options.quick else rounds)
        for name, (chunk_bytes, chunks, rounds) in STORES.items()
    }
    return {"entries": entries, "restarts": _restart_times(entries, restarts), "stores": stores}


class Engine(contextlib.ExitStack):
    def __init__(self, url, chunk_bytes, chunks):
        import torch

        super().__init__()
        self._kv = np.ones((chunks, chunk_bytes // 8), np.int64)
        self._blocks = np.arange(chunks)
        self._client = self.enter_context(kvshm.connect(url, "keep"))
        self._client.register([torch.from_numpy(self._kv)], CHUNK_TOKENS)
        self.prompts = 0

    def store(self):
        tokens, self._kv[:, [0, -1]] = self._prompt(self.prompts)
        self.prompts += 1
        start = time.perf_counter()
        if self._client.store(tokens, self._blocks).result() != len(tokens):
            raise RuntimeError("a store did not write all of its prompt")
        return time.perf_counter() - start

    def hits(self, number):
        tokens, marks = self._prompt(number)
        self._kv[:, [0, -1]] = -1
        with contextlib.suppress(kvshm.Error):
            if self._client.retrieve(tokens, self._blocks).result() == len(tokens):
                if (self._kv[:, [0, -1]] != marks).any():
                    raise RuntimeError("a retrieve returned wrong bytes")
                return True
        return False

    def _prompt(self, number):
        chunks = len(self._blocks)
        return np.full(chunks * CHUNK_TOKENS, number), number * chunks + self._blocks[:, None]


@contextlib.contextmanager
def keep_flags():
    name = f"bench-{secrets.token_hex(4)}"
    try:
        yield "--keep-l1", name
    finally:
        for path in segment.DIRECTORY.glob(f"kvshm-kept-{name}.*"):
            path.unlink()


def _store_times(chunk_bytes, chunks, rounds):
    """In full pools, so that each new chunk evicts one."""
    with contextlib.ExitStack() as stack:
        turns = {}
        for pair in range(_PAIRS):
            for kind, flags in ("plain", ()), ("kept", stack.enter_context(keep_flags())):
                server = stack.enter_context(KVShmServer(128 << 20, flags=flags))
                server.wait_for_pool()
                engine = stack.enter_context(Engine(server.url, chunk_bytes, chunks))
                while not server.status()["evicted_chunks_total"]:
                    engine.store()
                turns[kind, pair] = lambda engine=engine: [engine.store() for _ in range(3)][1:]
        samples = parts.take_turns(turns, rounds, warm_rounds=2)
    return {
        kind: summarize(np.ravel([samples[kind, pair] for pair in range(_PAIRS)]))
        for kind in ("plain", "kept")
    }


def _restart_times(entries, restarts):
    """From the new server's launch to the first whole hit of a client that was left to itself."""
    times = {"SIGKILL": [], "SIGTERM": []}
    with contextlib.ExitStack() as stack:
        pool_bytes = 10 * GIB * entries // ENTRIES
        start = partial(KVShmServer, pool_bytes, flags=stack.enter_context(keep_flags()))
        server = stack.enter_context(start())
        server.wait_for_pool()
        engine = stack.enter_context(Engine(server.url, ENTRY_BYTES, PROMPT_CHUNKS))
        for _ in range(entries // PROMPT_CHUNKS):
            engine.store()
        for name in [*times] * restarts:
            server.process.send_signal(signal.Signals[name])
            server.process.wait()
            server = stack.enter_context(start(port=server.port))
            times[name].append(server.wait_until(partial(engine.hits, 0)))
            if (chunks := server.status()["chunks"]) != entries:
                raise server.failure(f"the adopted pool holds {chunks} entries, not {entries}")
        if not all(map(engine.hits, range(engine.prompts))):
            raise server.failure("a prompt was lost")
    return {name: summarize(seconds) for name, seconds in times.items()}


def _cost_percent(row):
    return 100 * (ratio(row["kept"], row["plain"]) - 1)


def tables(result):
    restarts = [[name, row["median"], row["max"]] for name, row in result["restarts"].items()]
    stores = [
        [name, spread(row["plain"], 1e6), spread(row["kept"], 1e6), _cost_percent(row)]
        for name, row in result["stores"].items()
    ]
    return [
        Table(
            f"From launch to the first hit in a kept pool of {result['entries']} entries",
            ["The last server ended by", "Median, s", "Slowest, s"],
            restarts,
        ),
        Table("A store into a full pool", ["Store", "Plain, µs", "Kept, µs", "Cost, %"], stores),
    ]


def targets(result):
    slowest_s = max(row["max"] for row in result["restarts"].values())
    return [
        Target("First hit in an adopted pool, s", slowest_s, "at most", 2),
        *(
            Target(f"Cost of the records to a store of {name}, %", _cost_percent(row), "under", 5)
            for name, row in result["stores"].items()
        ),
    ]


if __name__ == "__main__":
    parts.main()
