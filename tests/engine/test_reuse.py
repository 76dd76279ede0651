"""What a real engine stores and loads, and when it must not."""

import pytest

from tests.engine import inside
from tests.engine.harness import connector, prompt, same_output
from tests.engine.models import LLAMA_TOKEN_BYTES

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(600)]


def test_lmcache_flags_select_kvshm_and_share_entries_with_its_own_name(
    host, other_host, llama, uncached, server
):
    # Without the address, the flags alone would use the default port, which tests leave alone.
    address = {"kv_connector_extra_config": {"lmcache.mp.port": server.port}}
    flags = {"kv_offloading_backend": "lmcache", "kv_offloading_size": 20}
    with host.start(llama, kv_transfer_config=address, **flags) as writer:
        writer.ask(prompt(0))
    with other_host.start(llama, server.url) as reader:
        reply = reader.ask(prompt(0))
    assert "in place of LMCache" in writer.log
    assert "--kv-offloading-size sizes nothing" in writer.log
    assert reply.cached_tokens == 768
    assert same_output(reply, uncached.ask(prompt(0)))


def test_the_comparison_of_outputs_notices_wrong_kv_in_one_block(uncached):
    altered = prompt(1, 128) + prompt(0)[128:]
    assert not same_output(uncached.ask(altered), uncached.ask(prompt(0)))


@pytest.mark.parametrize("transport", ["mapped", "ring"])
def test_prompts_that_end_around_a_chunk_edge_hit_right(host, llama, uncached, server, transport):
    prompts = [prompt(length, length) for length in (1, 255, 256, 257, 512, 1023)]
    expected = uncached.ask_all(prompts)
    with host.start(llama, kv_transfer_config=connector(server.url, transport=transport)) as engine:
        engine.ask_all(prompts)
        replies = [engine.ask_afresh(tokens) for tokens in prompts]
    assert f"on {transport}" in engine.log
    assert [reply.cached_tokens for reply in replies] == [0, 0, 256, 256, 512, 768]
    assert all(map(same_output, replies, expected))


@pytest.mark.parametrize("save_decode_cache", [False, True])
def test_a_replay_writes_again_only_if_sampled_tokens_are_saved(
    host, llama, start_server, save_decode_cache
):
    prompts = [prompt(seed, 4 * 256 + 250) for seed in range(16)]
    server = start_server(size_gb=16 * 4 * 256 * LLAMA_TOKEN_BYTES / 2**30)
    transfer = connector(server.url, save_decode_cache=save_decode_cache)
    passes = []
    with host.start(llama, kv_transfer_config=transfer) as engine:
        for _ in range(3):
            engine.call(inside.reset_prefix_cache)
            replies = engine.ask_all(prompts, temperature=1.0, max_tokens=12)
            passes.append((replies, server.status()))
    assert len({tuple(replies[0].tokens) for replies, _ in passes}) == 3
    stored = [status["stored_chunks_total"] for _, status in passes]
    last = passes[-1][1]
    if save_decode_cache:
        assert stored[0] < stored[1] < stored[2]
        assert last["evicted_chunks_total"] > 0
    else:
        assert stored == [64, 64, 64]
        assert last["evicted_chunks_total"] == 0
        assert last["used_bytes"] == last["capacity_bytes"]
        assert {reply.cached_tokens for replies, _ in passes[1:] for reply in replies} == {1024}


def test_preempted_requests_resume_right_and_store_no_sampled_token(host, llama, uncached, server):
    prompts = [prompt(seed, 505) for seed in range(3)]
    tight = {"num_gpu_blocks_override": 13, "max_model_len": 1024}  # none spare once they grow
    with host.start(llama, server.url, **tight) as engine:
        engine.call(count_preemptions)
        replies = engine.ask_all(prompts, max_tokens=24)
        assert engine.call(count_preemptions) > 0
    assert all(map(same_output, replies, uncached.ask_all(prompts, max_tokens=24)))
    assert server.status()["stored_chunks_total"] == 3


def count_preemptions():
    from unittest.mock import Mock

    scheduler = inside.core().scheduler
    if not isinstance(scheduler._preempt_request, Mock):
        scheduler._preempt_request = Mock(wraps=scheduler._preempt_request)
    return scheduler._preempt_request.call_count


def test_a_load_continues_from_a_hit_in_vllms_own_prefix_cache(host, llama, uncached, server):
    with host.start(llama, server.url) as engine:
        engine.ask(prompt(0))
        engine.call(inside.reset_prefix_cache)
        engine.ask(prompt(0)[:400], options={"kvshm.skip_load": True})
        reply = engine.ask(prompt(0))
    assert reply.cached_tokens == 768
    assert same_output(reply, uncached.ask(prompt(0)))


def test_roles_and_request_options_limit_stores_and_loads(host, llama, server):
    def start(role):
        return host.start(llama, kv_transfer_config=connector(server.url, role))

    with start("kv_producer") as producer, start("kv_consumer") as consumer:
        producer.ask(prompt(0))
        producer.ask(prompt(1), options={"lmcache.skip_save": True})
        producer.ask(prompt(2), options={"kvshm.max_offload_tokens": 600})
        assert producer.ask_afresh(prompt(0)).cached_tokens == 0
        assert [consumer.ask(prompt(seed)).cached_tokens for seed in range(3)] == [768, 0, 512]
        assert consumer.ask_afresh(prompt(0), options={"kvshm.skip_load": True}).cached_tokens == 0
    assert server.status()["stored_chunks_total"] == 5


def test_prompt_logprobs_cover_a_cached_prompt(host, llama, uncached, server):
    with host.start(llama, server.url) as engine:
        engine.ask(prompt(0))
        reply = engine.ask_afresh(prompt(0), prompt_logprobs=0)
        assert engine.ask_afresh(prompt(0)).cached_tokens == 768
    expected = uncached.ask(prompt(0), prompt_logprobs=0)
    assert len(reply.prompt_logprobs) == 999
    assert reply.prompt_logprobs == pytest.approx(expected.prompt_logprobs, abs=1e-3)


def test_ngram_speculation_hits_and_saves_no_rejected_draft(host, llama, uncached, server):
    # Every token has occurred before, so each step drafts, and the output crosses a chunk edge.
    tokens = [*range(1024), *prompt(0, 250)]
    ngram = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    options = {
        "speculative_config": ngram | {"prompt_lookup_max": 2},
        "kv_transfer_config": connector(server.url, save_decode_cache=True),
    }
    with host.start(llama, **options) as engine:
        cold, warm = (engine.ask_afresh(tokens, max_tokens=16) for _ in range(2))
        next_turn = engine.ask_afresh(tokens + cold.tokens)
    expected = uncached.ask(tokens, max_tokens=16)
    assert (warm.cached_tokens, next_turn.cached_tokens) == (1024, 1280)
    assert same_output(cold, expected)
    assert same_output(warm, expected)
    assert same_output(next_turn, uncached.ask(tokens + cold.tokens))


@pytest.mark.parametrize("lazy", [pytest.param(False, marks=pytest.mark.full), True])
def test_21_prompts_over_two_pools_of_16_hit_only_with_lazy_stores(
    host, llama, uncached, start_server, lazy
):
    prompts, prompt_bytes = [prompt(seed, 1025) for seed in range(21)], 1024 * LLAMA_TOKEN_BYTES
    server = start_server(size_gb=16 * prompt_bytes / 2**30)
    options = {
        "kv_transfer_config": connector(server.url, lazy_offload=lazy),
        "kv_cache_memory_bytes": 16 * prompt_bytes,
    }
    with host.start(llama, **options) as engine:
        turns = [[engine.ask(tokens, max_tokens=2) for tokens in prompts] for _ in range(3)]
    expected = uncached.ask_all(prompts, max_tokens=2)
    share = sum(reply.cached_tokens for turn in turns[1:] for reply in turn) / (2 * 21 * 1025)
    assert share >= 0.85 if lazy else share == 0
    assert all(all(map(same_output, turn, expected)) for turn in turns)
