"""Real vLLM on a real GPU, over both routes."""

import contextlib
import importlib.util
import os

import pytest

from tests.engine import inside
from tests.engine.harness import ENGINE_OPTIONS, Host, connector, prompt, same_output
from tests.engine.models import write_deltanet_with_mtp, write_eagle
from tests.engine.verifying import TINY, run_verify

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.hardware,
    pytest.mark.vllm,
    pytest.mark.timeout(600),
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="it needs vLLM"),
]

# In steps of one chunk, a cold prompt ends with the very kernels that a hit does, to the last bit.
ON_GPU = {"dtype": "bfloat16", "max_num_batched_tokens": 256, "max_num_seqs": 4}
GRAPHS = {"enforce_eager": False, "compilation_config": {"mode": 0, "cudagraph_mode": "FULL"}}


@pytest.fixture(scope="module")
def gpu_host(tmp_path_factory):
    with Host(tmp_path_factory.mktemp("host"), {"IMPORT_AFTER_FORK": "1"}) as host:
        yield host


@pytest.mark.parametrize(
    ("name", "transport", "options"),
    [
        pytest.param("llama", "cuda_ipc", GRAPHS, id="llama"),
        pytest.param("llama", "ring", GRAPHS, id="ring"),
        pytest.param("llama", "cuda_ipc", {"kv_cache_dtype": "fp8"}, id="fp8"),
        pytest.param("sliding_window", "cuda_ipc", {}, id="sliding_window"),
        pytest.param("mla", "cuda_ipc", {}, id="mla"),
    ],
)
def test_a_fresh_engine_hits_and_gives_the_very_same_output(
    gpu_host, model_named, server, name, transport, options
):
    transfer = connector(server.url, transport="ring" if transport == "ring" else "auto")
    options = ON_GPU | options | {"kv_transfer_config": transfer}
    with gpu_host.start(model_named(name), **options) as writer:
        cold = writer.ask(prompt(0))
    with gpu_host.start(model_named(name), **options) as reader:
        altered = reader.ask(prompt(1, 128) + prompt(0)[128:])  # so other blocks are next in line
        warm = reader.ask_afresh(prompt(0))
    assert f" on {transport} " in writer.log and f" on {transport} " in reader.log
    assert cold.cached_tokens == 0 and warm.cached_tokens >= 768
    assert same_output(warm, cold, tolerance=0), (warm, cold)
    assert name == "sliding_window" or not same_output(altered, cold)
    assert not writer.warnings + reader.warnings


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        pytest.param("llama", TINY, id="llama"),
        pytest.param("sliding_window", [*TINY, "--enforce-eager"], id="sliding_window"),
        pytest.param(
            "gated_deltanet", [*TINY, "--enforce-eager", "--enable-prefix-caching"], id="deltanet"
        ),
        pytest.param(
            "llama", ["--skip-tokenizer-init", "--transport", "mapped"], id="default_memory"
        ),
    ],
)
def test_kvshm_verify_passes(model_named, name, flags):
    done = run_verify(model_named(name), "--dtype", "bfloat16", *flags)
    assert done.returncode == 0, done.stdout + done.stderr
    routes = "mapped" if "--transport" in flags else "cuda_ipc, mapped, ring"
    assert f"Verified on {routes}:" in done.stdout


@contextlib.contextmanager
def counting_drafts():
    """Gives a list that gets the accepted drafts of each step."""
    scheduler, accepted = inside.core().scheduler, []
    update = scheduler.update_from_output

    def count(output, result):
        if output.scheduled_spec_decode_tokens:
            accepted.append(len(result.sampled_token_ids[0]) - 1)
        return update(output, result)

    scheduler.update_from_output = count
    yield accepted
    scheduler.update_from_output = update


def draft(tokens):
    """Return the reply, the accepted drafts of each step, and the drafter's KV of the prompt."""
    with counting_drafts() as accepted:
        reply, (pages,) = inside.pages_of_a_prompt(tokens, 768, poison=False, max_tokens=64)
    return reply, accepted, pages.digests


def test_eagle_accepts_after_a_hit_what_it_accepts_after_vllms_own(
    gpu_host, llama, server, tmp_path
):
    eagle = {"method": "eagle", "model": gpu_host.run(write_eagle, llama, tmp_path / "eagle")}
    options = ON_GPU | {"speculative_config": eagle | {"num_speculative_tokens": 2}}
    tokens = prompt(0, 780)  # so that both hits end at 768
    with gpu_host.start(llama, server.url, **options) as writer:
        writer.ask(tokens)
        own_reply, *own = writer.call(draft, tokens)
    with gpu_host.start(llama, server.url, **options) as reader:
        reply, *loaded = reader.call(draft, tokens)
    assert reply.cached_tokens == own_reply.cached_tokens == 768
    assert own[0] and loaded == own


def allow_untested():
    os.environ["KVSHM_UNTESTED_VLLM"] = "1"


def answer(tokens):
    """Return the reply, and the accepted drafts of each step."""
    with counting_drafts() as accepted:
        (reply,) = inside.generate([tokens], max_tokens=64)
    inside.settle()
    return reply, accepted


def test_a_recurrent_model_with_mtp_gives_after_a_hit_what_it_gives_after_vllms_own(
    gpu_host, server, tmp_path
):
    model, tokens = gpu_host.run(write_deltanet_with_mtp, tmp_path / "model"), prompt(0)
    options = ENGINE_OPTIONS | ON_GPU | {"kv_transfer_config": connector(server.url)}
    options |= {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}
    answers = []
    for is_writer in True, False:
        with gpu_host.fork() as engine:
            engine.call(allow_untested)
            engine.call(inside.start, model, **options)
            engine.ask(tokens if is_writer else prompt(1))
            answers.append(engine.call(answer, tokens))
        assert not engine.warnings
    (own, accepted_after_own), (loaded, accepted_after_load) = answers
    assert loaded.cached_tokens == own.cached_tokens > 0
    assert same_output(loaded, own, tolerance=0)
    assert accepted_after_own and accepted_after_load == accepted_after_own
