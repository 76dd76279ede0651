"""Recurrent models: where a hit can end, the GPU's checkpoints within a step, and speculation."""

from dataclasses import replace

import pytest

from tests.simulation.configs import RELEASE  # isort: skip (it sets vLLM's environment)

from kvshm.connector.vllm.compat.releases import UNTESTED_VARIABLE
from tests.simulation.check_models import hit
from tests.simulation.check_uncached import check_uncached
from tests.simulation.recurrent import RunningState
from tests.simulation.serving import FULL, PROMPT, STATE, several_groups, start

pytestmark = several_groups
since_0_35 = pytest.mark.skipif(RELEASE < 35, reason="the simulation has its runner from 0.35")
ON_A_GPU = replace(STATE, has_checkpoints=True)
STATES = [STATE, pytest.param(ON_A_GPU, marks=since_0_35)]
SPARSE = {"prefix_cache_retention_interval": 0}


def tokens_hit(engine, prompts):
    return [hit(engine, prompt) for prompt in prompts]


@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize("unit", [None, 2])
def test_conversations_hit_their_system_prompt_from_the_third_on(host, state, unit):
    cache = {"cache_config": SPARSE | {"prefix_match_unit": unit}}
    engine = start(host, [state, FULL], sections=cache)
    conversations = [[*PROMPT[:18], *[number] * 17] for number in range(4)]
    assert tokens_hit(engine, conversations) == [0, 0, 16, 16]


@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize("unit", [None, 2])
@pytest.mark.parametrize("length", range(32, 38))
def test_a_prompt_hits_to_its_last_edge_whatever_the_match_unit(host, state, unit, length):
    cache = {"cache_config": SPARSE | {"prefix_match_unit": unit}}
    engine = start(host, [state, FULL], sections=cache)
    if RELEASE < 32 and not (unit or length % 4):
        pytest.skip("vLLM keeps only the state after the last token, from which nothing resumes")
    assert tokens_hit(engine, [range(length)] * 2) == [0, (length - 1) // 4 * 4]


@pytest.fixture
def untested(monkeypatch):
    monkeypatch.setenv(UNTESTED_VARIABLE, "1")


def two_turns(host, draft, answer_tokens=40, **options):
    """Return the hit of a second turn, which repeats the first turn's prompt and its answer."""
    sections = {"cache_config": {"prefix_cache_retention_interval": None}}
    settings = {"save_decode_cache": True}
    engine = start(
        host, [ON_A_GPU, FULL], sections=sections, draft=draft, settings=settings, **options
    )
    hit(engine, PROMPT, answer_tokens)
    return hit(engine, [*PROMPT, *range(1035, 1035 + answer_tokens)], 10)


@since_0_35
@pytest.mark.parametrize("draft", ["ngram", "one-module mtp", "mtp", "dflash"])
@pytest.mark.parametrize("async_scheduling", [False, True])
def test_a_hit_within_a_drafted_answer_has_the_right_state(host, untested, draft, async_scheduling):
    assert two_turns(host, draft, async_scheduling=async_scheduling) > len(PROMPT)
    assert host.seen["rejected drafts"] and host.seen["copies after sampling"]


@since_0_35
def test_a_runner_that_leaves_out_the_copy_after_sampling_is_caught(host, untested, monkeypatch):
    monkeypatch.setattr(RunningState, "copy_after_sampling", lambda *_: False)
    with pytest.raises(AssertionError, match="read wrong KV"):
        # A turn reads only its last edge, which needs the copy only if a draft passed over it.
        for answer_tokens in range(8, 60, 4):
            two_turns(host, "one-module mtp", answer_tokens)


def test_with_speculation_it_runs_uncached_unless_asked(host, lines):
    reason = UNTESTED_VARIABLE if RELEASE >= 35 else "needs vLLM 0.35"
    check_uncached(start(host, [STATE, FULL], draft="ngram"), lines, reason)


@since_0_35
def test_with_speculation_in_a_pipeline_it_runs_uncached(host, untested, lines):
    engine = start(host, [STATE, FULL], draft="ngram", pipeline_ranks=2)
    check_uncached(engine, lines, "pipeline")
