"""What cannot be cached safely is still served, with one line that says why."""

from types import SimpleNamespace

import pytest

from tests.simulation import configs  # isort: skip (it sets vLLM's environment)

import torch
from vllm.config import PoolerConfig
from vllm.model_executor.layers.attention import PrefillPrefixLMAttention

from tests.simulation.configs import RELEASE, Layer
from tests.simulation.connector import KVShmConnector
from tests.simulation.engine import Engine
from tests.simulation.serving import (
    FULL,
    PROMPT,
    STATE,
    cached_tokens,
    run,
    serve,
    serve_and_evict,
    several_groups,
    start,
)

_LAUNCHED_APART = {"distributed_executor_backend": "external_launcher", "world_size": 2}
_FOR_LOOKAHEAD = "use vLLM 0.34" if RELEASE < 34 else "leave lookahead block hashes on"
_MEAN_POOLING = {"pooler_config": PoolerConfig(seq_pooling_type="MEAN")}


def check_uncached(engine, lines, reason):
    engine.add("a", PROMPT)
    engine.add("b", PROMPT)
    run(engine)
    assert not engine.host.cache.index.entries
    assert ["runs uncached" in line and reason in line for line in lines()] == [True], lines()


@pytest.mark.parametrize(
    ("reason", "options"),
    [
        (
            "ChunkedLocalAttention group",
            {"layers": [Layer("chunked", window=16)], "prefix_caching": False},
        ),
        (
            "--enable-prefix-caching" if configs.RELEASE >= 30 else "need vLLM 0.30",
            {"layers": [Layer("recurrent", 96)], "prefix_caching": False},
        ),
        ("no causal KV", {"sections": {"attention_config": {"use_non_causal": True}}}),
    ],
)
def test_what_cannot_be_cached_is_served_with_one_line_that_says_why(host, lines, reason, options):
    check_uncached(start(host, **options), lines, reason)


@pytest.mark.parametrize(
    ("reason", "layers", "sections"),
    [
        (_FOR_LOOKAHEAD, [FULL], {"speculative_config": SimpleNamespace(method="eagle")}),
        ("drafter (dflash)", [FULL], {"speculative_config": SimpleNamespace(method="dflash")}),
        ("pooling needs every token", [FULL], {"model_config": _MEAN_POOLING}),
        ("a scheduler of its own", [FULL], {"parallel_config": _LAUNCHED_APART}),
    ],
)
def test_a_configuration_that_cannot_be_cached_gets_one_line(host, lines, reason, layers, sections):
    engine = start(host, layers, prefix_caching=True)
    scheduler, config = engine.scheduler, configs.changed(engine.config, **sections)
    del scheduler.kv_cache_manager.allocate_slots  # the wrap of the connector that is replaced
    scheduler.connector = KVShmConnector(
        config, scheduler.connector.role, scheduler.kv_cache_config
    )
    check_uncached(engine, lines, reason)


@pytest.mark.skipif(configs.RELEASE >= 30, reason="it can fail a load of several groups")
def test_several_groups_on_an_old_release_get_one_line(host, lines):
    check_uncached(start(host, [FULL, Layer("sliding", window=9)]), lines, "need vLLM 0.30")


@several_groups
def test_a_group_that_vllm_keeps_from_connectors_gets_one_line(host, lines, monkeypatch):
    monkeypatch.setattr(configs.specs.KVCacheConfig, "prefix_cacheable_group_ids", ())
    check_uncached(start(host), lines, "does not let a connector restore")


def test_a_gpu_of_another_vendor_gets_one_line(host, lines, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    engine = start(host)
    tensor = SimpleNamespace(device=torch.device("cuda"))
    engine.workers[0].register_kv_caches({"layers.0": tensor})
    check_uncached(engine, lines, "NVIDIA only")


def test_a_prompt_that_attends_to_its_own_future_gets_one_line(host, lines):
    layer = PrefillPrefixLMAttention.__new__(PrefillPrefixLMAttention)
    vars(layer)["attn_backend"] = object
    sections = {"compilation_config": {"static_forward_context": {"layers.0": layer}}}
    check_uncached(start(host, sections=sections), lines, "no causal KV")


def test_tensors_that_are_not_paged_get_one_line(host, lines):
    engine = start(host, tensor_ranks=2)
    engine.workers[1].register_kv_caches({"layers.0": torch.zeros(2, 300, 4)})
    check_uncached(engine, lines, "layers.0 is not paged")


@pytest.mark.parametrize("nodes", [1, 3])
def test_a_list_of_servers_that_does_not_match_the_nodes_gets_one_line(host, lines, nodes):
    settings, sections = {"kvshm.server_urls": ["a", "b"]}, {"parallel_config": {"nnodes": nodes}}
    engine = start(host, tensor_ranks=3, settings=settings, sections=sections)
    check_uncached(engine, lines, f"names 2 servers, but --nnodes is {nodes}; give one URL")


def test_a_rank_that_does_not_report_gets_one_line(host, lines):
    config = configs.make_config(tensor_ranks=2)
    check_uncached(Engine(host, config, [{"layers.0": FULL}]), lines, "only 1 of its 2 ranks")


def test_requests_are_served_even_if_no_worker_ever_reports(host):
    engine = start(host)
    engine.workers[0].build_connector_worker_meta = lambda: None
    assert (serve_and_evict(engine), cached_tokens(host)) == (0, 0)


@pytest.mark.skipif(configs.RELEASE != 35, reason="its scheduler sees the state of every stage")
def test_recurrent_state_that_only_a_later_stage_has_gets_one_line(host, lines):
    config = configs.make_config(pipeline_ranks=2, prefix_caching=True)
    engine = Engine(host, config, [{"layers.0": FULL}, {"layers.1": STATE}])
    serve(engine)
    assert not host.cache.index.entries
    assert ["the first stage lacks" in line for line in lines()] == [True]
