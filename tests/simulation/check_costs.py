"""A hit is never worse than a miss: each seed costs no more with a warm kvshm than with none.

One seed cannot be held to exactly that, so it has these allowances:

    forward passes    5%, and two for each load, in which a short prompt might have been computed
    peak blocks       10% and 8 blocks, since the same requests overlap differently
    preemptions       25% and 6, since in a tight pool any change of timing moves them
    overtakers        none: at most as many requests as there are seats go before an urgent one

Hits end their prompts sooner, so that more of them run at once, as they would with larger steps.
So a seed's peak is also compared with that of a plain run whose steps have no limit. With
priorities it may be one prompt more: a loaded hit keeps its blocks while urgent requests pass it.

In a pool that barely holds two requests, which of them is preempted decides much of what follows.
So one seed in 50 may take up to twice its allowances.

The sums over all seeds get no such help. Passes and peak blocks may be 2% more, and preemptions no
more at all.
"""

import functools
import os

import pytest

from tests.simulation.workload import Workload  # isort: skip (it sets vLLM's environment)

from kvshm.connector.vllm.scheduler.admission import Admission
from kvshm.connector.vllm.scheduler.leaders import Leaders

_TOTAL_ALLOWANCES = {"passes": 1.02, "peak_blocks": 1.02, "preemptions": 1.0}


def seeds():
    """Fewer than the seeds of faults, since each of these is a long workload, served twice."""
    first, count = map(int, os.environ.get("KVSHM_TEST_SEEDS", "0,300").split(","))
    return range(first, first + (20 if count <= 300 else count // 5))


@functools.cache
def plain_costs(seed):
    return Workload(seed).serve_plain()


def checked_costs(seeds):
    """Serve each seed with a warm kvshm, and yield its costs if they are within the allowances."""
    spare_outliers = len(seeds) // 50
    for seed in seeds:
        workload = Workload(seed)
        plain, warm = plain_costs(seed), workload.serve_warm()
        peak_blocks = plain.peak_blocks
        if warm.peak_blocks > peak_blocks:
            peak_blocks = max(peak_blocks, workload.serve_plain(step_tokens=1 << 12).peak_blocks)
        peak_blocks += workload.prompt_blocks * (workload.policy == "priority")
        shares = {  # of each allowance
            "passes": (warm.passes - plain.passes) / (0.05 * plain.passes + 2 * warm.loads),
            "peak_blocks": (warm.peak_blocks - peak_blocks) / (0.1 * peak_blocks + 8),
            "preemptions": (warm.preemptions - plain.preemptions) / (0.25 * plain.preemptions + 6),
        }
        name = max(shares, key=shares.get)
        limit = 2 if spare_outliers else 1
        assert warm.overtakers <= workload.seats, f"seed {seed}: overtakers over the seats: {warm}"
        assert shares[name] <= limit, f"seed {seed}: {name} over the allowance: {warm} {plain}"
        spare_outliers -= shares[name] > 1
        yield warm


def test_a_warm_kvshm_costs_no_more_than_no_connector():
    warm = list(checked_costs(seeds()))
    assert all(costs.loads for costs in warm)
    for name, factor in _TOTAL_ALLOWANCES.items():
        ours = sum(getattr(costs, name) for costs in warm)
        theirs = sum(getattr(plain_costs(seed), name) for seed in seeds())
        assert 0 < ours <= factor * theirs, f"{ours} {name} in all against {theirs}"


@pytest.mark.parametrize(
    ("owner", "method", "answer", "caught_by"),
    [
        pytest.param(Leaders, "follow", None, "passes|peak_blocks", id="each loads its own copy"),
        pytest.param(
            Admission, "_free_seats", 1, "peak_blocks|overtakers", id="loads need no seat"
        ),
        pytest.param(Admission, "_blocks_to_grow", 999, "passes", id="loads wait for too much"),
    ],
)
def test_a_planted_fault_exceeds_the_allowance(monkeypatch, owner, method, answer, caught_by):
    monkeypatch.setattr(owner, method, lambda *_: answer)
    with pytest.raises(AssertionError, match=rf"seed \d+: ({caught_by}) over"):
        list(checked_costs(range(40)))
