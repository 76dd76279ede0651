"""No hit is lost in silence: failed pieces, prompts that vLLM itself holds, announced stores."""

from unittest import mock

import pytest

from kvshm.connector.lookups import Lookups
from kvshm.transport.protocol.messages import Announce
from tests.simulation.configs import Layer
from tests.simulation.serving import (
    FULL,
    PROMPT,
    STATE,
    cached_tokens,
    loads,
    run,
    serve,
    several_groups,
    start,
)
from tests.support import caches

LONG = list(range(1, 84))
FAMILIES = pytest.mark.parametrize(
    "layers",
    [
        pytest.param([FULL], id="full"),
        pytest.param([Layer("sliding", window=9)], id="sliding"),
        pytest.param([FULL, Layer("sliding", window=17)], id="hybrid", marks=several_groups),
        pytest.param([STATE, FULL], id="recurrent", marks=several_groups),
    ],
)


def hit_in_a_fresh_engine(host, layers, prompt):
    engine = start(host, layers, prefix_caching=True)
    serve(engine, prompt, params={"kvshm.skip_save": True})
    return sum(job.tokens for job in loads(engine))


def stores(engine):
    return [job for jobs in engine.jobs for job in jobs.stores]


@FAMILIES
@pytest.mark.parametrize("fault", ["failed copy", "stall", "clear"])
def test_a_fault_in_the_middle_of_a_prompt_does_not_forfeit_the_rest(host, layers, fault):
    engine = start(host, layers, step_tokens=8, prefix_caching=STATE in layers)
    request = engine.add("a", LONG)
    run(engine, lambda: request.num_computed_tokens >= 16)
    if fault == "clear":
        caches.clear(host.cache)
    elif fault == "stall":
        host.stall()
    else:
        host.copy_failure_rate = 1
    engine.step()
    host.pass_time(0.5)
    engine.step()
    host.copy_failure_rate = 0
    host.resume()
    run(engine)
    engine.check_idle()
    assert hit_in_a_fresh_engine(host, layers, LONG) == 80


@FAMILIES
def test_the_last_piece_is_offered_again_from_vllms_cache_after_its_request_has_ended(host, layers):
    engine = start(host, layers, prefix_caching=True)
    host.copy_failure_rate = 1
    run(engine, engine.add("a", PROMPT).is_finished)
    host.copy_failure_rate = 0
    serve(engine, [9])
    assert host.seen["failed store copies"]
    assert hit_in_a_fresh_engine(host, layers, PROMPT) == 32


def test_a_store_that_always_fails_is_offered_only_a_few_times(host):
    engine = start(host)
    host.copy_failure_rate = 1
    serve(engine, PROMPT, 40)
    assert len(stores(engine)) == 4


@FAMILIES
def test_a_prompt_that_vllm_holds_to_a_chunks_edge_returns_to_the_cache(host, layers):
    engine = start(host, layers, prefix_caching=True)
    serve(engine)
    caches.clear(host.cache)
    assert serve(engine) == 0
    assert hit_in_a_fresh_engine(host, layers, PROMPT) == 32


@several_groups
def test_a_local_hit_whose_window_vllm_has_lost_writes_nothing(host):
    engine = start(host, [FULL, Layer("sliding", window=3)], prefix_caching=True)
    prompt = list(range(1, 39))  # vLLM's hit ends at 36, a block past the chunk's edge
    serve(engine, prompt)
    window_blocks = [block.block_id for block in engine.pool.blocks if _is_of_group(block, 1)]
    request = engine.add("a", prompt)
    (kept,) = engine.pool.get_cached_block(request.block_hashes[8], [1])
    engine.pool.evict_blocks(set(window_blocks) - {kept.block_id})
    caches.clear(host.cache)
    engine.jobs.clear()
    run(engine)
    assert request.is_finished() and len(engine.jobs) <= 3
    assert not stores(engine) and not cached_tokens(host)


@several_groups
def test_a_local_hit_whose_window_starts_within_a_chunk_writes_nothing(host):
    keeps_little = {"cache_config": {"prefix_cache_retention_interval": 0}}
    layers = [FULL, Layer("sliding", window=13)]
    engine = start(host, layers, prefix_caching=True, sections=keeps_little)
    serve(engine)
    caches.clear(host.cache)
    serve(engine)
    assert not stores(engine)


def _is_of_group(block, group):
    return block.block_hash is not None and int.from_bytes(block.block_hash[-4:]) == group


@pytest.mark.parametrize(
    ("role", "announced", "waits"),
    [("kv_producer", 1, []), ("kv_consumer", 0, [True]), ("kv_both", 0, [False])],
)
def test_only_a_producer_announces_and_only_a_consumer_waits(host, role, announced, waits):
    with (
        mock.patch.object(Lookups, "tell", autospec=True) as tell,
        mock.patch.object(Lookups, "send", autospec=True, side_effect=Lookups.send) as send,
    ):
        engine = start(host, role=role)
        serve(engine)
    told = [call.args[1] for call in tell.call_args_list]
    assert [notice.store for notice in told if isinstance(notice, Announce)] == [
        job.store for job in stores(engine)[:announced]
    ]
    assert [call.args[1].wait_s > 0 for call in send.call_args_list] == waits
