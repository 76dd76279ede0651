"""Each release that can run a model here, and one that kvshm does not know."""

import pytest

from tests.engine import inside
from tests.engine.harness import ENGINE_OPTIONS, Host, connector, prompt, same_output
from tests.engine.models import LORA, write_adapter
from tests.support import releases

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(600)]

WITH_A_CPU_BUILD = [release for release in releases.RELEASES if release <= releases.INSTALLED]


@pytest.fixture(scope="module", params=releases.params(WITH_A_CPU_BUILD))
def release_host(request, host, tmp_path_factory):
    if request.param == releases.INSTALLED:
        yield host
        return
    env = releases.environment(request.param, engines=True) | {"PYTHONHASHSEED": "0"}
    with Host(tmp_path_factory.mktemp("host"), env) as other:
        assert other.run(inside.release).startswith(request.param)
        yield other


@pytest.mark.parametrize("name", ["llama", "window_only"])
def test_a_hit_a_replay_and_a_failed_load_give_the_output_of_an_uncached_engine(
    release_host, model_named, server, name
):
    model, tokens = model_named(name), prompt(0)
    with release_host.start(model) as plain:
        expected = plain.ask(tokens)
    with release_host.start(model, server.url) as writer:
        cold = writer.ask(tokens, max_tokens=40)
    stored = server.status()["stored_chunks_total"]
    with release_host.start(model, server.url) as engine:
        warm = engine.ask(tokens)
        assert server.status()["stored_chunks_total"] == stored == 3
        engine.call(inside.reset_prefix_cache)
        engine.ask(tokens[:300], options={"kvshm.skip_load": True})  # a hit of vLLM's to go on from
        engine.call(inside.clear_before_each_load, server.url)
        recomputed = engine.ask(tokens)
    assert (cold.cached_tokens, warm.cached_tokens) == (0, 768)
    assert same_output(warm, expected)
    assert same_output(recomputed, expected)
    assert ["a load failed" in line for line in engine.warnings] == [True]


def test_a_reload_leaves_the_files_keys_and_an_idle_engine_resets(release_host, llama, server):
    with release_host.start(llama, server.url) as engine:
        engine.call(inside.generate, [prompt(0)], max_tokens=1)
        engine.call(inside.reset_prefix_cache)
        assert engine.ask(prompt(0)).cached_tokens == 768
        engine.call(inside.reload_weights)
        engine.call(inside.reset_prefix_cache)
        assert engine.ask(prompt(0)).cached_tokens == 0


def test_an_adapter_swapped_under_one_name_gives_no_other_engine_the_old_ones_kv(
    release_host, host, llama, server, tmp_path
):
    """Before 0.31 vLLM hashes only the name, so its own cache then serves the old adapter's KV."""
    (tmp_path / "adapters").mkdir()
    old, new = (
        {"lora_name": "tuned", "lora_int_id": number, "lora_path": path}
        for number in (1, 2)
        for path in [host.run(write_adapter, tmp_path / "adapters" / str(number), number)]
    )
    tokens = prompt(0, 600)
    with release_host.start(llama, server.url, **LORA) as engine:
        before = engine.ask(tokens, lora=old)
        assert server.status()["stored_chunks_total"] == 2
        engine.call(inside.remove_adapter, 1)
        engine.ask(tokens, lora=new)
    with release_host.start(llama, server.url, **LORA) as other:
        reply = other.ask(tokens, lora=new)
        expected = other.ask_afresh(tokens, lora=new, options={"kvshm.skip_load": True})
    assert expected.cached_tokens == 0 and not same_output(expected, before, 0.1)
    assert same_output(reply, expected, 0.1)


def start_as(version, variables, model, options):
    import os

    import vllm

    vllm.__version__ = version
    os.environ.update(variables)
    inside.start(model, **options)


@pytest.mark.parametrize(
    ("version", "variables", "hit"),
    [
        ("0.1.dev12345+gabcdef012", {}, 0),
        ("0.39.0rc1", {"KVSHM_UNTESTED_VLLM": "maybe"}, 0),
        ("0.1.dev12345+gabcdef012", {"KVSHM_UNTESTED_VLLM": "1"}, 768),
    ],
)
def test_an_unknown_release_serves_and_caches_only_if_told_to(
    host, llama, uncached, server, version, variables, hit
):
    options = ENGINE_OPTIONS | {"kv_transfer_config": connector(server.url)}
    with host.fork() as engine:
        engine.call(start_as, version, variables, llama, options)
        (line,) = engine.warnings
        assert ("is untested" if hit else "KVSHM_UNTESTED_VLLM") in line
        _, second = engine.ask(prompt(0)), engine.ask_afresh(prompt(0))
    assert second.cached_tokens == hit
    assert same_output(second, uncached.ask(prompt(0)))
