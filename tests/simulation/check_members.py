"""kvshm as one member of a MultiConnector."""

import pytest

from tests.simulation.check_models import reading_ahead
from tests.simulation.serving import (
    FULL,
    PROMPT,
    STATE,
    cached_tokens,
    loads,
    run,
    serve,
    serve_and_evict,
    several_groups,
    start,
)

EITHER_ORDER = pytest.mark.parametrize("members", [(None, "Shortener"), ("Shortener", None)])
RECURRENT = {"layers": [STATE, FULL], "prefix_caching": True}


def warm_every_state(host):
    every_state = {"cache_config": {"prefix_cache_retention_interval": None}}
    serve(start(host, **RECURRENT, step_tokens=4, sections=every_state))


@several_groups
@EITHER_ORDER
@pytest.mark.parametrize(("length", "cut", "hit"), [(33, 1, 28), (35, 3, 28), (35, 1, 32)])
def test_a_shortened_prompt_resumes_from_a_state_before_its_new_end(
    host, members, length, cut, hit
):
    warm_every_state(host)
    engine = start(host, **RECURRENT, members=members)
    serve(engine, [9])  # so that the next lookup goes out on arrival
    serve(engine, PROMPT[:length], params={"cut": cut})
    assert [job.tokens for job in loads(engine)] == [hit]


@reading_ahead
@EITHER_ORDER
def test_a_drafters_kv_is_not_stored_under_the_hash_of_a_token_that_was_cut(host, members):
    options = {"draft": "eagle", "settings": {"save_decode_cache": True}}
    engine = start(host, members=members, async_scheduling=True, **options)
    request = engine.add("cut", PROMPT[:33], params={"cut": 1})
    request.max_tokens = 4  # so that it has later steps, in which to store
    run(engine)
    assert serve(start(host, **options), PROMPT) == 24  # and that engine checks what it loads


@several_groups
def test_a_prompt_shortened_after_the_offer_is_recomputed(host):
    warm_every_state(host)
    engine = start(host, **RECURRENT, members=(None, "LateShortener"))
    serve(engine, [9])
    request = engine.add("late", PROMPT[:33], params={"cut": 1})
    run(engine)
    assert (request.num_output_tokens, host.seen["failed loads"]) == (1, 1)


@EITHER_ORDER
def test_a_failed_load_is_recomputed_and_the_log_tells_of_the_policy(host, lines, members):
    engine = start(host, members=members)
    serve_and_evict(engine)
    host.eviction_rate = 1
    request = engine.add("a", PROMPT, 3)
    run(engine)
    assert (request.num_output_tokens, host.seen["failed loads"]) == (3, 1)
    assert sum("recompute for every member" in line for line in lines()) == 1


def test_an_uncached_member_leaves_the_policy_alone(host):
    sections = {"attention_config": {"use_non_causal": True}}
    engine = start(host, members=(None, "Shortener"), sections=sections)
    serve(engine)
    assert not engine.scheduler.recompute_kv_load_failures


@pytest.mark.parametrize(("members", "hit"), [(None, 32), ((None, "Shortener"), 0)])
def test_a_prompt_that_a_prefill_node_delivers_is_left_to_that_member(host, members, hit):
    engine = start(host, members=members)
    serve_and_evict(engine)
    assert serve_and_evict(engine, params={"do_remote_prefill": True}) == hit


def test_kv_that_another_member_loads_within_the_step_is_not_stored(host):
    engine = start(host, members=("WithinTheStep", None))
    serve(engine, [9])
    request = engine.add("a", PROMPT, params={"loads": 16})
    output = engine.scheduler.schedule()
    assert output.num_scheduled_tokens == {request.request_id: len(PROMPT) - 16}
    assert not output.kv_connector_metadata.metadata[1].stores and not cached_tokens(host)
    engine.scheduler.finish_requests("a", type(request.status).FINISHED_ABORTED)
    engine.add("b", [7] * 33)
    assert engine.scheduler.schedule().kv_connector_metadata.metadata[1].stores
