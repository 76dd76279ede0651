"""Resets, sleep and new weights, through the methods of vLLM's that kvshm wraps."""

import pytest

from tests.simulation import configs
from tests.simulation.serving import (
    PROMPT,
    cached_tokens,
    evict,
    loads,
    names,
    run,
    serve,
    serve_and_evict,
    start,
)

RANKS = pytest.mark.parametrize("ranks", [1, 2])


def lanes(host, direction):
    return [lane for lane in host.lanes if lane.direction == direction]


def test_two_engines_reset_once_each_share_nothing(host):
    engines = [start(host), start(host)]
    serve_and_evict(engines[0])
    for weights, engine in enumerate(engines, 1):
        assert engine.core.reset_prefix_cache(reset_connector=True)
        engine.weights = weights
    assert [serve_and_evict(engine) for engine in engines * 2] == [0, 0, 32, 32]
    assert serve(start(host)) == 32, "an engine that was not reset keeps the old entries"


def test_stores_in_flight_and_requests_under_way_are_unreachable_after_a_reset(host):
    engine = start(host, step_tokens=16)
    engine.copy_chance = 0
    engine.add("a", PROMPT)
    run(engine, lambda: any(jobs.stores for jobs in engine.jobs))
    assert engine.scheduler.reset_connector_cache()
    engine.weights, engine.copy_chance = 1, 1
    run(engine)
    assert cached_tokens(host) == 16, "the store from before the reset, and none after it"
    evict(engine)
    assert [serve_and_evict(engine), serve_and_evict(engine)] == [0, 32]


@RANKS
@pytest.mark.parametrize(("copied", "stored"), [(True, 32), (False, 0)])
def test_an_idle_engine_resets_and_a_store_that_it_drops_is_never_committed(
    host, ranks, copied, stored
):
    engine = start(host, prefix_caching=True, tensor_ranks=ranks)
    engine.copy_chance = 0
    run(engine, engine.add("a", PROMPT).is_finished)
    for lane in lanes(host, "store"):
        lane.stuck = not copied
    host.run_copies()
    assert engine.core.reset_prefix_cache()
    engine.poison_all()
    for lane in lanes(host, "store"):
        lane.stuck = False
    host.run_copies()
    engine.copy_chance = 1
    assert (cached_tokens(host), serve(engine)) == (stored, stored)


def test_an_engine_that_stopped_stepping_with_a_batch_in_flight_resets(host):
    engine = start(host, prefix_caching=True, async_scheduling=True)
    request = engine.add("a", PROMPT, 20)
    run(engine, lambda: request.num_output_tokens)
    engine.scheduler.finish_requests("a", type(request.status).FINISHED_STOPPED)
    assert engine.busy
    assert engine.core.reset_prefix_cache()
    run(engine)
    engine.check_idle()


@RANKS
@pytest.mark.parametrize("steps", [1, 2, 3])
@pytest.mark.parametrize("mode", ["abort", "keep"])
def test_an_engine_sleeps_on_a_backlog_of_hits_larger_than_its_batch(host, mode, steps, ranks):
    engine = start(host, max_requests=2, max_tokens=48, tensor_ranks=ranks)
    prompts = [[number] * 33 for number in range(1, 8)]
    for prompt in prompts:
        serve_and_evict(engine, prompt)
    engine.jobs.clear()
    requests = [engine.add(next(names), prompt, 9) for prompt in prompts]
    for _ in range(steps):
        engine.step()
    assert len(loads(engine)) == 2
    engine.core.sleep(1, mode)
    engine.core.wake_up()
    run(engine)
    engine.check_idle()
    assert all(request.num_output_tokens == 9 for request in requests) == (mode == "keep")


def test_a_request_that_gets_no_blocks_gives_way_to_one_that_has_been_loaded(host):
    engine = start(host)
    serve_and_evict(engine)
    engine.add("loaded", PROMPT)
    run(engine, lambda: host.seen["loads"])
    other = engine.add("other", [7] * 3)
    ask = engine.scheduler.connector.get_num_new_matched_tokens
    assert not engine.scheduler.running and ask(other, 0) == (None, False)
    engine.step()
    run(engine)
    assert other.is_finished()


def test_a_load_that_may_still_write_keeps_its_blocks_through_a_reset(host):
    engine = start(host)
    serve_and_evict(engine)
    (lane,) = lanes(host, "load")
    lane.stuck = True
    request = engine.add("a", PROMPT)
    run(engine, lambda: lane.session)
    assert not engine.core.reset_prefix_cache()
    (held,) = loads(engine)[-1].block_ids
    assert [engine.pool.blocks[block].ref_cnt for block in held] == [1] * 8
    lane.stuck = False
    run(engine)
    engine.check_idle()
    assert request.is_finished()


@pytest.mark.parametrize("spare_blocks", [2, 10, 200])
@pytest.mark.parametrize("how", ["reset", "sleep"])
def test_a_reset_during_a_hit_that_fills_most_of_the_pool_hangs_nothing(host, how, spare_blocks):
    if how == "sleep" and configs.RELEASE < 34:
        pytest.skip("its sleep always resets the connector")
    engine, prompt = start(host, spare_blocks=spare_blocks), list(range(1, 84))
    serve(engine, prompt)
    assert engine.core.reset_prefix_cache()
    request = engine.add("hit", prompt)
    run(engine, lambda: request.status.name == "WAITING_FOR_REMOTE_KVS")
    if how == "reset":
        assert engine.core.reset_prefix_cache()
    else:
        engine.core.sleep(1, mode="keep", reset_connector=False)
        engine.core.wake_up()
    short = engine.add("short", [7, 8, 9])
    run(engine)
    assert request.is_finished() and short.is_finished()


def test_a_sleep_that_ends_sharing_says_so_once(host, lines):
    engine = start(host)
    serve_and_evict(engine)
    for _ in range(2):
        engine.core.sleep()
        engine.core.wake_up()
    assert serve_and_evict(engine) == 0
    assert ["reset_connector=False" in line for line in lines()] == [True]


@pytest.mark.skipif(configs.RELEASE < 34, reason="its sleep always resets the connector")
def test_an_engine_that_sleeps_without_a_reset_of_the_connector_goes_on_sharing(host, lines):
    engine = start(host)
    serve_and_evict(engine)
    engine.core.sleep(reset_connector=False)
    engine.core.wake_up()
    assert (
        serve_and_evict(engine),
        serve_and_evict(engine, [7] * 33),
        serve(start(host), [7] * 33),
    ) == (32, 0, 32)
    assert not lines()
