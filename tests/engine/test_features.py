"""Real engines, with vLLM's other features beside the cache."""

import shutil

import pytest

from tests.engine import inside
from tests.engine.harness import ENGINE_OPTIONS, Host, connector, prompt, same_output
from tests.engine.models import write_model
from tests.engine.test_models import MAMBA2
from tests.support.servers import wait_until

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(600)]


def test_a_failed_load_under_a_multiconnector_is_recomputed(host, llama, uncached, server):
    members = {"connectors": [connector(server.url)]}
    multi = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
    with host.start(
        llama, kv_transfer_config=multi | {"kv_connector_extra_config": members}
    ) as engine:
        assert [engine.ask_afresh(prompt(0)).cached_tokens for _ in range(2)] == [0, 768]
        engine.call(inside.clear_before_each_load, server.url)
        assert same_output(engine.ask_afresh(prompt(0)), uncached.ask(prompt(0)))
    policy, failure = engine.warnings
    assert "kv_load_failure_policy is now recompute" in policy and "a load failed" in failure


@pytest.mark.parametrize(
    ("ranks", "resets"), [(1, True), (1, False), pytest.param(2, True, marks=pytest.mark.full)]
)
def test_weights_reloaded_from_the_same_path_meet_no_kv_of_the_old_ones(
    host, llama, uncached, server, tmp_path, ranks, resets
):
    model = str(shutil.copytree(llama, tmp_path / "model"))
    options = {"tensor_parallel_size": ranks, "enable_prefix_caching": resets}
    with (
        host.start(model, server.url, **options) as bystander,
        host.start(model, server.url, **options) as engine,
    ):
        engine.ask(prompt(0))
        new = host.run(write_model, "llama", tmp_path / "new", seed=1)
        (tmp_path / "model/model.safetensors").unlink()  # the bystander may have it mapped
        shutil.copytree(new, model, dirs_exist_ok=True)
        engine.call(inside.reload_weights)
        if resets:
            engine.call(inside.reset_prefix_cache)
        updated = engine.ask_all([prompt(0), prompt(1)])
        old = bystander.ask_all([prompt(0), prompt(1)])
    with host.start(new) as plain:
        assert all(map(same_output, updated, plain.ask_all([prompt(0), prompt(1)])))
    assert all(map(same_output, old, uncached.ask_all([prompt(0), prompt(1)])))
    assert [reply.cached_tokens for reply in old] == [768, 0]
    assert not engine.warnings


def test_kv_of_zeroed_weights_reaches_no_other_engine(host, llama, uncached, server):
    with host.start(llama, server.url) as engine:
        engine.ask(prompt(0))
        engine.call(inside.reset_weights)
        zeroed = engine.ask(prompt(1))
    with host.start(llama, server.url) as other:
        replies = other.ask_all([prompt(0), prompt(1)])
    expected = uncached.ask_all([prompt(0), prompt(1)])
    assert not same_output(zeroed, expected[1])
    assert all(map(same_output, replies, expected))
    assert [reply.cached_tokens for reply in replies] == [768, 0]
    assert ["cannot be known by their content" in line for line in engine.warnings] == [True]


def sleep_and_wake(mode="abort"):
    inside.llm.sleep(level=1, mode=mode)
    inside.llm.wake_up()


def sleep_on_a_backlog(prompts):
    """Return each prompt's tokens."""
    from vllm import SamplingParams

    engine, tokens = inside.llm.llm_engine, {}
    for number, each in enumerate(prompts):
        sampling = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
        engine.add_request(str(number), {"prompt_token_ids": each}, sampling)
    scheduler = inside.core().scheduler
    while not (scheduler.running and scheduler.kv_holding_waiting):
        assert engine.has_unfinished_requests(), "no hit ever waited for the batch"
        tokens |= {out.request_id: list(out.outputs[0].token_ids) for out in engine.step()}
    sleep_and_wake("keep")
    while engine.has_unfinished_requests():
        tokens |= {out.request_id: list(out.outputs[0].token_ids) for out in engine.step()}
    return [tokens[str(number)] for number in range(len(prompts))]


def test_an_engine_sleeps_after_one_token_and_on_a_backlog_of_hits(host, llama, uncached, server):
    prompts = [prompt(seed, 600) for seed in range(6)]
    with host.start(llama, server.url, max_num_seqs=2) as engine:
        engine.call(inside.generate, [prompt(9)], max_tokens=1)
        engine.call(sleep_and_wake)
        assert server.status()["chunks"] == 3, "the store was given time to finish"
        engine.ask_all(prompts)
        engine.call(inside.reset_prefix_cache)
        tokens = engine.call(sleep_on_a_backlog, prompts)
    assert tokens == [reply.tokens for reply in uncached.ask_all(prompts)]
    assert ["reset_connector=False" in line for line in engine.warnings] == [True]


@pytest.mark.parametrize(("name", "options"), [("sliding_window", {}), ("mamba2", MAMBA2)])
def test_a_prompt_that_vllm_holds_returns_to_the_cache(host, model_named, server, name, options):
    tokens = prompt(0, 1030)
    with host.start(model_named(name), server.url, **options) as engine:
        cold = engine.ask(tokens)
        server.clear()
        assert engine.ask(tokens).cached_tokens == 1024
        refilled = engine.ask_afresh(tokens)
    assert refilled.cached_tokens == 1024
    assert same_output(refilled, cold)


def delay_stores_until(path):
    """As a slow bus would."""
    import threading

    from vllm.distributed.kv_transfer import get_kv_transfer_group

    side = get_kv_transfer_group().worker_side
    start, side.wait_for_save = side.wait_for_save, lambda: None
    threading.Thread(target=lambda: (wait_until(path.exists, 60), start()), daemon=True).start()


def ask_and_then_touch(tokens, path):
    """The file appears once the lookup has gone unanswered for some steps."""
    from vllm import SamplingParams

    from kvshm.connector.vllm.scheduler import loads

    loads.CONSUMER_WAIT_S = 10  # so that a busy machine cannot fail the test
    engine = inside.llm.llm_engine
    engine.add_request("a", {"prompt_token_ids": tokens}, SamplingParams(max_tokens=1))
    outputs = [output for _ in range(50) for output in engine.step()]
    path.touch()
    while engine.has_unfinished_requests():
        outputs += engine.step()
    return outputs[-1].num_cached_tokens


def test_a_consumer_waits_for_what_a_producer_has_just_answered(host, llama, server, tmp_path):
    def start(role):
        return host.start(llama, kv_transfer_config=connector(server.url, role))

    with start("kv_producer") as producer, start("kv_consumer") as consumer:
        producer.ask(prompt(1, 300))
        producer.call(delay_stores_until, tmp_path / "go")
        producer.call(inside.generate, [prompt(0)], max_tokens=1)
        assert consumer.call(ask_and_then_touch, prompt(0), tmp_path / "go") == 768


def start_with_routes(model, options):
    import triton.backends

    # The V2 runner's kernels run in Triton's interpreter. vLLM only looks for the name.
    triton.backends.backends["cpu"] = triton.backends.backends["nvidia"]
    inside.start(model, **options)


def routes(tokens):
    from vllm import SamplingParams

    request = {"prompt_token_ids": tokens}, SamplingParams(temperature=0, max_tokens=2)
    (output,) = inside.llm.generate(*request, use_tqdm=False)
    inside.settle()
    return output.outputs[0].routed_experts.tolist()


@pytest.mark.full
def test_routed_experts_come_back_whole_for_a_prompt_that_only_kvshm_has(
    model_named, server, tmp_path
):
    env = {"VLLM_USE_V2_MODEL_RUNNER": "1", "TRITON_INTERPRET": "1", "IMPORT_AFTER_FORK": "1"}
    options = ENGINE_OPTIONS | {
        "kv_transfer_config": connector(server.url),
        "enable_return_routed_experts": True,
        "dtype": "bfloat16",
        "max_model_len": 512,
        "max_num_seqs": 2,
        "max_num_batched_tokens": 512,
    }
    with Host(tmp_path, env) as host, host.fork() as engine:
        engine.call(start_with_routes, model_named("experts"), options)
        first = engine.call(routes, prompt(0, 300))
        engine.call(inside.reset_prefix_cache)
        assert server.status()["chunks"] == 1
        assert engine.call(routes, prompt(0, 300)) == first
    assert len(first) == 301
    assert ["routed experts" in line for line in engine.warnings] == [True]
