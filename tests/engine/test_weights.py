"""Real engines that are known by the weights in their memory, and trainers that change those."""

import dataclasses
import shutil
from pathlib import Path

import pytest

from tests.engine import inside
from tests.engine.harness import ENGINE_OPTIONS, connector, prompt, same_output
from tests.engine.models import LORA, write_adapter, write_model, write_vision_model
from tests.engine.test_models import ALIGNED, MAMBA2

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

OPTIONS = {  # for each of the tiny models
    **{name: {} for name in ("llama", "sliding_window", "one_kv_head", "window_only")},
    **{name: {"dtype": "bfloat16"} for name in ("experts", "mla")},
    "gated_deltanet": ALIGNED | {"dtype": "bfloat16"},
    "mamba2": MAMBA2,
}
NOWHERE = "tcp://127.0.0.1:1"  # for engines that only digest


def by_content(url):
    return {"kv_transfer_config": connector(url, weights="content")}


# The digest


def digest_now():
    """Each rank's report, after a look at its weights."""
    return inside.llm.collective_rpc(_look)


def _look(worker):
    from kvshm.connector.vllm.compat.wrapping import ours_in_worker

    (ours,) = ours_in_worker()
    return dataclasses.replace(ours.take_news().weights.popitem()[1], updates=0, is_original=True)


def digests_after_edits():
    """Edit each tensor of the checkpoint in turn, reload, and return each edit's digest."""
    import torch
    from safetensors.torch import load_file

    llm = inside.llm
    tensors = load_file(Path(llm.model_config.model, "model.safetensors"))

    def digest_with(edited):
        weights = [(name, tensor.clone()) for name, tensor in (tensors | edited).items()]
        llm.collective_rpc("reload_weights", kwargs={"weights_iterator": iter(weights)})
        (report,) = digest_now()
        assert not report.gap
        return report.digest

    found = {"none": digest_with({})}
    for number, (name, tensor) in enumerate(tensors.items()):
        flipped = tensor.clone()
        # In the mantissa, but high enough to outlast a cast to bfloat16.
        flipped.view(-1).view(torch.int32)[number % tensor.numel()] ^= 1 << 18
        found[name] = digest_with({name: flipped})
    name = next(name for name in tensors if name.endswith("o_proj.weight"))
    found["rows"] = digest_with({name: tensors[name][[1, 0, *range(2, len(tensors[name]))]]})
    swapped = {
        name: tensors[other]
        for name in tensors
        for one, two in [(".0.", ".1."), (".1.", ".0.")]
        if f".layers{one}" in name and (other := name.replace(one, two, 1)) in tensors
    }
    found["layers"] = digest_with(swapped)
    assert digest_with({}) == found["none"]
    return found


def repack(model, folder):
    """The same weights in a file of another kind."""
    import torch
    from safetensors.torch import load_file

    shutil.copytree(model, folder)
    torch.save(load_file(folder / "model.safetensors"), folder / "model.pt")
    (folder / "model.safetensors").unlink()
    return str(folder)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name == "llama" else pytest.mark.full) for name in OPTIONS],
)
def test_the_digest_is_of_every_weight_and_of_nothing_else(
    host, other_host, model_named, tmp_path, name
):
    model, options = model_named(name), OPTIONS[name] | by_content(NOWHERE)
    with host.start(model, **options) as engine:
        (first,) = engine.call(digest_now)
        engine.call(inside.generate, [prompt(0, 40)], max_tokens=2)
        engine.call(digest_now)  # whose end has the rank digest again
        assert engine.call(digest_now) == [first] and first.digest and not first.gap
        edited = engine.call(digests_after_edits)
    if name not in ("experts", "gated_deltanet"):  # vLLM's CPU build reloads experts unpacked
        assert edited["none"] == first.digest
    assert len(set(edited.values())) == len(edited)
    copy = host.run(repack, model, tmp_path / "copy")
    with other_host.start(copy, load_format="pt", **options) as engine:
        assert engine.call(digest_now) == [first]


@pytest.mark.full
@pytest.mark.parametrize("case", ["dummy", "vision", "adapters", "pipeline"])
def test_other_engines_get_the_same_whole_digest_at_each_start(hosts, llama, tmp_path, case):
    model = hosts[0].run(write_vision_model, tmp_path) if case == "vision" else llama
    options = (
        by_content(NOWHERE)
        | {
            "dummy": {"load_format": "dummy"},
            "vision": {"skip_tokenizer_init": False},
            "adapters": LORA,
            "pipeline": {"pipeline_parallel_size": 2},
        }[case]
    )
    found = []
    for host in hosts:
        with host.start(model, **options) as engine:
            found.append(engine.call(digest_now))
    assert found[0] == found[1]
    assert all(report.digest and not report.gap for report in found[0])


@pytest.mark.full
def test_a_drafters_weights_are_in_the_digest(host, llama, tmp_path):
    other = host.run(write_model, "llama", tmp_path / "other", seed=1)
    found = []
    for number, source in enumerate([llama, llama, other]):
        draft = {"method": "draft_model", "num_speculative_tokens": 2}
        draft["model"] = str(shutil.copytree(source, tmp_path / str(number)))
        with host.start(llama, speculative_config=draft, **by_content(NOWHERE)) as engine:
            found += engine.call(digest_now)
    assert found[0] == found[1] != found[2] and not found[0].gap


def test_a_copy_under_another_name_hits_with_its_first_request(
    host, other_host, llama, uncached, server, tmp_path
):
    with host.start(llama, **by_content(server.url)) as engine:
        engine.ask(prompt(0))
    copy = host.run(repack, llama, tmp_path / "copy")
    with other_host.start(copy, **by_content(server.url)) as engine:
        reply = engine.ask(prompt(0))
        assert all(engine.call(traces_of_kvshm))
    assert reply.cached_tokens == 768 and same_output(reply, uncached.ask(prompt(0)))
    assert not engine.warnings


def traces_of_kvshm():
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod
    from vllm.model_executor.model_loader import utils

    executor = inside.core().model_executor
    methods = (
        utils.record_metadata_for_reloading,
        UnquantizedLinearMethod.process_weights_after_loading,
        executor.driver_worker.reload_weights,
    )
    is_wrapped = [hasattr(method, "kvshm_wrappers") for method in methods]
    return [*is_wrapped, "collective_rpc" in vars(executor)]


def test_nothing_follows_the_weights_of_an_engine_without_kvshm(uncached):
    assert not any(uncached.call(traces_of_kvshm))


# Calls


def count_parameters():
    return inside.llm.apply_model(lambda model: len(list(model.parameters())))


def scale_a_norm():
    inside.llm.apply_model(lambda model: model.model.layers[0].input_layernorm.weight.data.mul_(2))


def repack_a_layer_directly():
    import torch
    from vllm.model_executor.layers.utils import dispatch_cpu_unquantized_gemm

    def edit(model):
        layer = model.model.layers[0].self_attn.o_proj
        layer.weight = torch.nn.Parameter(torch.eye(128), requires_grad=False)
        dispatch_cpu_unquantized_gemm(layer, remove_weight=True)

    inside.llm.apply_model(edit)


@pytest.mark.parametrize("weights", ["files", pytest.param("content", marks=pytest.mark.full)])
@pytest.mark.parametrize(
    "change", [scale_a_norm, pytest.param(repack_a_layer_directly, marks=pytest.mark.full)]
)
def test_a_sent_function_costs_the_entries_only_if_it_changes_a_weight(
    host, llama, server, weights, change
):
    with host.start(llama, kv_transfer_config=connector(server.url, weights=weights)) as engine:
        before = engine.ask(prompt(0))
        engine.call(count_parameters)
        assert engine.ask_afresh(prompt(0)).cached_tokens == 768
        engine.call(change)
        after, again = engine.ask_afresh(prompt(0)), engine.ask_afresh(prompt(0))
    assert (after.cached_tokens, again.cached_tokens) == (0, 768)
    assert same_output(after, again) and not same_output(after, before)
    is_whole = weights == "content" and change is scale_a_norm
    assert ["unseen" in line for line in engine.warnings] == [True] * (not is_whole)


def swap_while_a_request_waits(tokens, old, new):
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    engine = inside.llm.llm_engine
    request = {"prompt_token_ids": tokens}
    engine.add_request("a", request, SamplingParams(max_tokens=2), lora_request=LoRARequest(**old))
    assert engine.add_lora(LoRARequest(**new, load_inplace=True))
    while engine.has_unfinished_requests():
        engine.step()
    inside.settle()


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.full)])
def test_a_request_whose_adapter_is_swapped_in_place_stores_nothing(
    host, llama, server, tmp_path, ranks
):
    old, new = (
        {"lora_name": "tuned", "lora_int_id": 1, "lora_path": path}
        for seed in (1, 2)
        for path in [host.run(write_adapter, tmp_path / str(seed), seed)]
    )
    with host.start(llama, server.url, tensor_parallel_size=ranks, **LORA) as engine:
        engine.ask(prompt(0, 600), lora=old)
        assert server.status()["chunks"] == 2
        engine.call(swap_while_a_request_waits, prompt(1, 600), old, new)
    assert server.status()["chunks"] == 2
    assert ["replaced" in line for line in engine.warnings] == [True]


# Trainers


def start_with_transfer(model, **options):
    """vLLM's own transfers need GPUs. This one has their steps, and reads each part from a file."""
    import torch
    from safetensors.torch import load_file
    from vllm.distributed.weight_transfer import WeightTransferEngineFactory, base
    from vllm.model_executor.model_loader import reload

    @dataclasses.dataclass
    class Part(base.WeightTransferUpdateInfo):
        path: str
        first: int

    class FileTransfer(base.WeightTransferEngine):
        init_info_cls, update_info_cls = base.WeightTransferInitInfo, Part
        init_transfer_engine = shutdown = lambda *_: None

        def start_weight_update(self):
            reload.initialize_layerwise_reload(self.model)

        def receive_weights(self, part):
            self.model.load_weights(list(load_file(part.path).items())[part.first :: 2])

        def finish_weight_update(self):
            reload.finalize_layerwise_reload(self.model, self.model_config)

    torch.accelerator.synchronize = lambda *_: None  # it raises where there is no accelerator
    WeightTransferEngineFactory.register_engine("files", FileTransfer)
    inside.start(model, **ENGINE_OPTIONS | options, weight_transfer_config={"backend": "files"})


def roll_out_by_reload(path):
    """The recipe of docs/vllm.md."""
    llm = inside.llm
    llm.sleep(level=2)
    llm.wake_up(tags=["weights"])
    llm.collective_rpc("reload_weights", kwargs={"weights_path": path})
    llm.wake_up(tags=["kv_cache"])
    llm.reset_prefix_cache(reset_connector=True)


def roll_out_by_transfer(path):
    llm = inside.llm
    llm.sleep(level=1)
    llm.wake_up(tags=["weights"])
    llm.collective_rpc("start_weight_update")
    for first in 0, 1:
        part = {"path": f"{path}/model.safetensors", "first": first}
        llm.collective_rpc("update_weights", kwargs={"update_info": part})
    llm.collective_rpc("finish_weight_update")
    llm.wake_up(tags=["kv_cache"])
    llm.reset_prefix_cache(reset_connector=True)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.full)])
def test_two_engines_share_each_of_three_updates_and_never_an_earlier_one(
    host, other_host, llama, server, tmp_path, ranks
):
    """One is known by its files at first and reloads. The other takes vLLM's weight transfer."""
    options = {"tensor_parallel_size": ranks, "kv_transfer_config": connector(server.url)}
    prompts = [prompt(0), prompt(1)]
    with host.start(llama, **options) as one, other_host.fork() as two:
        two.call(start_with_transfer, llama, **options)
        one.ask_all(prompts)
        two.ask_all(prompts)
        for seed in 1, 2, 3:
            path = host.run(write_model, "llama", tmp_path / str(seed), seed=seed)
            one.call(roll_out_by_reload, path)
            two.call(roll_out_by_transfer, path)
            cold = one.ask(prompts[0]), two.ask(prompts[1])
            warm = two.ask(prompts[0]), one.ask(prompts[1])
            with host.start(path) as plain:
                expected = plain.ask_all(prompts)
            assert [reply.cached_tokens for reply in cold + warm] == [0, 0, 768, 768]
            assert all(map(same_output, cold + warm, expected * 2))
