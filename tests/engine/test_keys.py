"""On real engines: warmed with A, B misses, and A still hits from a fresh process."""

import shutil

import pytest

from tests.engine import inside
from tests.engine.harness import prompt, same_output
from tests.engine.models import IMAGE_TOKEN, LORA, write_adapter, write_model, write_vision_model

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(600)]


def test_new_weights_at_the_same_path_miss(host, other_host, llama, server, tmp_path):
    model = str(shutil.copytree(llama, tmp_path / "model"))
    with host.start(model, server.url) as engine:
        old = engine.ask(prompt(0))
    host.run(write_model, "llama", model, seed=1)
    with host.start(model, server.url) as engine:
        new = engine.ask(prompt(0))
    shutil.copytree(llama, model, dirs_exist_ok=True)
    with other_host.start(model, server.url) as engine:
        restored = engine.ask(prompt(0))
    assert (new.cached_tokens, restored.cached_tokens) == (0, 768)
    assert not same_output(new, old)
    assert same_output(restored, old)


def embedded(seed_of_second_half):
    import torch

    halves = [torch.Generator().manual_seed(seed) for seed in (0, seed_of_second_half)]
    embeddings = torch.cat([torch.randn(400, 128, generator=half) * 0.2 for half in halves])
    (reply,) = inside.generate([{"prompt_embeds": embeddings}])
    inside.settle()
    return reply


def test_salts_tokens_and_prompt_embeddings_separate_requests(host, other_host, llama, server):
    with host.start(llama, server.url, enable_prompt_embeds=True) as engine:
        salted, from_embeddings = engine.ask(prompt(0), salt="a"), engine.call(embedded, 1)
    with other_host.start(llama, server.url, enable_prompt_embeds=True) as engine:
        assert engine.ask(prompt(0), salt="b").cached_tokens == 0
        assert engine.ask(prompt(0)).cached_tokens == 0
        assert engine.ask([*prompt(0)[:600], 0, *prompt(0)[601:]], salt="a").cached_tokens == 512
        assert engine.call(embedded, 2).cached_tokens == 256
        replies = [engine.ask(prompt(0), salt="a"), engine.call(embedded, 1)]
    assert [reply.cached_tokens for reply in replies] == [768, 768]
    assert all(map(same_output, replies, [salted, from_embeddings]))


def pictured(colour):
    from PIL import Image

    tokens = [*prompt(0, 300), IMAGE_TOKEN, *prompt(1, 500)]
    image = Image.new("RGB", (32, 32), colour)
    return {"prompt_token_ids": tokens, "multi_modal_data": {"image": image}}


@pytest.mark.full
def test_images_separate_requests(host, other_host, server, tmp_path):
    model, options = host.run(write_vision_model, tmp_path / "m"), {"skip_tokenizer_init": False}
    with host.start(model, server.url, **options) as engine:
        red = engine.ask(pictured("red"))
    with other_host.start(model, server.url, **options) as engine:
        blue, red_again = engine.ask(pictured("blue")), engine.ask(pictured("red"))
    assert (blue.cached_tokens, red_again.cached_tokens) == (256, 768)
    assert same_output(red_again, red)
    assert not same_output(blue, red)
    # With both of its caches off, vLLM names the first image of each engine alike.
    options |= {"mm_processor_cache_gb": 0, "enable_prefix_caching": False}
    for colour, expected in ("red", red), ("blue", blue):
        with host.start(model, server.url, **options) as engine:
            reply = engine.ask(pictured(colour))
        assert reply.cached_tokens == 0
        assert same_output(reply, expected)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "processing"), [("img-0", {}), ("c" * 64, {}), ("img-0", {"do_convert_rgb": True})]
)
def test_an_image_that_a_client_has_named_is_not_shared(
    host, other_host, server, tmp_path, name, processing
):
    model, options = host.run(write_vision_model, tmp_path / "m"), {"skip_tokenizer_init": False}
    named = {"multi_modal_uuids": {"image": [name]}, "mm_processor_kwargs": processing}
    with host.start(model, server.url, **options) as engine:
        red = [engine.ask_afresh(pictured("red") | named) for _ in range(2)]
    with other_host.start(model, server.url, **options) as engine:
        blue = engine.ask(pictured("blue") | named)
    assert [reply.cached_tokens for reply in red] == [0, 768]
    assert blue.cached_tokens <= 256
    assert not same_output(blue, red[0])


def test_adapters_are_known_by_their_contents(host, other_host, llama, server, tmp_path):
    (tmp_path / "adapters").mkdir()
    a, b = (host.run(write_adapter, tmp_path / "adapters" / str(seed), seed) for seed in (0, 1))
    lora = {"lora_name": "tuned", "lora_int_id": 1, "lora_path": a}
    tokens = prompt(0, 600)
    with host.start(llama, server.url, **LORA) as engine:
        old = engine.ask(tokens, lora=lora)
        base = engine.ask(tokens)
        other = engine.ask(tokens, lora=lora | {"lora_int_id": 2, "lora_path": b})
        assert (base.cached_tokens, other.cached_tokens) == (0, 0)
        assert not same_output(base, old, 0.1)

        host.run(write_adapter, a, seed=1)
        stored = server.status()["stored_chunks_total"]
        for _ in range(2):
            reloaded = engine.ask_afresh(tokens, lora=lora | {"load_inplace": True})
            assert reloaded.cached_tokens == 0
            assert same_output(reloaded, other)
        assert server.status()["stored_chunks_total"] == stored
        (line,) = engine.warnings
        assert "the adapter 'tuned' runs uncached" in line
    with host.start(llama, server.url, **LORA) as engine:
        assert engine.ask(tokens, lora=lora).cached_tokens == 0
    host.run(write_adapter, a, seed=0)
    with other_host.start(llama, server.url, **LORA) as engine:
        restored = engine.ask(tokens, lora=lora)
    assert restored.cached_tokens == 512
    assert same_output(restored, old)


def test_engines_that_were_each_reset_once_share_nothing(host, other_host, llama, server):
    with host.start(llama, server.url) as one, other_host.start(llama, server.url) as two:
        one.ask(prompt(0))
        one.call(inside.reset_prefix_cache, reset_connector=True)
        assert [one.ask_afresh(prompt(0)).cached_tokens for _ in range(2)] == [0, 768]
        assert two.ask(prompt(0)).cached_tokens == 768
        two.call(inside.reset_prefix_cache, reset_connector=True)
        assert two.ask(prompt(0)).cached_tokens == 0


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"block_size": 64}, id="block_size"),
        pytest.param(
            {"hf_overrides": {"rms_norm_eps": 0.1}}, id="overrides", marks=pytest.mark.full
        ),
        pytest.param({"dtype": "bfloat16"}, id="dtype", marks=pytest.mark.full),
        pytest.param({"tensor_parallel_size": 2}, id="tensor_parallel", marks=pytest.mark.full),
    ],
)
def test_an_engine_configured_otherwise_misses(host, other_host, llama, server, options):
    with host.start(llama, server.url) as engine:
        engine.ask(prompt(0))
    with host.start(llama, server.url, **options) as engine:
        assert [engine.ask_afresh(prompt(0)).cached_tokens for _ in range(2)] == [0, 768]
    harmless = {"kv_cache_memory_bytes": 48 << 20, "max_num_batched_tokens": 512, "seed": 5}
    with other_host.start(llama, server.url, enable_prefix_caching=False, **harmless) as engine:
        assert engine.ask(prompt(0)).cached_tokens == 768
