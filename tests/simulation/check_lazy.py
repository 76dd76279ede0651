"""`lazy_offload`: L1 holds what vLLM's own cache is about to lose."""

import random

import pytest

from tests.simulation.configs import RELEASE, Layer
from tests.simulation.serving import (
    FULL,
    PROMPT,
    STATE,
    cached_tokens,
    loads,
    names,
    run,
    serve,
    start,
)

LAZY = {"settings": {"kvshm.lazy_offload": True}, "prefix_caching": True}
since_0_30 = pytest.mark.skipif(RELEASE < 30, reason="its stores are always eager")


def start_with_room(host, prompts, **options):
    """A pool for so many prompts of 33 tokens."""
    engine = start(host, spare_blocks=8 * prompts - 9, max_tokens=40, **options)
    assert engine.pool.num_gpu_blocks == 8 * prompts + 2
    return engine


def free_order(engine):
    free = engine.pool.free_block_queue.get_all_free_blocks()
    return [block.block_hash for block in free if block.block_hash]


@since_0_30
def test_a_prompt_is_stored_only_when_vllm_is_about_to_evict_it(host):
    engine = start_with_room(host, 16, **LAZY)
    for number in range(1, 14):
        serve(engine, [number] * 33)
    assert cached_tokens(host) == 0
    for number in range(14, 17):
        serve(engine, [number] * 33)
    assert 0 < cached_tokens(host) <= 3 * 32
    assert serve(start_with_room(host, 2, **LAZY), [1] * 33) == 32


@since_0_30
@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize(("lazy", "hit"), [(False, 0), (True, 32)])
def test_prompts_that_take_turns_hit_if_the_two_pools_together_hold_them(
    host, lazy, hit, async_scheduling
):
    host.l1_bytes = 16 * 4 * 64
    host.start()
    options = LAZY if lazy else {"prefix_caching": True}
    engine = start_with_room(host, 16, async_scheduling=async_scheduling, **options)
    turns = [[serve(engine, [number] * 33) for number in range(1, 22)] for _ in range(3)]
    assert turns[1:] == [[hit] * 21] * 2


@since_0_30
def test_a_store_leaves_vllms_order_of_eviction_as_it_was(host):
    lazy = start_with_room(host, 16, **LAZY)
    plain = start_with_room(host, 16, prefix_caching=True, role="kv_consumer")
    for number in range(1, 20):
        for engine in lazy, plain:
            serve(engine, [number] * 33, params={"kvshm.skip_load": True})
    assert cached_tokens(host)
    assert free_order(lazy)[-120:] == free_order(plain)[-120:]


@since_0_30
def test_a_long_hit_waits_for_the_stores_of_what_it_would_evict(host):
    long = list(range(1, 90))
    serve(start(host, prefix_caching=True), long)
    engine = start(host, spare_blocks=8, step_tokens=8, **LAZY)
    for number in range(1, 5):
        serve(engine, [number] * 33)
    assert serve(engine, long) == 88
    assert [serve(start(host, **LAZY), [number] * 33) for number in (1, 2, 3)] == [32] * 3


@since_0_30
@pytest.mark.parametrize("seed", range(4))
def test_slow_lazy_stores_cause_no_preemption(host, seed):
    rng = random.Random(seed)
    engine = start_with_room(host, 6, max_requests=4, **LAZY)  # just room for a whole batch
    engine.copy_chance = 0.1
    for _ in range(40):
        engine.add(next(names), [rng.randrange(12)] * rng.randint(9, 30), 10)
        for _ in range(rng.randint(0, 6)):
            engine.step()
    engine.copy_chance = 0.5
    run(engine)
    engine.check_idle()
    assert host.seen["commits"] and loads(engine) and not host.seen["preemptions"]


def push_out(engine):
    """Have vLLM evict all that it holds."""
    for number in range(engine.pool.num_gpu_blocks // 8 + 1):
        serve(engine, [2000 + number] * 33, params={"kvshm.skip_save": True})


@since_0_30
@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize("step_tokens", [16, 40, 400])
def test_a_backlog_that_keeps_the_pool_full_loses_no_prompt(host, step_tokens, async_scheduling):
    options = {"step_tokens": step_tokens, "async_scheduling": async_scheduling}
    engine = start_with_room(host, 6, max_requests=16, **options, **LAZY)
    engine.copy_chance = 0.8
    for number in range(1, 25):
        engine.add(next(names), [number] * 33, 1 + number % 7)
    run(engine)
    push_out(engine)
    assert cached_tokens(host) == 24 * 32


@since_0_30
def test_one_step_that_takes_the_whole_pool_loses_no_prompt(host):
    engine = start_with_room(host, 16, max_requests=16, step_tokens=600, **LAZY)
    for number in range(1, 13):
        serve(engine, [number] * 33)
    assert cached_tokens(host) == 0
    for number in range(14):
        engine.add(next(names), [100 + number] * 33, params={"kvshm.skip_save": True})
    run(engine)
    assert cached_tokens(host) == 12 * 32


@since_0_30
@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize("policy", ["fcfs", "priority"])
def test_a_preempted_prompt_is_loaded_back(host, policy, async_scheduling):
    options = {"sections": {"scheduler_config": {"policy": policy}}, **LAZY}
    engine = start(host, spare_blocks=0, async_scheduling=async_scheduling, **options)
    serve(engine, [9])
    first = engine.add("first", [1] * 41, 50 if policy == "fcfs" else 12, priority=1)
    run(engine, lambda: first.num_output_tokens)
    second = engine.add("second", [2] * 41, 12 if policy == "fcfs" else 50, priority=0)
    run(engine)
    victim = second if policy == "fcfs" else first
    assert victim.num_preemptions == 1
    assert [job.request_id for job in loads(engine)] == [victim.request_id]
    assert engine.computed_tokens <= 1 + 2 * 41 + 50 + 12 + 12  # and its own answer again


@since_0_30
def test_a_waiting_request_hits_what_was_stored_since_its_lookup(host):
    engine = start(host, spare_blocks=0, max_requests=1, **LAZY)
    serve(engine, PROMPT)
    engine.add("long", [9] * 95, params={"kvshm.skip_save": True})
    engine.add("again", PROMPT)
    run(engine)
    assert [(job.request_id, job.tokens) for job in loads(engine)] == [("again", 32)]


@since_0_30
def test_a_store_that_never_ends_holds_up_a_request_only_for_a_moment(host):
    engine = start_with_room(host, 16, max_requests=16, step_tokens=600, **LAZY)
    for number in range(1, 13):
        serve(engine, [number] * 33)
    for lane in host.lanes:
        lane.stuck = True
    requests = [engine.add(next(names), [100 + number] * 33) for number in range(8)]
    began_at = host.now
    run(engine, lambda: all(request.is_finished() for request in requests))
    assert 0.2 < host.now - began_at < 0.3


@since_0_30
def test_what_vllm_computed_before_a_reset_of_the_connector_is_never_stored(host):
    engine = start_with_room(host, 4, **LAZY)
    serve(engine)
    engine.scheduler.reset_connector_cache()
    for number in range(1, 8):
        serve(engine, [number] * 33, params={"kvshm.skip_save": True})
    assert cached_tokens(host) == 0


@pytest.mark.parametrize(
    ("reason", "options"),
    [
        ("a window", {"layers": [Layer("sliding", window=9)]}),
        pytest.param("recurrent state", {"layers": [STATE, FULL]}, marks=since_0_30),
        ("producer", {"role": "kv_producer"}),
        ("--enable-prefix-caching", {"prefix_caching": False}),
        *[("before 0.30", {})] * (RELEASE < 30),
    ],
)
def test_where_a_store_cannot_wait_it_is_eager_and_the_log_says_so(host, lines, reason, options):
    serve(start(host, **LAZY | options), PROMPT)
    assert cached_tokens(host) >= 32
    assert ["stores are eager" in line and reason in line for line in lines()] == [True]
