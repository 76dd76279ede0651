import os

from tests.simulation.__main__ import run_seeds
from tests.simulation.configs import RELEASE

_MUST_HAPPEN = (
    *("commits", "preemptions", "failed loads", "failed load copies", "failed store copies"),
    *("evictions before a load", "repeated lookups", "rejected drafts", "streamed inputs"),
    *("shortened prompts", "resets with blocks held", "resets with a hit waiting"),
    *(f"hits with kvshm as member {number}" for number in (0, 1)),
    *("reset", "sleep", "reload", "kill", "stall", "stick", "endless stalls"),
    *(f"aborts while {s}" for s in ("WAITING", "WAITING_FOR_REMOTE_KVS", "RUNNING", "PREEMPTED")),
    *(f"hits with {t}" for t in ("full", "sliding")),
    *(f"hits with {t}" for t in ("recurrent", "differing blocks") if RELEASE >= 30),
    *(
        f"hits with {t}"
        for t in ("Scheduler", "AsyncScheduler", "speculation", "save_decode_cache")
    ),
    *(f"hits with {ranks} {kind} ranks" for ranks in (2, 3) for kind in ("tensor", "pipeline")),
    *(f"hits with prefix caching {state}" for state in ("on", "off")),
)


def test_no_seed_reads_or_commits_a_wrong_byte_hangs_or_leaks():
    first, count = map(int, os.environ.get("KVSHM_TEST_SEEDS", "0,250").split(","))
    seen, replays = run_seeds(range(first, first + count))
    assert not replays, "\n".join(["replay with:", *replays])
    assert not [event for event in _MUST_HAPPEN if not seen[event]]


def test_a_seed_replays_exactly():
    assert run_seeds(range(8)) == run_seeds(range(8))
