"""Calls that may change weights or adapters, and the parts of a request that no hash covers."""

from unittest import mock

import pytest

from tests.simulation import configs  # isort: skip (it sets vLLM's environment)

import torch
import vllm.envs
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager

from kvshm._cli.status import engine_note
from kvshm.connector.vllm.keys import adapters, request_fields
from kvshm.connector.vllm.weights import calls, layers
from tests.simulation.changes import ADAPTERS
from tests.simulation.check_lazy import LAZY, since_0_30, start_with_room
from tests.simulation.check_requests import serve_image
from tests.simulation.check_status import rows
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
CONTENT = {"kvshm.weights": "content"}
OTHER, LONGER = [7] * 33, [*PROMPT, *range(50, 70)]


@pytest.fixture
def digests():
    with mock.patch.object(layers, "digest_models", wraps=layers.digest_models) as spy:
        yield spy


def test_every_method_of_a_worker_is_classified():
    assert not calls.unclassified(), "add these to connector/vllm/weights/calls.py"


def test_every_field_of_a_request_is_classified():
    assert not request_fields.unclassified(), "add these to connector/vllm/keys/request_fields.py"


def test_what_a_release_adds_is_listed(monkeypatch):
    monkeypatch.setattr("vllm.v1.worker.gpu_worker.Worker.prune", print, raising=False)
    monkeypatch.setitem(request_fields._CLASSIFIED, "LoRARequest", frozenset())
    assert calls.unclassified() == ["prune"]
    assert "LoRARequest.lora_path" in request_fields.unclassified()


# Weights


def write(weights):
    return lambda rank: rank.model.weight.fill_(weights)


def update_in_parts(core, weights):
    core.call("start_weight_update")
    core.call("update_weights", 99)
    core.call("update_weights", weights)
    core.call("finish_weight_update")


def reload_and_fail(core, weights):
    with pytest.raises(ZeroDivisionError):
        core.call(lambda rank: (write(weights)(rank), rank is core._engine.ranks[-1] and 1 / 0))


def reload_directly(core, weights):
    core.model_executor.on_each_rank(lambda rank: rank.reload_weights(weights))


WAYS = {
    "reload": lambda core, weights: core.reload_weights(weights),
    "apply_model": lambda core, weights: core.call(
        "apply_model", lambda m: m.weight.fill_(weights)
    ),
    "sent function": lambda core, weights: core.call(write(weights)),
    "update in parts": update_in_parts,
    "call that fails": reload_and_fail,
    "direct reload": reload_directly,
}


@RANKS
@pytest.mark.parametrize("way", WAYS)
def test_engines_share_exactly_when_their_weights_are_the_same(host, lines, ranks, way):
    one, two, bystander = (start(host, tensor_ranks=ranks, prefix_caching=False) for _ in range(3))
    assert [serve(one), serve(two)] == [0, 32]
    for engine in one, two:
        WAYS[way](engine.core, 1)
        serve(engine, [9])  # the scheduler learns of a direct call from a step
    assert [serve(one), serve(two), serve(two, OTHER)] == [0, 32, 0]
    assert [serve(bystander), serve(bystander, OTHER)] == [32, 0]
    assert not lines()


def test_a_change_on_one_rank_is_a_change(host):
    engine = start(host, tensor_ranks=2, prefix_caching=False)
    serve(engine)
    engine.core.call(lambda rank: rank is engine.ranks[1] and write(1)(rank))
    assert serve(engine) == 0


def test_a_change_of_the_drafter_is_a_change(host):
    engine = start(host, draft="draft_model", prefix_caching=False)
    serve(engine)
    engine.core.call(lambda rank: rank.draft.weight.fill_(1))
    assert serve(engine) == 0


def test_the_jobs_that_were_planned_before_a_direct_call_was_known_are_refused(host):
    engine = start(host)
    serve_and_evict(engine)
    reload_directly(engine.core, 1)
    engine.add("load", PROMPT)
    engine.add("store", OTHER)
    run(engine)
    assert len(loads(engine)) == 1
    assert serve(start(host), OTHER) == 0


@pytest.mark.parametrize("way", WAYS)
def test_a_call_that_changes_nothing_costs_no_entry(host, way):
    engine = start(host, prefix_caching=False)
    serve(engine)
    WAYS[way](engine.core, 0)
    serve(engine, [9])
    assert [serve(engine), serve(engine, OTHER), serve(start(host), OTHER)] == [32, 0, 32]


def test_nor_does_it_stop_a_request_from_storing(host):
    engine = start(host, step_tokens=16)
    engine.add("a", PROMPT)
    run(engine, lambda: engine.computed_tokens)
    engine.core.call("apply_model", id)
    run(engine)
    assert cached_tokens(host) == 32


def test_an_engine_known_by_its_files_digests_nothing_until_a_call(host, digests):
    engine = start(host)
    serve(engine)
    engine.core.sleep()
    engine.core.wake_up()
    assert not digests.call_count


def test_an_update_in_parts_is_digested_once_and_nothing_is_cached_meanwhile(host, digests):
    engine = start(host, settings=CONTENT, prefix_caching=False)
    serve(engine)
    digests.reset_mock()
    engine.core.call("start_weight_update")
    for part in 1, 2:
        engine.core.call("update_weights", part)
        engine.core.call("apply_model", id)
        assert [serve(engine), serve(engine, OTHER)] == [0, 0]
    assert (digests.call_count, cached_tokens(host)) == (0, 32)
    engine.core.call("finish_weight_update")
    assert [serve(engine), serve(engine), digests.call_count] == [0, 32, 1]


def test_sleeping_weights_are_not_read_until_they_wake(host, digests):
    engine = start(host, settings=CONTENT)
    engine.core.sleep()
    digests.reset_mock()
    engine.core.call("apply_model", id)
    engine.core.reset_prefix_cache(reset_connector=True)
    engine.core.wake_up(["kv_cache"])
    assert not digests.call_count
    engine.core.wake_up(["weights"])
    assert digests.call_count == 1


def test_the_weights_that_a_deep_sleep_leaves_are_other_weights(host):
    engine = start(host, prefix_caching=False)
    serve(engine)
    engine.core.model_executor.sleep(2)  # with no reset of the connector
    engine.core.model_executor.wake_up(None)
    assert [serve(engine), serve(engine, OTHER), serve(start(host), OTHER)] == [0, 0, 0]
    engine.core.reload_weights(0)
    assert serve(engine) == 32


@RANKS
def test_trainers_share_after_each_round_and_a_reset_hides_what_could_have_hit(host, ranks):
    one, two = engines = [start(host, tensor_ranks=ranks, settings=CONTENT) for _ in range(2)]

    def update(weights):
        for engine in engines:
            engine.core.sleep(2)
            engine.core.wake_up()
            update_in_parts(engine.core, weights)
            assert engine.core.reset_prefix_cache(reset_connector=True)

    for weights in 1, 2, 3:
        update(weights)
        assert [serve(one), serve(two)] == [0, 32]
    update(2)
    assert [serve(one), serve(two)] == [0, 0]


def test_a_reset_sees_a_write_that_came_with_no_call(host):
    one, two = (start(host, settings=CONTENT) for _ in range(2))
    for engine in one, two:
        serve(engine)
        engine.weights = 1
        assert engine.core.reset_prefix_cache(reset_connector=True)
    assert [serve(one), serve(two)] == [0, 32]


def test_a_reset_after_a_request_ends_sharing(host):
    one, two = start(host), start(host)
    for engine in one, two:
        engine.core.reload_weights(1)
        serve(engine)
    assert one.core.reset_prefix_cache(reset_connector=True)
    assert [serve(one), serve(one, OTHER), serve(two, OTHER)] == [0, 0, 0]


@pytest.mark.parametrize(
    "sections",
    [
        {"parallel_config": {"enable_eplb": True}},
        {"parallel_config": {"data_parallel_size": 2}},
    ],
    ids=["load balancing", "data parallel"],
)
@pytest.mark.parametrize("weights", ["files", "content"])
def test_an_engine_that_lacks_some_experts_keeps_to_itself(
    host, monkeypatch, lines, sections, weights
):
    monkeypatch.setattr("vllm.config.ModelConfig.is_moe", True)
    options = {"settings": {"kvshm.weights": weights}, "prefix_caching": False}
    one, two = (start(host, sections=sections, **options) for _ in range(2))
    assert [serve(one), serve(two), serve(one)] == [0, 32 * (weights == "files"), 32]
    for engine in one, two:
        engine.core.reload_weights(0)  # another engine's experts may be new
    assert [serve(one), serve(two), serve(one)] == [0, 0, 32]
    assert ["experts" in line for line in lines()] == [True] * 2


@pytest.mark.parametrize("prefix_caching", [False, True])
@pytest.mark.parametrize("steps", [1, 2, 3, 4])
def test_hits_that_have_not_begun_start_again_at_a_change(host, steps, prefix_caching):
    engine = start(host, max_requests=1, prefix_caching=prefix_caching)
    prompts = [[number] * 33 for number in range(1, 5)]
    for prompt in prompts:
        serve_and_evict(engine, prompt)
    requests = [engine.add(next(names), prompt, 9) for prompt in prompts]
    for _ in range(steps):
        engine.step()
    assert host.seen["loads"] and not requests[-1].num_output_tokens
    engine.core.reload_weights(1)
    engine.has_stale_cache = False  # it has only what was loaded for these
    run(engine)
    engine.check_idle()


def span_changes(host, *weights):
    """A prompt is computed a part under each of these, and then under the last."""
    engine = start(host, step_tokens=8, prefix_caching=False)
    request = engine.add("a", PROMPT)
    for number, each in enumerate(weights, 1):
        run(engine, lambda number=number: request.num_computed_tokens >= 8 * number)
        engine.core.reload_weights(each)
    run(engine)
    other = start(host)
    other.core.reload_weights(weights[-1])
    return serve(other)


def test_a_request_that_spans_a_change_stores_nothing_more(host):
    assert span_changes(host, 1) == 0


def test_nor_does_it_if_the_weights_change_back(host):
    assert span_changes(host, 1, 0) == 8


def test_what_vllms_own_cache_has_of_earlier_weights_is_not_stored(host):
    engine, other = start(host), start(host)
    serve(engine)
    for each in engine, other:
        each.core.reload_weights(1)
    serve(engine, LONGER)
    assert serve(other, LONGER) == 0


def test_nor_is_a_tail_that_was_computed_after_such_a_hit(host):
    engine, other = start(host), start(host)
    serve(engine)
    head = {block.block_id for block in engine.pool.blocks if block.block_hash}
    for each in engine, other:
        each.core.reload_weights(1)
    serve(engine, LONGER)
    engine.pool.evict_blocks(head)
    serve(engine, PROMPT)  # a right head, which vLLM's cache joins to the wrong tail
    serve(engine, LONGER)
    assert serve(other, LONGER) == 32


def test_an_image_that_earlier_weights_encoded_is_not_stored(host):
    def serve_cat():
        image = MultiModalFeatureSpec(None, "image", "c" * 64, PlaceholderRange(18, 4))
        serve_and_evict(engine, mm_features=[image])

    engine = start(host)
    engine.scheduler.max_num_encoder_input_tokens = 100
    engine.scheduler.encoder_cache_manager = EncoderCacheManager(100)
    serve_cat()
    engine.core.reload_weights(1)
    serve_cat()
    assert cached_tokens(host) == 32 + 16
    engine.scheduler.reset_encoder_cache()
    serve_cat()
    assert cached_tokens(host) == 32 + 32


def test_the_status_names_the_setting_where_only_the_files_differ(host):
    def notes(*others):
        engines = [start(host, settings=settings, sections=each) for settings, each in others]
        for engine in engines:
            serve(engine)
        host.pass_time(0.1)
        return [engine_note(row) for row in rows(host)][-1]

    dummy = {"load_config": {"load_format": "dummy"}}
    assert "set kvshm.weights to content" in notes(({}, {}), ({}, dummy))
    assert "kvshm.weights" not in notes(({}, {"model_config": {"max_model_len": 64}}))


# Adapters


def moved(**options):
    return LoRARequest("tuned", 1, ADAPTERS[1].lora_path, **options)


@RANKS
def test_a_request_for_an_adapter_that_is_swapped_in_place_stores_nothing(host, ranks):
    engine = start(host, tensor_ranks=ranks)
    serve(engine, lora_request=ADAPTERS[0])
    engine.add("waiting", OTHER, lora_request=ADAPTERS[0])
    engine.core.call("add_lora", moved(load_inplace=True))
    run(engine)
    assert cached_tokens(host) == 32


def test_an_adapter_that_comes_back_from_other_files_is_refused_in_that_very_step(host):
    engine = start(host)
    serve(engine, lora_request=ADAPTERS[0])
    engine.ranks[0].adapters.clear()  # evicted
    engine.add("loads it", [9], lora_request=moved())
    engine.add("names the old one", OTHER, lora_request=ADAPTERS[0])
    run(engine)
    assert any(jobs.stores for jobs in engine.jobs[1:]) and cached_tokens(host) == 32


def test_a_worker_remembers_an_adapter_that_the_scheduler_has_forgotten(host, monkeypatch):
    monkeypatch.setattr(adapters, "_MAX_ADAPTERS", 1)
    engine = start(host)
    for lora in ADAPTERS:
        serve(engine, [9], lora_request=lora)
    serve(engine, lora_request=moved())  # the worker still has the first under that number
    assert cached_tokens(host) == 0


@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize("is_same", [False, True])
def test_no_rank_stores_until_all_are_known_to_have_the_same_adapter(
    host, is_same, async_scheduling
):
    """As on two hosts, where one path may lead to different files."""
    engine = start(host, tensor_ranks=2, step_tokens=16, async_scheduling=async_scheduling)
    by_rank = iter([ADAPTERS[0], ADAPTERS[0] if is_same else moved()])
    serve(engine, [9])
    engine.core.model_executor.on_each_rank(lambda rank: rank.add_lora(next(by_rank)))
    serve(engine, lora_request=ADAPTERS[0])
    assert len(host.cache.index.entries) == 4 * is_same


@pytest.mark.parametrize("is_loaded_again", [False, True])
def test_an_adapter_that_a_deep_sleep_discarded_stores_only_once_it_is_loaded_again(
    host, monkeypatch, is_loaded_again
):
    engine = start(host)
    serve(engine, [9], lora_request=ADAPTERS[0])
    monkeypatch.setattr(engine.ranks[0], "device", torch.device("meta"))  # a CPU ignores sleep
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda device: None)
    engine.core.nap(host.rng, level=2)
    engine.core.reload_weights(1)
    if is_loaded_again:
        engine.ranks[0].adapters.clear()  # as vLLM's reload does from 0.29
    serve(engine, lora_request=ADAPTERS[0])
    assert cached_tokens(host) == 32 * is_loaded_again


def test_an_adapter_that_comes_back_the_same_goes_on_hitting(host):
    engine = start(host, prefix_caching=False)
    serve(engine, lora_request=ADAPTERS[0])
    engine.ranks[0].adapters.clear()
    serve(engine, OTHER, lora_request=ADAPTERS[0])
    assert [serve(engine, each, lora_request=ADAPTERS[0]) for each in (PROMPT, OTHER)] == [32, 32]


@since_0_30
def test_a_lazy_store_is_refused_after_its_adapter_was_swapped_and_swapped_back(host):
    engine = start_with_room(host, 16, **LAZY)
    engine.add("a", PROMPT[:33], lora_request=ADAPTERS[0])
    for lora in (
        moved(load_inplace=True),
        LoRARequest("tuned", 1, ADAPTERS[0].lora_path, load_inplace=True),
    ):
        engine.core.model_executor.on_each_rank(lambda rank, lora=lora: rank.add_lora(lora))
        run(engine)
    for number in range(1, 18):
        serve(engine, [number] * 33)
    assert cached_tokens(host)
    assert serve(start_with_room(host, 16, **LAZY), PROMPT[:33], lora_request=ADAPTERS[0]) == 0


def test_a_hit_of_an_adapter_that_is_swapped_starts_again(host):
    engine = start(host, prefix_caching=False)
    serve(start(host), lora_request=ADAPTERS[0])
    request = engine.add("a", PROMPT, lora_request=ADAPTERS[0])
    run(engine, lambda: request.num_computed_tokens)
    engine.core.call("add_lora", moved(load_inplace=True))
    run(engine)
    assert engine.computed_tokens == len(PROMPT)


# Requests


def mixed(embedded, length=35):
    mask = [position not in embedded for position in range(length)]
    return {"prompt_embeds": torch.zeros(length, 4), "prompt_is_token_ids": mask}


@pytest.mark.parametrize("prefix_caching", [False, True])
def test_the_mask_of_a_mixed_prompt_is_in_its_key_and_its_stamp(host, prefix_caching):
    engine, tokens = start(host, prefix_caching=prefix_caching), [0] * 35
    serve(engine, tokens, **mixed(range(4, 20)))
    engine.has_stale_cache = True  # its hashes leave the mask out
    assert serve(engine, tokens, **mixed(range(4, 12))) == 0
    assert serve(start(host), tokens, **mixed(range(4, 12))) == 32 * (not prefix_caching)
    assert serve(start(host), [0] * 45, **mixed(range(4, 20), 45)) == 32


def test_hits_that_differ_only_in_their_masks_share_no_load(host):
    tokens, masks = [0] * 35, {"wide": mixed(range(4, 20)), "narrow": mixed(range(4, 12))}
    for mask in masks.values():
        serve(start(host), tokens, **mask)
    engine = start(host)
    serve(engine, [9])
    for name, mask in masks.items():
        engine.add(name, tokens, **mask)
    run(engine)
    assert [job.request_id for job in loads(engine)] == list(masks)


def serve_with_a_new_field(engine, value):
    request = configs.make_request(engine.scheduler, next(names), PROMPT)
    request.steering = value
    engine.jobs.clear()
    engine.scheduler.add_request(request)
    run(engine)
    evict(engine)
    return len(loads(engine))


def test_an_unknown_field_joins_the_key_if_it_is_set(host):
    engine = start(host)
    serve_and_evict(engine)
    values = None, 0, [], 1, 1, [2], 0.0
    assert [serve_with_a_new_field(engine, each) for each in values] == [1, 1, 1, 0, 1, 0, 0]


def test_a_request_whose_unknown_field_cannot_be_compared_runs_uncached(host, lines):
    serve_with_a_new_field(start(host), torch.ones(2))
    assert cached_tokens(host) == 0
    assert ["request.steering holds a Tensor" in line for line in lines()] == [True]


@pytest.mark.parametrize("value", [True, None])
def test_media_from_the_rust_frontend_hit_only_in_their_own_engine(host, monkeypatch, value):
    monkeypatch.setitem(vllm.envs.environment_variables, "VLLM_USE_RUST_FRONTEND", lambda: value)
    engine = start(host)
    assert [serve_image(each, "c" * 64) for each in (engine, engine, start(host))] == [0, 32, 0]
