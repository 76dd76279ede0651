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
