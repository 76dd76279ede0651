"""Drafters, repeated KV, context parallelism, groups that no connector loads, and block sizes."""

import copy
from types import SimpleNamespace

import pytest

from tests.simulation import configs  # isort: skip (it sets vLLM's environment)

from kvshm.connector.vllm.model import replicas
from tests.simulation.configs import RELEASE, Layer
from tests.simulation.engine import Engine
from tests.simulation.serving import (
    FULL,
    PROMPT,
    cached_tokens,
    loads,
    run,
    serve,
    serve_and_evict,
    several_groups,
    start,
)

MLA = Layer("mla", head_size=2)
reading_ahead = pytest.mark.skipif(RELEASE < 34, reason="its hashes leave the lookahead out")
projecting = pytest.mark.skipif(RELEASE < 35, reason="its drafters declare nothing")
DRAFTERS = [
    ("draft_model", 0),
    pytest.param("eagle", 1, marks=reading_ahead),
    pytest.param("mtp", 3, marks=reading_ahead),
    pytest.param("dflash", 0, marks=projecting),
    pytest.param("dspark", 0, marks=projecting),
]


def hit(engine, prompt=PROMPT, *arguments, **options):
    serve_and_evict(engine, prompt, *arguments, **options)
    return sum(job.tokens for job in loads(engine))


@pytest.mark.parametrize(("draft", "lookahead"), DRAFTERS)
@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize("length", range(31, 37))
def test_a_drafter_hits_to_its_lookahead_and_a_replay_writes_nothing(
    host, draft, lookahead, async_scheduling, length
):
    engine, prompt = start(host, draft=draft, async_scheduling=async_scheduling), range(length)
    serve_and_evict(engine, prompt, 20)
    stored = (length - lookahead) // 8 * 8
    assert cached_tokens(host) == stored
    assert hit(engine, prompt, 20) == stored
    assert not any(jobs.stores for jobs in engine.jobs)


@projecting
@pytest.mark.parametrize("window", [3, 8, 12])
@pytest.mark.parametrize("length", [32, 33, 39])
def test_a_drafters_window_is_kept_back_to_the_last_chunks_edge(host, window, length):
    layers = [FULL, Layer("sliding", window=window, is_draft=True)]
    engine = start(host, layers, draft="dflash")
    assert [hit(engine, range(length)) for _ in range(2)] == [0, (length - 1) // 8 * 8]


@projecting
def test_a_drafters_window_is_left_as_it_is_in_a_pool_without_room(host):
    layers = [FULL, Layer("sliding", window=12, is_draft=True)]
    engine = start(host, layers, spare_blocks=0, draft="dflash")
    assert [hit(engine, range(87), 9) for _ in range(2)] == [0, 0]


@projecting
def test_drafters_from_two_plugins_share_nothing(host, monkeypatch):
    hits = []
    for name in "ours", "theirs", "ours":
        draft = configs.drafter("dflash", 96)
        register = "vllm.v1.worker.gpu.spec_decode.speculator_config._CUSTOM_CONFIGS"
        with monkeypatch.context() as patch:
            patch.setattr(register, {name: type(copy.copy(draft).speculator_config)})
            patch.setattr(draft, "custom_method", name)
            hits.append(hit(start(host, draft="dflash")))
    assert hits == [0, 0, 32]


@reading_ahead
def test_a_chunk_is_not_shared_by_prompts_that_differ_within_its_lookahead(host):
    engine = start(host, draft="mtp")
    serve_and_evict(engine)
    assert hit(engine, [*PROMPT[:34], 99]) == 24


@pytest.mark.skipif(RELEASE >= 34, reason="its runner never skips the drafter")
@pytest.mark.parametrize("prefix_caching", [False, True])
def test_a_step_whose_drafter_is_skipped_leaves_nothing_in_the_cache(
    host, monkeypatch, prefix_caching
):
    monkeypatch.setattr("vllm.config.VllmConfig.use_v2_model_runner", False)
    engine = start(host, draft="draft_model", prefix_caching=prefix_caching, step_tokens=192)
    serve(engine, PROMPT[:17])
    engine.add("long", [7] * 94, params={"kvshm.skip_save": True})
    engine.add("beside it", PROMPT, params={"kvshm.skip_load": True})
    run(engine)
    assert (host.seen["skipped drafters"], cached_tokens(host)) == (1, 16)
    serve(engine)  # with prefix caching, on the blocks that the drafter never wrote
    assert cached_tokens(host) == (16 if prefix_caching else 32)


@pytest.mark.parametrize(
    ("layer", "ranks", "shards"),
    [
        (FULL, {"tensor_ranks": 2}, 2),
        (FULL, {"tensor_ranks": 4}, 2),
        (FULL, {"tensor_ranks": 4, "decode_context_ranks": 2}, 4),
        (FULL, {"tensor_ranks": 4, "pipeline_ranks": 2}, 4),
        (MLA, {"tensor_ranks": 4}, 1 if RELEASE >= 31 else 4),
        (MLA, {"tensor_ranks": 4, "decode_context_ranks": 2}, 4),
        (MLA, {"tensor_ranks": 2, "prefill_context_ranks": 2}, 4),
    ],
)
def test_identical_ranks_store_one_shard_and_all_load_it(host, layer, ranks, shards):
    engine = start(host, [layer], **ranks)
    serve_and_evict(engine)
    arena, turns = host.cache.index.arena, ranks.get("decode_context_ranks", 1)
    (pages,) = engine.pages[0]
    shard_bytes = max(64, pages.words[0].nbytes * 2 // turns)
    assert arena.used_bytes == 4 * shards * shard_bytes
    assert host.seen["commits"] == shards
    assert hit(engine) == 32


@pytest.mark.parametrize(
    ("settings", "copies"),
    [
        ({}, 4),
        ({"num_global_key_value_heads": 4}, 2),
        ({"per_layer_config": {"3": {"num_key_value_heads": 8}}}, 1),
        ({"num_key_value_heads_per_layer": [1, 3]}, 1),
        ({"block_configs": [{"attention": {"n_heads_in_group": 1}}]}, 1),
    ],
)
def test_the_layer_with_most_kv_heads_decides_how_many_ranks_are_alike(settings, copies):
    config = configs.make_config(tensor_ranks=8)
    (cache_config,) = configs.plan_caches(config, [{"layers.0": FULL}], 1)
    config.model_config.hf_text_config = SimpleNamespace(to_dict=lambda: settings)
    spec = type("AttentionSpec", (), {"num_kv_heads": 1})()
    assert replicas.count(config, cache_config, [spec]) == copies


@pytest.mark.parametrize(("draft_heads", "copies"), [(2, 2), (4, 1)])
def test_a_drafters_kv_heads_count_too(draft_heads, copies):
    config = configs.speculating(configs.make_config(tensor_ranks=4), "draft_model")
    (cache_config,) = configs.plan_caches(config, [{"layers.0": FULL}], 1)
    config.speculative_config.draft_model_config = SimpleNamespace(
        hf_text_config=SimpleNamespace(to_dict=dict),
        get_total_num_kv_heads=lambda: draft_heads,
    )
    spec = type("AttentionSpec", (), {"num_kv_heads": 1})()
    assert replicas.count(config, cache_config, [spec]) == copies


@several_groups
@pytest.mark.parametrize("layers", [[Layer("ring"), FULL], [FULL, Layer("ring")]])
@pytest.mark.parametrize(("length", "tokens"), [(32, 24), (33, 32)])
def test_a_ring_is_left_to_vllm_and_the_hit_ends_where_it_is_empty(host, layers, length, tokens):
    engine = start(host, layers)
    serve_and_evict(engine, PROMPT[:length])
    assert hit(engine, PROMPT[:length]) == tokens


@pytest.mark.skipif(RELEASE < 35, reason="only there can the simulation build such a window")
def test_a_window_that_vllm_replays_is_left_to_it(host):
    layers = {"layers.0": FULL, "layers.1": Layer("replayed", window=8)}
    engine = Engine(host, configs.make_config(), [layers])
    serve_and_evict(engine)
    assert hit(engine) == 32
    assert [len(job.block_ids) for job in loads(engine)] == [1]


@pytest.mark.parametrize(("block_tokens", "tokens"), [(3, 27), (12, 24), (16, 32)])
def test_blocks_that_do_not_divide_the_servers_chunks_get_the_next_multiple(
    host, lines, block_tokens, tokens
):
    engine = start(host, [Layer(block_tokens=block_tokens)])
    assert (hit(engine), hit(engine), lines()) == (0, tokens, [])
