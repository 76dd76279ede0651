import os

from tests.simulation.__main__ import run_seeds
from tests.simulation.changes import CHANGES
from tests.simulation.configs import RELEASE
from tests.simulation.models import METHODS, RECURRENT_METHODS
from tests.simulation.scenario import Scenario

_SURVIVED = "hits", "abort", "preemptions", "failed loads"
_NEW_KINDS = (
    *METHODS,
    *(f"recurrent and {method}" for method in RECURRENT_METHODS),
    *["checkpoints", "a drafter's window"] * (RELEASE >= 35),
    *("mla", "4 tensor ranks", "2 decode context ranks", "2 pipeline ranks"),
    *("mla over 4 tensor ranks", "mla over 4 tensor ranks and 2 decode context ranks"),
    *["ring"] * (RELEASE >= 30),
)
_KIND_NEEDED_BY = {f"{event} with {kind}": kind for event in _SURVIVED for kind in _NEW_KINDS}
_MAX_FURTHER_SEEDS = 10_000
_MUST_HAPPEN = (
    *("commits", "preemptions", "failed loads", "failed load copies", "failed store copies"),
    *["checkpoints", "copies after sampling"] * (RELEASE >= 35),
    *("evictions before a load", "repeated lookups", "rejected drafts", "streamed inputs"),
    *("shortened prompts", "resets with blocks held", "resets with a hit waiting"),
    *("resets during a hit in most of the pool", "hits with priority"),
    *(f"hits with kvshm as member {number}" for number in (0, 1)),
    *CHANGES,
    *("requests that span a change", "stale hits of vLLM's own"),
    *("reset", "sleep", "kill", "stall", "stick", "endless stalls"),
    *(f"aborts while {s}" for s in ("WAITING", "WAITING_FOR_REMOTE_KVS", "RUNNING", "PREEMPTED")),
    *(f"hits with {t}" for t in ("full", "sliding", "LRU", "adaptive")),
    *(f"hits with {t}" for t in ("recurrent", "differing blocks", "lazy stores") if RELEASE >= 30),
    *(
        f"hits with {t}"
        for t in ("Scheduler", "AsyncScheduler", "speculation", "save_decode_cache")
    ),
    *_KIND_NEEDED_BY,
    *(f"hits with {ranks} {kind} ranks" for ranks in (2, 3) for kind in ("tensor", "pipeline")),
    *(f"{event} with {count} hosts" for event in _SURVIVED for count in (2, 3)),
    *(f"hits with {kind} across hosts" for kind in ("tensor ranks", "stages", "repeated KV")),
    "hits with hosts of unequal size",
    *(f"hits with prefix caching {state}" for state in ("on", "off")),
)


def events_of(seeds):
    seen, replays = run_seeds(seeds)
    assert not replays, "\n".join(["replay with:", *replays])
    return set(+seen)


def could_show(seed, events):
    """Most rare events need one kind of model, which is known before a seed runs."""
    kinds = Scenario(seed).model.traits
    return any(event not in _KIND_NEEDED_BY or _KIND_NEEDED_BY[event] in kinds for event in events)


def test_no_seed_reads_or_commits_a_wrong_byte_hangs_or_leaks():
    first, count = map(int, os.environ.get("KVSHM_TEST_SEEDS", "0,250").split(","))
    unseen = set(_MUST_HAPPEN) - events_of(range(first, first + count))
    # Any change to the scenario deals the seeds anew, so a rare event may need further ones.
    for seed in range(first + count, first + count + _MAX_FURTHER_SEEDS):
        if unseen and could_show(seed, unseen):
            unseen -= events_of([seed])
    assert not unseen


def test_a_seed_replays_exactly():
    assert run_seeds(range(8)) == run_seeds(range(8))
