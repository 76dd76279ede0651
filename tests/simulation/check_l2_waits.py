"""What an engine tells a server that has an L2, and how long it lets that server take."""

import pytest
from msgspec.structs import replace

from kvshm.transport.protocol import messages as m
from tests.simulation.serving import CHUNK, PROMPT, evict, loads, run, serve, start

TOKENS_PER_S = 10


@pytest.fixture
def engine(host):
    """It has served the prompt. Its lookups are noted in `lookups`."""
    engine = start(host)
    serve(engine)
    side, handle = engine.connectors[0].scheduler_side, host.server.handle
    side.prefill_speed.tokens_per_s, side.prefill_speed.step_ended = TOKENS_PER_S, lambda: None
    side.lookups.session.welcome = replace(side.lookups.session.welcome, l2_deadline_s=0.5)
    engine.lookups = []

    def noting(number, body, *rest):
        engine.lookups += [body] * isinstance(body, m.Lookup)
        handle(number, body, *rest)

    host.server.handle = noting
    return engine


def test_a_lookup_has_the_speed_and_vllms_own_hit(engine):
    serve(engine, [*PROMPT[: 2 * CHUNK], *[99] * 20])
    lookup = engine.lookups[0]
    assert (lookup.prefill_tokens_per_s, lookup.own_tokens) == (TOKENS_PER_S, 2 * CHUNK)


def test_an_answer_that_takes_as_long_as_the_prefill_is_a_hit_and_others_go_first(host, engine):
    evict(engine)
    engine.jobs.clear()
    host.lookup_delays_s = [len(PROMPT) / TOKENS_PER_S]
    long, short = engine.add("long", PROMPT), engine.add("short", [99] * 3)
    run(engine, short.is_finished)
    assert not long.num_computed_tokens
    host.lookup_delays_s = [0.0]
    for _ in range(40):
        host.pass_time(0.1)
        engine.step()
    run(engine)
    (load,) = loads(engine)
    assert len(load.retrieve.keys) == 4 * m.KEY_BYTES
    assert load.retrieve.prefill_tokens_per_s == TOKENS_PER_S


def test_an_answer_that_never_comes_is_a_miss_in_the_end(host, engine):
    evict(engine)
    host.lookup_delays_s = [1e6]
    request = engine.add("lost", PROMPT)
    for _ in range(300):
        host.pass_time(0.1)
        engine.step()
    assert request.is_finished()
