"""An idle server, beside LMCache's: time until ready, memory apart from the pool, and CPU."""

import compileall
import time
from functools import partial

from benchmarks.support import parts
from benchmarks.support.parts import Table, Target, ratio
from benchmarks.support.remote import ROOT
from benchmarks.support.servers import (
    GIB,
    LMCACHE_PYTHON,
    NO_LMCACHE,
    KVShmServer,
    LMCacheServer,
    cpu_seconds,
)
from kvshm._bench.figures import spread

_SETTLE_S = 0.5


def measure(options):
    pool_gib, rounds, idle_s = (0.25, 1, 0.5) if options.quick else (4, 3, 2.0)
    # As pip does for an installed package, LMCache included. A checkout may have no bytecode.
    for package in ("", "connector", "server", "shm_layout", "transport"):
        compileall.compile_dir(ROOT / "kvshm" / package, quiet=1)
    servers = {"kvshm": KVShmServer}
    if LMCACHE_PYTHON.exists():
        servers["LMCache"] = LMCacheServer
    else:
        parts.say(NO_LMCACHE)
    turns = {name: partial(_watch, start, pool_gib, idle_s) for name, start in servers.items()}
    # The median of three leaves out a first start that reads its files from the disk.
    samples = parts.take_turns(turns, rounds)
    rows = {name: parts.summarize_fields(each) for name, each in samples.items()}
    return {"pool_gib": pool_gib, "by_server": rows}


def _watch(start, pool_gib, idle_s):
    with start(int(pool_gib * GIB)) as server:
        if isinstance(server, KVShmServer):
            server.wait_for_pool()
        time.sleep(_SETTLE_S)
        cpu_before_s = cpu_seconds(server.pid)
        time.sleep(idle_s)
        return {
            "ready_s": server.ready_s,
            "core_share": (cpu_seconds(server.pid) - cpu_before_s) / idle_s,
            "resident_bytes": server.resident_bytes(),
        }


def tables(result):
    rows = [
        [
            name,
            spread(row["ready_s"]),
            row["resident_bytes"]["median"] / 1e6,
            row["core_share"]["median"] * 100,
        ]
        for name, row in result["by_server"].items()
    ]
    header = ["", "Ready after, s", "Resident beside the pool, MB", "% of a core"]
    return [Table(f"An idle server with {result['pool_gib']} GiB", header, rows)]


def targets(result):
    own, peer = result["by_server"]["kvshm"], result["by_server"].get("LMCache", {})
    ready = ratio(own["ready_s"], peer.get("ready_s"))
    return [
        Target("Time until the server is ready / LMCache's", ready, "at most", 0.1),
        Target("Idle server, resident MB", own["resident_bytes"]["median"] / 1e6, "under", 60),
        Target("Idle server, % of a core", own["core_share"]["median"] * 100, "under", 1),
    ]


if __name__ == "__main__":
    parts.main()
