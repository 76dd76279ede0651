"""`kvshm verify` on real engines: it passes those that are right, and no others."""

import re

import pytest

from kvshm.shm_layout.errors import Error
from tests.engine.verifying import ON_CPU, change_of_an_own_hit_by_erasing, run_trials, run_verify

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(600)]

# This build of vLLM fails on a Mamba2 prefill step of more than a block.
ALIGNED = ["--enable-prefix-caching", "--mamba-cache-mode", "align"]
MAMBA2 = [*ALIGNED, "--max-num-batched-tokens", "128"]
full = pytest.mark.full


@pytest.mark.parametrize(
    ("name", "flags", "loaded"),
    [
        pytest.param("llama", [], [512, 768, 768, 512], id="llama"),
        pytest.param("sliding_window", [], [512, 512, 768, 512], id="window", marks=full),
        pytest.param("mamba2", MAMBA2, [256, 256, 384, 256], id="mamba2", marks=full),
        pytest.param(
            "gated_deltanet",
            [*ALIGNED, "--dtype", "bfloat16"],
            [256, 256, 384, 256],
            id="deltanet",
            marks=full,
        ),
        pytest.param("llama", ["-tp", "2"], [512, 768, 768, 512], id="two_ranks", marks=full),
        pytest.param(
            "llama", ["--no-enable-prefix-caching"], [512, 768, 768, 512], id="alone", marks=full
        ),
    ],
)
def test_an_engine_that_is_right_passes(host, model_named, server, name, flags, loaded):
    findings = host.run(run_trials, model_named(name), [*ON_CPU, *flags], server.url)
    assert not list(findings.faults()), findings
    assert [trial.loaded_tokens for trial in findings.trials] == loaded
    assert all(trial.recomputed_s > 0 and trial.loaded_s > 0 for trial in findings.trials)


@pytest.mark.parametrize(
    ("name", "flags", "group"),
    [
        pytest.param("llama", [], 0, id="llama"),
        pytest.param("sliding_window", [], 0, id="window-0", marks=full),
        pytest.param("sliding_window", [], 1, id="window-1", marks=full),
        pytest.param("mamba2", MAMBA2, 0, id="mamba2-0", marks=full),
        pytest.param("mamba2", MAMBA2, 1, id="mamba2-1", marks=full),
    ],
)
def test_an_engine_fails_if_its_loads_bring_other_bytes_for_one_block(
    host, model_named, server, name, flags, group
):
    findings = host.run(run_trials, model_named(name), [*ON_CPU, *flags], server.url, group)
    assert any("the hit is wrong" in fault for fault in findings.faults()), findings


@full
def test_dummy_weights_prove_nothing(host, llama, server):
    findings = host.run(run_trials, llama, [*ON_CPU, "--load-format", "dummy"], server.url)
    (fault,) = findings.faults()
    assert "wrong KV would not be noticed" in fault


@full
@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--max-model-len", "300"], "--max-model-len of 528 or more"),
        (["--port", "8000"], "unrecognized arguments: --port 8000"),
    ],
)
def test_flags_that_leave_no_trial_are_named(host, llama, server, flags, reason):
    with pytest.raises(RuntimeError, match=f"{Error.__name__}: .*{reason}"):
        host.run(run_trials, llama, [*ON_CPU, *flags], server.url)


@full
def test_the_command_passes_a_pretrained_model_on_each_route():
    flags = [flag for flag in ON_CPU if flag != "--skip-tokenizer-init"]
    done = run_verify("HuggingFaceTB/SmolLM2-135M-Instruct", *flags, "--l1-size-gb", "0.25")
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.findall(r"^On (\w+)", done.stdout, re.MULTILINE) == ["mapped", "ring"]
    assert "Verified on mapped, ring" in done.stdout


@full
def test_the_command_gives_the_reason_why_an_engine_runs_uncached(model_named, tmp_path):
    flags = [*ON_CPU, "--no-enable-prefix-caching"]
    done = run_verify("--l1-size-gb=0.1", model_named("mamba2"), *flags, TMPDIR=str(tmp_path))
    assert done.returncode == 1 and "Verified" not in done.stdout
    assert re.search("the engine runs uncached: .*prefix", done.stderr), done.stderr
    assert "runs uncached" in next(tmp_path.glob("kvshm-verify-*/auto.log")).read_text()


@full
def test_erasing_the_kv_reaches_what_the_model_reads(host, llama, server):
    assert host.run(change_of_an_own_hit_by_erasing, llama, server.url) > 0.1
