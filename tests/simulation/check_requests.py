"""One behaviour at a time, on the simulation's engine. Every block read is still checked."""

import os
from unittest import mock

import pytest
import torch
import vllm
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.renderers.base import BaseRenderer
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.request import RequestStatus

from kvshm.connector.lookups import PATIENCE_S
from kvshm.transport.client.connection import STALL_S
from tests.simulation.configs import RELEASE, Layer
from tests.simulation.engine import FIRST_OUTPUT_TOKEN
from tests.simulation.pages import Pages
from tests.simulation.serving import (
    FULL,
    PROMPT,
    STATE,
    cached_tokens,
    evict,
    loads,
    names,
    run,
    serve,
    serve_and_evict,
    several_groups,
    start,
)
from tests.support import caches


def test_this_is_the_release_that_was_asked_for():
    assert vllm.__version__.startswith(os.environ.get("KVSHM_TEST_VLLM", "0."))


# Roles and options


def test_a_producer_stores_even_its_first_request_and_never_loads(host):
    producer = start(host, role="kv_producer")
    assert serve(producer) == 0
    assert cached_tokens(host) == 32
    assert serve(producer) == 0
    assert serve(start(host)) == 32


def test_a_consumer_loads_and_never_stores(host):
    consumer = start(host, role="kv_consumer")
    assert (serve_and_evict(consumer), cached_tokens(host)) == (0, 0)
    serve(start(host), PROMPT[:20])
    assert (serve_and_evict(consumer), cached_tokens(host)) == (16, 16)


@pytest.mark.parametrize("prefix", ["kvshm.", "lmcache."])
@pytest.mark.parametrize(
    ("option", "value", "stored", "hit"),
    [
        ("skip_save", True, 0, 32),
        ("skip_save", False, 32, 32),
        ("skip_load", True, 32, 0),
        ("max_offload_tokens", 0, 0, 32),
        ("max_offload_tokens", 23, 16, 32),
        ("max_offload_tokens", 1000, 32, 32),
    ],
)
def test_a_request_option_has_its_effect_and_no_other(host, prefix, option, value, stored, hit):
    engine, params = start(host), {prefix + option: value}
    serve_and_evict(engine, PROMPT, 10, params)
    assert cached_tokens(host) == stored
    serve_and_evict(engine)
    assert serve_and_evict(engine, PROMPT, 1, params) == hit


@pytest.mark.parametrize("params", [{"kvshm.max_offload_tokens": "many"}, {"kvshm.skip_save": []}])
def test_a_request_with_a_bad_option_is_served_uncached(host, lines, params):
    serve(start(host), PROMPT, 1, params)
    assert cached_tokens(host) == 0
    assert [next(iter(params)) in line for line in lines()] == [True]


def test_prompt_logprobs_are_computed_and_their_kv_is_stored(host):
    engine = start(host)
    assert [
        serve_and_evict(engine, logprobs=0),
        serve_and_evict(engine, logprobs=0),
        serve_and_evict(engine),
    ] == [0, 0, 32]


def test_a_second_pass_sends_no_store(host):
    engine = start(host)
    serve_and_evict(engine, PROMPT, 20)
    assert serve_and_evict(engine, PROMPT, 20) == 32
    assert not any(jobs.stores for jobs in engine.jobs)


@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize(("save_decode", "stored"), [(False, 32), (True, 64)])
def test_a_resumed_request_stores_its_output_only_if_that_is_asked_for(
    host, async_scheduling, save_decode, stored
):
    settings = {"save_decode_cache": save_decode}
    engine = start(host, settings=settings, async_scheduling=async_scheduling)
    request = engine.add("a", PROMPT, 32)
    run(engine, lambda: request.num_tokens > 58)
    assert engine.core.reset_prefix_cache(True, True)  # so that it offers everything again
    caches.clear(host.cache)
    run(engine)
    assert (request.num_preemptions, cached_tokens(host)) == (1, stored)
    evict(engine)
    answer = [FIRST_OUTPUT_TOKEN + position for position in range(35, 67)]
    assert serve_and_evict(engine, PROMPT + answer) == stored


def test_a_request_that_waited_for_its_lookup_lets_a_stream_with_blocks_go_first(host):
    engine = start(host, spare_blocks=2)
    serve(engine)
    host.lookup_delays_s = [0.1]
    long = engine.add("long", [9] * 90)
    stream = engine.add("stream", PROMPT, resumable=True)
    run(engine, lambda: stream.status == RequestStatus.WAITING_FOR_STREAMING_REQ)
    host.pass_time(0.2)
    engine.step()
    engine.add("stream", [7] * 9, resumable=True)
    run(engine, lambda: stream.num_computed_tokens > 40)
    engine.scheduler.finish_requests("stream", RequestStatus.FINISHED_ABORTED)
    run(engine, long.is_finished)


def test_an_idle_step_looks_at_a_stream_once_however_many_requests_wait(host):
    engine = start(host)
    serve(engine)
    stream = engine.add("stream", PROMPT, resumable=True)
    run(engine, lambda: stream.status == RequestStatus.WAITING_FOR_STREAMING_REQ)
    host.lookup_delays_s = [0.1]
    waiting = [engine.add(f"waiting {number}", [9] * 20) for number in range(8)]
    status = mock.PropertyMock(return_value=stream.status.name)
    with mock.patch.object(RequestStatus, "name", status, create=True):
        engine.step()
    assert (status.call_count, [each.num_computed_tokens for each in waiting]) == (1, 8 * [0])


def test_what_a_stream_has_rewritten_is_not_stored_from_vllms_own_cache(host, monkeypatch):
    engine = start(host, prefix_caching=True)
    stream = engine.add("stream", PROMPT[:15], resumable=True)
    run(engine, lambda: stream.status == RequestStatus.WAITING_FOR_STREAMING_REQ)
    engine.add("stream", [7] * 9, resumable=True)  # in place of the token that ended a block
    run(engine, lambda: stream.num_computed_tokens > 16)
    engine.scheduler.finish_requests("stream", RequestStatus.FINISHED_ABORTED)
    prompt = [*PROMPT[:15], FIRST_OUTPUT_TOKEN + 15, 1]
    attend = Pages.attend
    with monkeypatch.context() as patch:  # before 0.32 vLLM itself gives it the stream's KV
        patch.setattr(Pages, "attend", lambda *arguments: attend(*arguments) or True)
        serve(engine, prompt)
    assert serve(start(host), prompt) >= 8  # and that engine checks what it loads


# What keeps requests apart


def test_a_salt_hits_only_itself(host):
    serve(start(host), cache_salt="a")
    assert [serve(start(host), cache_salt=salt) for salt in ("b", None, "a")] == [0, 0, 32]


def test_tags_keep_entries_apart_and_a_ttl_does_not(host):
    serve(start(host), params={"lmcache.tag.user": "a", "lmcache.tag.app": 1, "lmcache.ttl": 60})
    others = {"lmcache.tag.user": "b", "lmcache.tag.app": 1}, {"lmcache.tag.user": "a"}, None
    assert [serve(start(host), params=params) for params in others] == [0, 0, 0]
    assert serve(start(host), params={"kvshm.tag.app": 1, "lmcache.tag.user": "a"}) == 32
    assert serve(start(host), params={"lmcache.ttl": 5}) == 32


def serve_image(engine, identifier):
    engine.scheduler.max_num_encoder_input_tokens = 100
    engine.scheduler.encoder_cache_manager = EncoderCacheManager(100)
    image = MultiModalFeatureSpec(None, "image", identifier, PlaceholderRange(18, 4))
    return serve_and_evict(engine, mm_features=[image])


def test_a_hit_ends_before_an_image_that_differs(host):
    cat, dog = "c" * 64, "d" * 64
    serve_image(start(host), cat)
    assert [serve_image(start(host), name) for name in (dog, cat)] == [16, 32]


@pytest.mark.parametrize("name", ["img-0", "uuid:img-0", "uuid:" + "c" * 64])
def test_an_image_that_a_client_has_named_hits_only_in_its_own_engine(host, name):
    engine = start(host)
    assert [serve_image(each, name) for each in (engine, engine, start(host))] == [0, 32, 0]


@pytest.mark.parametrize("connector", ["KVShmConnector", "NixlConnector"])
def test_a_clients_name_for_an_image_cannot_pass_for_a_digest_beside_kvshm(host, connector):
    config = start(host).config
    config.kv_transfer_config = vllm.config.KVTransferConfig(connector, kv_role="kv_both")
    renderer = mock.Mock(config=config, model_config=config.model_config)
    given = {"image": [None, "c" * 64]}
    unnamed, named = BaseRenderer._process_mm_uuids(renderer, {}, {}, given, "request")["image"]
    assert unnamed is None and named.startswith("c" * 64)
    assert (named == "c" * 64) == (connector != "KVShmConnector")


def test_images_that_vllm_names_by_a_counter_run_uncached(host):
    media = vllm.config.MultiModalConfig(mm_processor_cache_gb=0)
    engine = start(host, prefix_caching=False)
    engine.config.model_config.multimodal_config = media
    serve_image(engine, "renderer0-mm-0")
    assert cached_tokens(host) == 0


@pytest.mark.parametrize("prefix_caching", [False, True])
def test_kv_at_shifted_positions_never_meets_the_ordinary_key(host, monkeypatch, prefix_caching):
    monkeypatch.setattr("vllm.config.ModelConfig.uses_mrope", True)
    shifted = {"params": {"mrope_position_delta": -3}}
    engine = start(host, prefix_caching=prefix_caching)
    serve(engine, **shifted)
    assert cached_tokens(host) == 0
    serve(engine)  # vLLM's own cache would hand it the shifted blocks
    assert cached_tokens(host) == (0 if prefix_caching else 32)
    serve(start(host))
    assert serve(start(host), **shifted) == 0
    assert serve(start(host), params={"mrope_position_delta": 0}) == 32


def test_a_hit_ends_before_a_prompt_embedding_that_differs(host):
    first, second = torch.ones(35, 4), torch.ones(35, 4)
    second[18, 0] = 5
    serve(start(host), None, prompt_embeds=first)
    assert [serve(start(host), None, prompt_embeds=e) for e in (second, first)] == [16, 32]


@pytest.mark.parametrize(("replaced", "stored"), [(False, 32), (True, 0)])
def test_an_adapter_replaced_while_its_request_waits_is_not_stored(
    host, tmp_path, replaced, stored
):
    (weights := tmp_path / "adapter_model.safetensors").write_bytes(b"old")
    engine = start(host)
    engine.add("a", PROMPT, lora_request=LoRARequest("adapter", 1, str(tmp_path)))
    if replaced:
        weights.write_bytes(b"newer")
    run(engine)
    assert cached_tokens(host) == stored


# Late answers and late loads


def test_a_silent_server_delays_only_requests_that_it_could_help_and_not_for_long(host):
    engine = start(host, prefix_caching=True)
    serve(engine)
    host.lookup_delays_s = [1000]
    new, known = engine.add("new", [5] * 35), engine.add("known", PROMPT)
    engine.step()
    assert known.is_finished() and not new.num_computed_tokens
    host.pass_time(PATIENCE_S)
    for _ in range(2):
        engine.step()
    assert new.is_finished()


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("cause", ["stall", "mq_timeout"])
def test_a_late_load_fails_once_and_its_blocks_stay_held_until_it_ends(host, cause, ranks):
    engine = start(host, settings={"kvshm.mq_timeout": 50}, tensor_ranks=ranks)
    serve_and_evict(engine)
    host.seen.clear()
    late = [lane for lane in host.lanes if lane.direction == "load"][-1]
    late.stuck = True
    request = engine.add("late", PROMPT, 5)
    run(engine, lambda: late.session)
    if cause == "stall":
        host.stall()
    host.pass_time({"stall": STALL_S, "mq_timeout": 50}[cause] - 0.1)
    engine.step()
    assert not host.seen["loads"]
    host.pass_time(0.1)
    run(engine, request.is_finished)
    assert (host.seen["loads"], host.seen["failed loads"]) == (1, 1)
    host.pass_time(1000)
    engine.step()
    (held,) = loads(engine)[-1].block_ids
    assert [engine.pool.blocks[block].ref_cnt for block in held] == [1] * 8
    late.stuck = False
    host.resume()
    run(engine)
    engine.check_idle()
    assert host.seen["loads"] == 1


def test_no_hit_is_offered_while_a_load_is_overdue(host):
    engine = start(host, settings={"kvshm.mq_timeout": 50})
    serve_and_evict(engine)
    (lane,) = (lane for lane in host.lanes if lane.direction == "load")
    lane.stuck = True
    first = engine.add("first", PROMPT)
    run(engine, lambda: lane.session)
    host.pass_time(51)
    run(engine, first.is_finished)
    evict(engine)
    run(engine, engine.add("second", PROMPT).is_finished)
    assert [job.request_id for job in loads(engine)] == ["first"]
    lane.stuck = False
    run(engine)
    evict(engine)
    assert serve(engine) == 32


def test_the_tokens_that_count_as_loaded_leave_out_vllms_own_hit(host):
    serve(start(host))
    engine = start(host, prefix_caching=True)
    serve(engine, PROMPT[:14], params={"kvshm.skip_load": True})
    serve(engine)
    assert engine.workers[0].get_kv_connector_stats().data["load_tokens"] == 32 - 12


@pytest.mark.skipif(RELEASE < 34, reason="vLLM 0.34 brought the setting")
def test_a_hit_loads_while_the_batch_is_full_if_the_user_allows_that(host):
    sections = {"scheduler_config": {"max_num_inflight_kv_loads": 2}}
    engine = start(host, max_requests=1, sections=sections)
    serve_and_evict(engine)
    long = engine.add("long", [7] * 9, 30)
    run(engine, lambda: long.num_output_tokens)
    engine.add("hit", PROMPT)
    run(engine, lambda: host.seen["loads"])
    assert not long.is_finished()


def test_an_overdue_store_frees_its_source_and_is_never_committed(host):
    engine = start(host, settings={"kvshm.mq_timeout": 50})
    (lane,) = (lane for lane in host.lanes if lane.direction == "store")
    lane.stuck = True
    run(engine, engine.add("a", PROMPT).is_finished)
    assert engine.pool.get_num_free_blocks() == engine.pool.num_gpu_blocks - 1 - 8
    host.pass_time(51)
    run(engine)
    engine.check_idle()
    lane.stuck = False
    host.run_copies()
    host.pass_time(0.1)  # on mapped, the release waits for a frame to share
    assert not host.cache.index.entries and not host.cache.index.leased_entries


@pytest.mark.parametrize(
    "layers",
    [
        pytest.param([FULL], id="full"),
        pytest.param([FULL, Layer("sliding", window=9)], id="swa", marks=several_groups),
        pytest.param([STATE, FULL], id="ssm", marks=several_groups),
    ],
)
@pytest.mark.parametrize("spare_blocks", range(11, 34, 2))
def test_stuck_loads_leave_room_for_one_longest_request(host, layers, spare_blocks):
    options = {"prefix_caching": STATE in layers, "step_tokens": 32}
    prompts = [[number] * 33 for number in range(1, 7)]
    warm = start(host, layers, **options)
    for prompt in prompts:
        serve(warm, prompt)
    engine = start(host, layers, spare_blocks, **options)
    serve(engine, [9])
    host.lanes[-1].stuck = host.lanes[-2].stuck = True
    for prompt in prompts:
        engine.add(next(names), prompt)
    run(engine, lambda: loads(engine) and len(engine.jobs) > 10)
    held = [sum(map(len, job.block_ids)) for job in loads(engine)]
    assert spare_blocks - held[0] < sum(held) <= spare_blocks
    host.stall()
    host.pass_time(1)
    engine.add("longest", [8] * 90, 5)
    run(engine, lambda: not engine.scheduler.has_unfinished_requests())


def test_loads_past_the_cap_wait_their_turn_and_still_hit(host):
    engine = start(host, spare_blocks=0)
    prompts = [[number] * 33 for number in range(1, 5)]
    for prompt in prompts:
        serve_and_evict(engine, prompt)
    engine.jobs.clear()
    for prompt in prompts:
        engine.add(next(names), prompt)
    run(engine)
    assert [len(jobs.loads) for jobs in engine.jobs if jobs.loads] == [1] * 4


def test_a_stream_of_small_loads_does_not_starve_a_large_one(host):
    options = {"max_tokens": 1024, "step_tokens": 1024, "max_requests": 64}
    engine = start(host, spare_blocks=100, async_scheduling=True, **options)
    large, small = list(range(1, 502)), list(range(2000, 2010))
    serve_and_evict(engine, large)
    serve_and_evict(engine, small)
    for step in range(30):
        if step == 10:
            request = engine.add("large", large)
        engine.add(next(names), small)
        engine.step()
    assert request.is_finished()
    assert "large" in [job.request_id for job in loads(engine)]


def test_a_rank_that_skips_wait_for_save_still_stores_while_the_engine_is_busy(host):
    engine = start(host, pipeline_ranks=2)
    engine.workers[0].wait_for_save = lambda: None  # as 0.32's V1 runner does with speculation
    engine.add("long", PROMPT, 50)
    run(engine, lambda: cached_tokens(host) == 32)
    assert engine.scheduler.has_unfinished_requests()
