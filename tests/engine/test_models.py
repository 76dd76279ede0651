"""Each family of models, stored by one engine and loaded by a fresh one."""

import pytest

from tests.engine import inside
from tests.engine.harness import prompt, same_output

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
        first = engine.ask(whole)
        engine.call(inside.reset_prefix_cache)  # vLLM's own, so that any hit is kvshm's
        return [first, engine.ask(branch)]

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


def pages_of_a_prompt(tokens, length):
    """Run a prompt over poisoned KV memory, and digest the pages of its first tokens."""
    import hashlib

    core = inside.core()
    layers = core.model_executor.driver_worker.worker.model_runner.kv_caches
    for layer in layers:
        layer.fill_(7)
    manager, tables = core.scheduler.kv_cache_manager, []
    free = manager.free
    manager.free = lambda r: (tables.append(manager.get_block_ids(r.request_id)[0]), free(r))[1]
    (reply,) = inside.generate([tokens])
    inside.settle()
    manager.free = free
    blocks = tables[0][: length // core.scheduler.block_size]
    pages = [layer[block].numpy().tobytes() for layer in layers for block in blocks]
    return reply.cached_tokens, blocks, [hashlib.sha256(page).digest() for page in pages]


def test_mla_pages_come_back_byte_for_byte(host, other_host, model_named, server):
    """This build's MLA kernel is wrong after any prefix hit, so outputs would prove nothing."""
    model = model_named("mla")
    with host.start(model, server.url) as writer:
        _, sources, stored = writer.call(pages_of_a_prompt, prompt(0), 768)
    with other_host.start(model, server.url) as reader:
        reader.ask(prompt(1, 300))
        hit, destinations, loaded = reader.call(pages_of_a_prompt, prompt(0), 768)
    assert hit == 768
    assert sources != destinations
    assert len(set(stored)) == 2 * 768 // 16
    assert loaded == stored


def test_a_recurrent_model_without_prefix_caching_runs_uncached_and_says_why(
    host, model_named, server
):
    with host.start(model_named("mamba2"), server.url) as engine:
        first, second = engine.ask(prompt(0)), engine.ask(prompt(0))
    (line,) = engine.warnings
    assert "runs uncached" in line
    assert "--enable-prefix-caching" in line
    assert second.cached_tokens == 0
    assert same_output(second, first)
    assert server.status()["stored_chunks_total"] == 0
