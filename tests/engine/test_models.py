"""Each family of models, stored by one engine and loaded by a fresh one."""

import pytest

from tests.engine import inside
from tests.engine.harness import prompt, same_output
from tests.engine.models import LLAMA_TOKEN_BYTES

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(600)]

ALIGNED = {"enable_prefix_caching": True, "mamba_cache_mode": "align"}
# This build of vLLM fails on a Mamba2 prefill step of more than a block.
MAMBA2 = ALIGNED | {"max_num_batched_tokens": 128, "prefix_cache_retention_interval": 256}


@pytest.mark.parametrize(
    ("name", "options", "hits"),
    [
        pytest.param("llama", {}, [768, 512], id="llama"),
        pytest.param("sliding_window", {}, [768, 512], id="sliding_window"),
        pytest.param("mamba2", MAMBA2, [896, 512], id="mamba2"),
        # By default vLLM keeps the state at a prompt's last block edge alone.
        pytest.param("gated_deltanet", ALIGNED | {"dtype": "bfloat16"}, [896, 0], id="deltanet"),
        pytest.param("llama", {"tensor_parallel_size": 2}, [768, 512], id="tensor_parallel"),
        pytest.param(
            "llama",
            {"pipeline_parallel_size": 2},
            [768, 512],
            id="pipeline_parallel",
            marks=pytest.mark.full,
        ),
    ],
)
def test_a_hit_from_a_fresh_engine_gives_the_output_of_an_engine_without_a_cache(
    host, other_host, model_named, server, name, options, hits
):
    model = model_named(name)
    whole, branch = prompt(0), prompt(0)[:600] + prompt(1, 300)

    def ask_both(engine):
        return [engine.ask(whole), engine.ask_afresh(branch)]

    with host.start(model, **options) as plain:
        expected = ask_both(plain)
    with host.start(model, server.url, **options) as writer:
        cold = writer.ask(whole)
    with other_host.start(model, server.url, **options) as reader:
        replies = ask_both(reader)
    assert cold.cached_tokens == 0
    assert same_output(cold, expected[0])
    assert [reply.cached_tokens for reply in replies] == hits
    assert all(map(same_output, replies, expected)), (replies, expected)
    assert not writer.warnings + reader.warnings


def test_mla_pages_come_back_byte_for_byte(host, other_host, model_named, server):
    """This build's MLA kernel is wrong after any prefix hit, so outputs would prove nothing."""
    model = model_named("mla")
    with host.start(model, server.url) as writer:
        _, (stored,) = writer.call(inside.pages_of_a_prompt, prompt(0), 768)
    with other_host.start(model, server.url) as reader:
        reader.ask(prompt(1, 300))
        reply, (loaded,) = reader.call(inside.pages_of_a_prompt, prompt(0), 768)
    assert reply.cached_tokens == 768
    assert len({page for pages in stored.digests.values() for page in pages}) == 2 * 768 // 16
    assert loaded.blocks != stored.blocks and loaded.digests == stored.digests


def test_two_ranks_with_one_kv_head_take_the_room_of_one(host, model_named, server):
    model = model_named("one_kv_head")
    with host.start(model, server.url) as alone:
        alone.ask(prompt(0))
    one_rank_bytes = server.status()["used_bytes"]
    server.clear()
    with host.start(model, server.url, tensor_parallel_size=2) as engine:
        cold, computed = engine.call(inside.pages_of_a_prompt, prompt(0), 768)
        warm, loaded = engine.call(inside.pages_of_a_prompt, prompt(0), 768)
    assert server.status()["used_bytes"] == one_rank_bytes == 768 * LLAMA_TOKEN_BYTES // 2
    assert (cold.cached_tokens, warm.cached_tokens) == (0, 768)
    assert same_output(warm, cold)
    assert [rank.digests for rank in computed[1:] + loaded] == [computed[0].digests] * 3


def test_a_recurrent_model_without_prefix_caching_runs_uncached_and_says_why(
    host, model_named, server
):
    with host.start(model_named("mamba2"), server.url, enable_prefix_caching=False) as engine:
        first, second = engine.ask(prompt(0)), engine.ask(prompt(0))
    (line,) = engine.warnings
    assert "runs uncached" in line
    assert "--enable-prefix-caching" in line
    assert second.cached_tokens == 0
    assert same_output(second, first)
    assert server.status()["stored_chunks_total"] == 0
