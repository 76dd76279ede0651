"""The parts of the key that need no running engine, from real configurations of each vLLM."""

import json
import os
import shutil
from types import SimpleNamespace

import pytest

from tests.engine.configs import build_config, identify
from tests.engine.harness import Host
from tests.engine.release_0_1_0 import cases as released
from tests.support import releases

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(600)]

ROPE = {"rope_type": "default", "rope_theta": 500.0}
DIFFERENT = {
    "dtype": {"dtype": "float16"},
    "quantization": {"quantization": "fp8"},
    "dummy weights": {"load_format": "dummy"},
    "seed of dummy weights": {"load_format": "dummy", "seed": 1},
    "ignored files": {"ignore_patterns": ["*.bin"]},
    "loader settings": {"model_loader_extra_config": {"pattern": "other-{rank}"}},
    "overrides": {"hf_overrides": {"rms_norm_eps": 0.1}},
    "rope": {"hf_overrides": {"rope_parameters": ROPE}},
    "length": {"max_model_len": 1024},
    "KV dtype": {"kv_cache_dtype": "fp8"},
    "KV format": {"kv_cache_dtype": "fp8_e5m2"},
    "layers left unquantized": {"kv_cache_dtype": "fp8", "kv_cache_dtype_skip_layers": ["0"]},
    "state dtype": {"mamba_cache_dtype": "float32"},
    "SSM dtype": {"mamba_ssm_cache_dtype": "float32"},
    "state layout": {"env": {"VLLM_SSM_CONV_STATE_LAYOUT": "DS"}},
    "shuffled pages": {"env": {"VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT": "1"}},
    "layout": {"then": {"cache_config.kv_cache_layout": "BLHNC"}},
    "backend": {"attention_backend": "FLASH_ATTN"},
    "tensor parallel": {"tensor_parallel_size": 2},
    "pipeline parallel": {"pipeline_parallel_size": 2},
    "pipeline partition": {"pipeline_parallel_size": 2, "env": {"VLLM_PP_LAYER_PARTITION": "2,0"}},
    "decode context parallel": {"then": {"parallel_config.decode_context_parallel_size": 2}},
    "prefill context parallel": {"then": {"parallel_config.prefill_context_parallel_size": 2}},
    "interleave": {"then": {"parallel_config.cp_kv_cache_interleave_size": 4}},
    "speculation": {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
    "LoRA": {"enable_lora": True},
    "LoRA modules": {"enable_lora": True, "lora_target_modules": ["o_proj"]},
    "image processing": {"media": {"mm_processor_kwargs": {"max_pixels": 100}}},
    "other image processing": {"media": {"mm_processor_kwargs": {"max_pixels": 200}}},
    "hash": {"prefix_caching_hash_algo": "sha256_cbor"},
    "release": {"release": "0.33.0"},
    "hub commit": {"commit": "a" * 40},
    "other hub commit": {"commit": "b" * 40},
}
SAME = {
    "name": {"served_model_name": "other"},
    "seed": {"seed": 1},
    "batching": {"max_num_seqs": 3, "max_num_batched_tokens": 512},
    "memory": {"kv_cache_memory_bytes": 1 << 30},
    "prefix caching": {"enable_prefix_caching": False},
    "data parallel": {"data_parallel_size": 2},
    "data-parallel rank": {"suffix": "_dp1"},
    "log file": {"while_starting": "serve.log"},
}
PRIVATE = {
    "changed while the engine was starting": {"while_starting": "model.safetensors"},
    "changed while": {"while_starting": "model.safetensors", "suffix": "_dp1"},
    "weight transfer": {"weight_transfer_config": {"backend": "nccl"}},
    "worker extension": {"worker_extension_cls": "trainer.Extension"},
    "the tensorizer loader": {"then": {"load_config.load_format": "tensorizer"}},
    "s3://bucket/model": {"then": {"model_config.model_weights": "s3://bucket/model"}},
    "revision of org/model is unknown": {"then": {"model_config.model": "org/model"}},
}


def release():
    import vllm

    return vllm.__version__


@pytest.fixture(scope="module", params=["0.32", "0.35"])
def processes(request, host, other_host, tmp_path_factory):
    """Two processes of a release. On 0.32 they share nothing, not even Python's hash seed."""
    if request.param == "0.32":
        with host.fork() as one, other_host.fork() as two:
            yield one, two
        return
    with (
        Host(tmp_path_factory.mktemp("host"), releases.environment(request.param)) as newest,
        newest.fork() as one,
        newest.fork() as two,
    ):
        assert one.call(release).startswith("0.35")
        yield one, two


@pytest.fixture
def copy(llama, tmp_path):
    return str(shutil.copytree(llama, tmp_path / "copy"))


def test_each_part_of_the_key_gives_another_identity_that_a_second_process_repeats(
    processes, llama
):
    cases = {"default": {}} | DIFFERENT
    first, second = (
        {name: process.call(identify, llama, **case) for name, case in cases.items()}
        for process in processes
    )
    assert first == second
    names_by_identity = {}
    for name, found in first.items():
        assert not found.warnings, name
        assert names_by_identity.setdefault(found.identity, name) == name


def test_the_identities_of_release_0_1_0_stand(processes):
    one, _ = processes
    golden = json.loads((released.FOLDER / "identities.json").read_text())[one.call(release)[:4]]
    found = {
        name: one.call(identify, released.CONFIGURED_MODEL, **case).identity.hex()
        for name, case in released.CONFIGURATIONS.items()
    }
    assert found == golden


@pytest.mark.parametrize("case", SAME)
def test_what_kv_does_not_depend_on_leaves_the_identity_alone(processes, llama, copy, case):
    one, two = processes
    assert one.call(identify, copy, **SAME[case]) == two.call(identify, llama)


@pytest.mark.parametrize("reason", PRIVATE)
def test_weights_that_cannot_be_known_are_shared_with_no_other_engine(processes, copy, reason):
    one, two = (process.call(identify, copy, **PRIVATE[reason]) for process in processes)
    assert one.identity != two.identity
    (line,) = one.warnings
    assert reason in line


def test_a_hash_seeded_at_random_is_reported(processes, llama):
    def warnings(**options):
        found = processes[0].call(identify, llama, prefix_caching_hash_algo="xxhash", **options)
        return found.warnings

    if "PYTHONHASHSEED" not in os.environ:
        assert "rules out hits across restarts" in warnings()[0]
    assert not warnings(env={"PYTHONHASHSEED": "0"})


def identify_adapters(model, folder):
    import time

    from vllm.lora.request import LoRARequest

    from kvshm.connector.vllm.identity import Adapters
    from tests.engine.models import write_adapter

    old = write_adapter(folder / "old")
    config = build_config(model)
    time.sleep(0.02)
    new = write_adapter(folder / "new")
    engines = Adapters(config), Adapters(config)

    def in_both(*arguments, **options):
        return [engine.identify(LoRARequest(*arguments, **options)) for engine in engines]

    return SimpleNamespace(
        old=in_both("old", 1, old),
        fused=in_both("old", 1, old, is_3d_lora_weight=True),
        new=in_both("new", 2, new),
        reloaded=in_both("new", 2, new, load_inplace=True),
        number_reused=in_both("new", 1, new),
        unreadable=[
            in_both("x", 3 + n, path) for n, path in enumerate(["org/x", "\0", "~nobody-/x"])
        ],
    )


def test_an_adapter_is_shared_only_if_its_weights_are_certain(processes, llama, tmp_path):
    found = processes[0].call(identify_adapters, llama, tmp_path)
    assert found.old[0] == found.old[1]
    assert len({None, found.old[0], found.fused[0], *found.new}) == 5
    assert found.reloaded == found.number_reused == [None, None]
    assert found.unreadable == [[None, None]] * 3
