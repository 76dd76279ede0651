"""How `kvshm verify` judges its findings, and how it reads its command line."""

import math

import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from kvshm._cli import app, verify
from kvshm._verify.findings import FAR, Findings, Trial, distance
from kvshm.shm_layout.errors import Error

TRIAL = Trial("on an edge", 769, 768, 768, 0.02, 0.0, 0.02, 0.1, 0.01, 0.02)
RIGHT = Findings("0.35.0", "mapped", 256, [TRIAL], 0.0, 0.0, 2.0)
NO_OWN_HIT = {"own_tokens": 0, "from_own": None, "own_from_recomputed": None, "own_s": None}


def with_trial(**changes):
    return replace(RIGHT, trials=[replace(TRIAL, **changes)])


@pytest.mark.parametrize(
    ("findings", "fault"),
    [
        (RIGHT, None),
        (with_trial(from_recomputed=0.09), "0.09 from a recomputation"),
        (with_trial(from_own=0.01), "0.01 from vLLM's own hit"),
        (with_trial(from_own=0.01, loaded_tokens=512), None),
        (replace(with_trial(from_own=0.01), own_from_own=0.01), None),
        (with_trial(loaded_tokens=0), "kvshm loaded nothing"),
        (with_trial(**NO_OWN_HIT), None),
        (with_trial(**NO_OWN_HIT, from_recomputed=0.3), "0.3 from a recomputation"),
        (with_trial(own_from_recomputed=0.6, from_recomputed=1.1), "1.1 from a recomputation"),
        (with_trial(own_from_recomputed=1.0), "wrong KV would not be noticed"),
        (replace(RIGHT, after_failed_load=0.1), "after a failed load"),
    ],
)
def test_the_allowance_follows_the_engines_own_rounding(findings, fault):
    faults = list(findings.faults())
    assert [fault in each for each in faults] == [True] if fault else not faults, faults


def test_a_distance_ends_where_the_answers_part_and_counts_what_is_no_number():
    near, other_near, far = {1: -1.0, 2: -1.25}, {1: -1.25, 2: -1.0}, {3: -0.5, 4: -9.0}
    assert distance([1, 1], [near, near], [2, 3], [other_near, far]) == 0.25
    assert distance([1], [near], [3], [far]) > 4
    assert distance([1], [near], [1], [near | {2: math.nan}]) == FAR
    assert distance([1], [near | {5: -math.inf}], [1], [near | {5: -math.inf}]) == 0


@pytest.fixture
def asked(monkeypatch, tmp_path):
    """What each engine would have been started with. The machine's best route is `mapped`."""
    calls = []

    def run_in_child(model, flags, url, transport, log):
        calls.append((model, flags, transport))
        route = "mapped" if transport == "auto" else transport
        return replace(RIGHT, route=route, after_failed_load=float(model == f"bad on {route}"))

    monkeypatch.setattr(verify, "run_in_child", run_in_child)
    monkeypatch.setattr(verify, "find_spec", lambda name: True)
    monkeypatch.setattr(verify.signal, "signal", lambda *_: None)
    monkeypatch.setattr(verify.tempfile, "tempdir", str(tmp_path))
    return calls


def test_vllms_flags_reach_it_as_they_were_typed(asked):
    flags = ["-tp", "2", "-cc.cudagraph_mode=FULL", "--max_model_len", "4k"]
    line = ["verify", "--l1_size_gb=0.04", "model", *flags[:2], "--transport", "ring", *flags[2:]]
    assert CliRunner().invoke(app, line).exit_code == 0
    assert asked == [("model", flags, "ring")]


def test_a_fault_on_any_route_fails_the_command(asked):
    result = CliRunner().invoke(app, ["verify", "bad on ring", "--l1-size-gb", "0.04"])
    assert [transport for *_, transport in asked] == ["auto", "ring"]
    assert isinstance(result.exception, Error) and "Verified" not in result.output
    assert result.exception.args[0].startswith("ring: after a failed load")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (["--dtype", "half", "model"], "the model comes before"),
        (["model", "--transport", "pigeon"], "pigeon"),
        (["model", "--transport", "--dtype", "half"], "--transport lacks its value"),
        (["model", "--transport"], "requires an argument"),
        (["model", "--l1-size-gb", "much"], "much"),
    ],
)
def test_a_bad_line_starts_no_engine(asked, line, message):
    result = CliRunner().invoke(app, ["verify", *line])
    assert result.exit_code and not asked
    assert message in f"{result.exception} {result.output}"
