"""--keep-l1: how soon a full pool gives hits after a restart with twice or half its size."""

import contextlib
import logging
from functools import partial

from benchmarks import keep
from benchmarks.support import parts
from benchmarks.support.parts import Table, Target
from benchmarks.support.servers import GIB, KVShmServer
from kvshm._bench.figures import summarize
from kvshm.shm_layout import room

POOL_BYTES = 8 * GIB
CHUNK_BYTES = 128 << 10  # small, so that there are many records to replace
FACTORS = {"Twice the size": 2, "Half the size": 0.5}


def measure(options):
    logging.getLogger("kvshm").setLevel(logging.ERROR)  # the outages are meant
    pool_bytes, rounds = (64 << 20, 1) if options.quick else (POOL_BYTES, 3)
    if min(room.limits()).room_bytes < 2 * pool_bytes + GIB:
        raise parts.Skipped("it needs 17 GiB free, in memory and in /dev/shm")
    times = {
        name: summarize([_time_to_first_hit(pool_bytes, factor) for _ in range(rounds)])
        for name, factor in FACTORS.items()
    }
    return {"pool_bytes": pool_bytes, "times": times}


def _time_to_first_hit(pool_bytes, factor):
    """From the new server's launch, for a client that was left to itself.

    The newest prompts lie in the pool's second half, so to halve it moves every chunk that stays.
    """
    prompts = pool_bytes // (CHUNK_BYTES * keep.PROMPT_CHUNKS)
    with contextlib.ExitStack() as stack:
        flags = stack.enter_context(keep.keep_flags())
        old = stack.enter_context(KVShmServer(pool_bytes, flags=flags))
        old.wait_for_pool()
        engine = stack.enter_context(keep.Engine(old.url, CHUNK_BYTES, keep.PROMPT_CHUNKS))
        for _ in range(prompts):
            engine.store()
        if old.status()["used_bytes"] != pool_bytes:
            raise old.failure("the pool is not full")
        old.process.terminate()
        old.process.wait()

        new = stack.enter_context(KVShmServer(int(factor * pool_bytes), flags=flags, port=old.port))
        seconds = new.wait_until(partial(engine.hits, prompts - 1))
        staying = range(prompts - int(min(1, factor) * prompts), prompts)
        if list(filter(engine.hits, range(prompts))) != list(staying):
            raise new.failure("the pool does not hold just the newest prompts that fit")
    return seconds


def tables(result):
    rows = [[name, row["median"], row["max"]] for name, row in result["times"].items()]
    title = f"From launch to the first hit in a full pool of {result['pool_bytes'] / GIB:g} GiB"
    return [Table(title, ["The new server has", "Median, s", "Slowest, s"], rows)]


def targets(result):
    return [
        Target(f"First hit in a kept pool: {name.lower()}, s", row["max"], "at most", 5)
        for name, row in result["times"].items()
    ]


if __name__ == "__main__":
    parts.main()
