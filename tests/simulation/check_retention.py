"""`retain_s` and vLLM's hints: a retained prompt outlasts a flood of others."""

import pytest

from tests.simulation.configs import RELEASE
from tests.simulation.serving import (
    PROMPT,
    cached_tokens,
    evict,
    run,
    serve,
    serve_and_evict,
    start,
)


def hints(kind, **payload):
    action = {"action_id": "1", "action_type": f"cpu.{kind}", "action_version": "1.0"}
    actions = [action | {"payload": {"lease_id": "talk"} | payload}]
    return {"kv_hints": {"protocol_version": "0.1", "message_id": "m", "actions": actions}}


@pytest.fixture
def engine(host):
    host.l1_bytes = 3 * 4 * 64  # three prompts
    host.start()
    return start(host)


def survives_a_flood(engine):
    for number in range(1, 9):
        serve(engine, [number] * 33)
    evict(engine)
    return serve_and_evict(engine, params={"kvshm.skip_save": True}) == 32


@pytest.mark.parametrize("params", [{"kvshm.retain_s": "60"}, hints("retain", ttl_s=60)])
@pytest.mark.parametrize("was_cached", [False, True])
def test_a_retained_prompt_stays_until_its_time_ends(host, engine, params, was_cached):
    if was_cached:
        serve_and_evict(engine)
    serve_and_evict(engine, params=params)
    assert survives_a_flood(engine)
    host.pass_time(61)
    assert not survives_a_flood(engine)


@pytest.mark.parametrize("kind", ["release", "invalidate"])
@pytest.mark.parametrize("while_it_runs", [False, True])
def test_a_release_ends_a_retention_and_cancels_one_to_come(engine, kind, while_it_runs):
    engine.add("a", PROMPT, 20, hints("retain"))
    run(engine, (lambda: cached_tokens(engine.host)) if while_it_runs else None)
    serve_and_evict(engine, [9], params=hints(kind))
    assert not survives_a_flood(engine)


@pytest.mark.skipif(RELEASE < 30, reason="a request may have no session")
def test_a_hint_without_a_lease_goes_by_the_requests_session(engine):
    serve_and_evict(engine, params=hints("retain", lease_id=None), session_id="talk")
    assert survives_a_flood(engine)
    serve_and_evict(engine, [9], params=hints("release"))
    assert not survives_a_flood(engine)


def test_a_request_that_invalidates_itself_loads_but_leaves_nothing(host, engine):
    serve_and_evict(engine, PROMPT[:17])
    params = hints("invalidate", lease_id=None, scope="request")
    assert (serve(engine, params=params), cached_tokens(host)) == (16, 16)


@pytest.mark.skipif(RELEASE < 32, reason="a request has no hints of its own")
def test_hints_in_vllms_own_field_are_followed(engine):
    import msgspec
    from vllm.v1.kv_hints import KvHintsEnvelope

    serve_and_evict(engine, kv_hints=msgspec.convert(hints("retain")["kv_hints"], KvHintsEnvelope))
    assert survives_a_flood(engine)


@pytest.mark.skipif(RELEASE < 30, reason="its stores are always eager")
def test_a_retained_prompt_is_stored_at_once_by_a_lazy_engine(host):
    engine = start(host, prefix_caching=True, settings={"kvshm.lazy_offload": True})
    serve(engine, [7] * 33)
    serve(engine, params={"kvshm.retain_s": 60})
    assert cached_tokens(host) == 32


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"kvshm.retain_s": "long"}, "kvshm.retain_s is 'long'"),
        ({"lmcache.retain_s": 3601}, "at most 3600"),
        (hints("retain", ttl_s=-1), "ttl_s"),
        (hints("retain", lease_id=None), "names no lease"),
        ({"kv_hints": "retain"}, "kv_hints are malformed"),
    ],
)
def test_a_bad_value_is_named_and_the_request_is_served(engine, lines, params, words):
    serve_and_evict(engine, params=params)
    assert [words in line for line in lines()] == [True]
