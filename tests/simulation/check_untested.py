"""A release that is newer than kvshm, played by taking this one out of the table."""

import dataclasses
import os
from unittest import mock

import pytest

from tests.simulation import configs  # isort: skip (it sets vLLM's environment)

import torch
from vllm.config import LoRAConfig
from vllm.v1.request import RequestStatus

from kvshm.connector.vllm.compat import releases
from kvshm.connector.vllm.connector import KVShmConnector
from kvshm.connector.vllm.optional import untested_requests
from kvshm.connector.vllm.weights import layers
from tests.engine.configs import add_field
from tests.simulation.check_status import rows
from tests.simulation.configs import RELEASE, Layer
from tests.simulation.engine import Engine
from tests.simulation.scenario import Scenario
from tests.simulation.serving import FULL, PROMPT, cached_tokens, serve, serve_and_evict, start

pytestmark = pytest.mark.skipif(RELEASE < 30, reason="a new release will be more like the others")
_REMEDY = "`kvshm verify`, and then set KVSHM_UNTESTED_VLLM=1"
WINDOW = Layer("sliding", window=9)


@pytest.fixture
def behind_by(monkeypatch):
    return lambda count: monkeypatch.setattr(releases, "NEWEST", (0, RELEASE - count))


@pytest.fixture(autouse=True)
def untested(behind_by):
    behind_by(1)


def test_a_plain_models_seeds_pass():
    first, count = map(int, os.environ.get("KVSHM_TEST_SEEDS", "0,250").split(","))
    seeds = range(first, first + max(20, count // 10))
    assert sum(Scenario(seed, is_plain=True).run()["hits with full"] for seed in seeds)


@pytest.mark.parametrize(("count", "hit"), [(1, 32), (2, 32), (3, 0)])
def test_two_releases_cache_unasked_and_a_third_does_not(host, behind_by, count, hit):
    behind_by(count)
    engine = start(host)
    assert [serve_and_evict(engine) for _ in range(2)] == [0, hit]
    (row,) = rows(host)
    assert row["state"] == ("caching" if hit else "uncached")
    assert "is untested" in row["reason"] if hit else _REMEDY in row["reason"]


def test_the_variable_at_0_keeps_it_uncached(host, monkeypatch):
    monkeypatch.setenv(releases.UNTESTED_VARIABLE, "0")
    engine = start(host)
    assert [serve_and_evict(engine) for _ in range(2)] == [0, 0]
    assert _REMEDY in rows(host)[0]["reason"]


def test_it_shares_nothing_with_a_kvshm_that_has_tested_the_release(host, behind_by):
    serve(start(host))
    assert serve(start(host)) == 32
    behind_by(0)
    assert serve(start(host)) == 0


def test_it_takes_the_mapped_route_and_asks_for_no_exportable_memory(host):
    engine = start(host)
    serve(engine)
    sessions = host.server.service.sessions.present()
    assert [session.route.name for session in sessions if session.route] == ["mapped"]
    if RELEASE >= 34:
        access = KVShmConnector.kv_cache_access(engine.config.kv_transfer_config)
        assert access.name == "IN_PROCESS"


class NovelAttention(torch.nn.Module):
    def get_attn_backend(self):
        return object


_NOVEL_LAYER = {"static_forward_context": {"layers.0": NovelAttention()}}


@pytest.mark.parametrize(
    ("what", "options"),
    [
        ("other layers than full attention", {"layers": [FULL, WINDOW]}),
        ("other layers than full attention", {"layers": [WINDOW]}),
        ("speculative decoding", {"draft": "ngram"}),
        ("LoRA", {"sections": {"lora_config": LoRAConfig(lora_dtype=torch.float16)}}),
        ("more than text", {"sections": {"model_config": {"enable_prompt_embeds": True}}}),
        ("MultiConnector", {"members": (None, "Shortener")}),
        ("the cuda_ipc route", {"settings": {"kvshm.transport": "cuda_ipc"}}),
        ("NovelAttention layers", {"sections": {"compilation_config": _NOVEL_LAYER}}),
    ],
)
def test_any_other_engine_runs_uncached_until_it_is_asked(host, monkeypatch, what, options):
    engine = start(host, **options)
    assert [serve_and_evict(engine) for _ in range(2)] == [0, 0]
    (row,) = rows(host)
    assert what in row["reason"] and _REMEDY in row["reason"]
    monkeypatch.setenv(releases.UNTESTED_VARIABLE, "1")
    engine = start(host, **options)
    assert [serve_and_evict(engine) for _ in range(2)] == [0, 32]


@dataclasses.dataclass
class NovelSection:
    speed: int = 1


@pytest.mark.parametrize(
    ("value", "declared", "hit"),
    [
        (1, {"default": 1}, 32),
        (2, {"default": 1}, 0),
        (NovelSection(), {"default_factory": NovelSection}, 32),
        (NovelSection(2), {"default_factory": NovelSection}, 0),
    ],
)
def test_a_new_setting_must_have_its_default(host, value, declared, hit):
    config = configs.make_config()
    add_field(config, "cache_config", value, declared)
    engine = Engine(host, config, [{"layers.0": FULL}])
    assert [serve_and_evict(engine) for _ in range(2)] == [0, hit]
    assert hit or "cache_config.novel" in rows(host)[0]["reason"]


def test_an_unknown_method_of_the_workers_may_be_called_once_and_then_ends_caching(host):
    engine = start(host)
    with mock.patch.object(layers, "digest_models", wraps=layers.digest_models) as digests:
        engine.core.call("poll_novelties")
        assert [serve_and_evict(engine) for _ in range(2)] == [0, 32]
        for _ in range(10):
            engine.core.call("poll_novelties")
    assert (serve(engine), digests.call_count) == (0, 2)
    assert "'poll_novelties'" in rows(host)[0]["reason"]


def test_a_stream_ends_caching(host):
    engine = start(host)
    engine.add("stream", PROMPT, resumable=True)
    engine.scheduler.finish_requests("stream", RequestStatus.FINISHED_ABORTED)
    assert (serve(engine), cached_tokens(host)) == (0, 0)
    assert "streaming input" in rows(host)[0]["reason"]


def test_a_request_with_an_unknown_option_leaves_nothing_even_through_vllms_cache(host, lines):
    untested_requests._warn_once.cache_clear()
    engine = start(host)
    serve(engine, params={"novel_shift": 3})
    serve_and_evict(engine)  # on the blocks of the first
    assert cached_tokens(host) == 0
    serve_and_evict(engine, params={"kvshm.retain_s": 1})
    assert (cached_tokens(host), serve(engine, params={"novel_shift": 3})) == (32, 0)
    assert sum("kv_transfer_params" in line for line in lines()) == 1
