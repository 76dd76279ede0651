"""The parts of the key that need no running engine, from real configurations of each vLLM."""

import json
import os
import platform
import shutil
import time
from types import SimpleNamespace

import pytest

from kvshm.connector.vllm.keys import fields
from kvshm.connector.vllm.keys.field_table import (
    DRAFT_VARIABLES,
    SECTIONS,
    VARIABLES,
    VARIABLES_IF_NOT,
)
from kvshm.shm_layout.errors import Error
from tests.engine.configs import build_config, declared_fields, identify
from tests.engine.harness import Host
from tests.engine.release_0_1_0 import cases as released
from tests.engine.release_0_2_0 import cases as released_0_2_0
from tests.engine.release_0_2_0 import weightless
from tests.support import releases

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(600)]

ROPE = {"rope_type": "default", "rope_theta": 500.0}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 500.0,
    "factor": 2.0,
    "original_max_position_embeddings": 2048,
    "short_factor": [1.0] * 32,
    "long_factor": [2.0] * 32,
}
LOOP = []
LOOP.append(LOOP)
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
    "release": {"release": "0.99.0"},
    "hub commit": {"commit": "a" * 40},
    "other hub commit": {"commit": "b" * 40},
    "commit by name": {
        "then": {"model_config.model": "org/model", "model_config.revision": "c" * 40}
    },
    "additional": {"additional_config": {"scale": 1}},
    "other additional": {"additional_config": {"scale": {"name_or_path": "a", 1: {"x", "y"}}}},
    "third additional": {"additional_config": {"scale": {"name_or_path": "b", 1: {"x", "y"}}}},
    "simulated routing": {"env": {"VLLM_MOE_ROUTING_SIMULATION_STRATEGY": "uniform_random"}},
    "video decoder": {"env": {"VLLM_VIDEO_LOADER_BACKEND": "opencv_dynamic"}},
    "unknown field": {"unknown": ("", 2, {"default": 1})},
    "unknown field, otherwise": {"unknown": ("", {"a", "b", "c"}, {"default": 1})},
    "unknown field turned off": {"unknown": ("cache_config", False, {"default": True})},
    "unknown field, nested": {"unknown": ("compilation_config.pass_config", 2, {"default": 1})},
    "unknown default": {"unknown": ("model_config", 1, {"default_factory": int})},
}
SINCE = {"layout": "0.29"}
SAME = {
    "name": {"served_model_name": "other"},
    "seed": {"seed": 1},
    "batching": {"max_num_seqs": 3, "max_num_batched_tokens": 512},
    "memory": {"kv_cache_memory_bytes": 1 << 30},
    "prefix caching": {"enable_prefix_caching": False},
    "data parallel": {"data_parallel_size": 2},
    "data-parallel rank": {"suffix": "_dp1"},
    "log file": {"while_starting": "serve.log"},
    "kernels": {"additional_config": {"gdn_prefill_backend": "triton"}, "moe_backend": "triton"},
    "compilation": {"enforce_eager": False},
    "sampling": {"override_generation_config": {"temperature": 0.5}},
    "fitted length": {"max_model_len": -1, "then": {"model_config.max_model_len": 2048}},
    "unknown field at its default": {"unknown": ("cache_config", 1, {"default": 1})},
    "unknown empty list": {"unknown": ("", [], {"default_factory": list})},
}
BY_CONTENT = {
    "changed while the engine was starting": {"while_starting": "model.safetensors"},
    "changed while": {"while_starting": "model.safetensors", "suffix": "_dp1"},
    "weight transfer": {"weight_transfer_config": {"backend": "nccl"}},
    "worker extension": {"worker_extension_cls": "trainer.Extension"},
    "the tensorizer loader": {"then": {"load_config.load_format": "tensorizer"}},
    "s3://bucket/model": {"then": {"model_config.model_weights": "s3://bucket/model"}},
    "revision of org/model is unknown": {"then": {"model_config.model": "org/model"}},
    "elastic": {"load_format": "dummy", "then": {"parallel_config.enable_elastic_ep": True}},
}
PRIVATE = {
    "novel holds a SimpleNamespace": {"unknown": ("", [SimpleNamespace()], {"default": None})},
    "RecursionError": {"unknown": ("", LOOP, {"default": None})},
}
UNCACHED = {
    "no causal KV": {"then": {"attention_config.use_non_causal": True}},
    "no causal KV cache": {"media": {"mm_encoder_only": True}},
    "pooling needs every token": {"runner": "pooling", "pooler_config": {"pooling_type": "MEAN"}},
    "scheduler of its own": {
        "tensor_parallel_size": 2,
        "then": {"parallel_config.distributed_executor_backend": "external_launcher"},
    },
}


def version():
    import vllm

    return vllm.__version__


@pytest.fixture(scope="module", params=releases.params())
def release(request):
    return request.param


@pytest.fixture(scope="module")
def release_hosts(release, hosts, tmp_path_factory):
    """On 0.32 the two share nothing, not even Python's hash seed. Elsewhere they are one."""
    if release == releases.INSTALLED:
        yield hosts
        return
    with Host(tmp_path_factory.mktemp("host"), releases.sharing_environment(release)) as own:
        assert own.run(version).startswith(release)
        yield own, own


@pytest.fixture(scope="module")
def processes(release_hosts):
    with release_hosts[0].fork() as one, release_hosts[1].fork() as two:
        yield one, two


@pytest.fixture
def copy(llama, tmp_path):
    return str(shutil.copytree(llama, tmp_path / "copy"))


def test_every_field_is_classified(processes):
    unclassified, unopened = [], []
    for path, declared in processes[0].call(declared_fields).items():
        unclassified += [(path, name) for name in declared.keys() - fields.classified(path)]
        harmless = fields.names(SECTIONS[path], "harmless")
        unopened += [(path, name) for name in harmless if declared.get(name)]
    assert not unclassified, "add these to connector/vllm/keys/field_table.py"
    assert not unopened, "these hold sections, which need rows of their own"


def names_in_release(model):
    import vllm.envs

    found = {(path, name) for path, names in declared_fields().items() for name in names}
    found |= {("model_config", name) for name in vars(build_config(model).model_config)}
    return found | {("variables", name) for name in vllm.envs.environment_variables}


@pytest.mark.full
def test_the_table_names_each_field_once_and_none_that_no_release_has(llama, tmp_path):
    existing = set()
    for release in releases.RELEASES:
        with Host(tmp_path / release, releases.environment(release)) as host:
            existing |= host.run(names_in_release, llama)
    variables = *VARIABLES.split(), *DRAFT_VARIABLES.split(), *VARIABLES_IF_NOT
    listed = [("variables", name) for name in variables]
    for path, row in SECTIONS.items():
        if path != "additional_config":  # whose entries no class declares
            listed += [(path, name) for name in fields.names(row, *row._fields)]
    assert len(set(listed)) == len(listed)
    assert not set(listed) - existing


def test_each_part_of_the_key_gives_another_identity_that_a_second_process_repeats(
    release, processes, llama
):
    cases = {name: case for name, case in DIFFERENT.items() if release >= SINCE.get(name, "")}
    cases["default"] = {}
    first, second = (
        {name: process.call(identify, llama, **case) for name, case in cases.items()}
        for process in processes
    )
    assert first == second
    names_by_identity = {}
    for name, found in first.items():
        assert not found.warnings, name
        assert names_by_identity.setdefault(found.identity, name) == name


def test_the_identities_of_release_0_1_0_stand(release, processes):
    one, _ = processes
    golden = json.loads((released.FOLDER / "identities.json").read_text()).get(release)
    if not golden:
        pytest.skip("kvshm 0.1.0 refused this release")
    found = {
        name: one.call(identify, released.CONFIGURED_MODEL, **case).identity.hex()
        for name, case in released.CONFIGURATIONS.items()
    }
    assert found == golden


def pinned_by_0_2_0(path, release):
    if release > "0.35":
        pytest.skip("kvshm 0.2.0 refused this release")
    return json.loads(path.read_text())[release]


def test_the_identities_of_release_0_2_0_stand(release, processes):
    golden = pinned_by_0_2_0(released_0_2_0.IDENTITIES, release)
    assert released_0_2_0.identities(processes[0], release) == golden


@pytest.mark.skipif(platform.machine() != "x86_64", reason="a key names the processor")
def test_the_keys_of_release_0_2_0_stand(release, release_hosts, tmp_path):
    golden = pinned_by_0_2_0(released_0_2_0.KEYS, release)
    assert weightless.stored_objects(release_hosts[0], release, tmp_path) == golden


@pytest.mark.parametrize("case", SAME)
def test_what_kv_does_not_depend_on_leaves_the_identity_alone(processes, llama, copy, case):
    one, two = processes
    assert one.call(identify, copy, **SAME[case]) == two.call(identify, llama)


@pytest.mark.parametrize("case", BY_CONTENT)
def test_weights_that_files_cannot_tell_are_known_by_their_content(processes, llama, copy, case):
    found = processes[0].call(identify, copy, **BY_CONTENT[case])
    told = processes[1].call(identify, llama, weights="content")
    assert found.by_content and not found.warnings
    assert (found == told) == (case != "worker extension")


def test_the_identity_by_content_has_all_but_the_weights_files_and_loader(processes, llama, copy):
    def found(model=llama, **options):
        return processes[0].call(identify, model, weights="content", **options).identity

    assert found() == found(copy, load_format="dummy", ignore_patterns=["*.bin"])
    identities = {found(), found(dtype="float16"), found(hf_overrides={"rms_norm_eps": 0.1})}
    for name in "modeling.py", "preprocessor_config.json":
        with open(f"{copy}/{name}", "w") as file:
            file.write("{}")
        time.sleep(0.02)
        identities.add(found(copy))
    assert len(identities) == 5
    (line,) = processes[0].call(identify, copy, while_starting="modeling.py").warnings
    assert "changed while it was starting" in line


@pytest.mark.parametrize("reason", PRIVATE)
def test_settings_that_cannot_be_known_are_shared_with_no_other_engine(processes, copy, reason):
    one, two = (process.call(identify, copy, **PRIVATE[reason]) for process in processes)
    assert one.identity != two.identity
    (line,) = one.warnings
    assert reason in line


@pytest.mark.parametrize(
    ("overrides", "built", "same_kv", "other_kv"),
    [
        pytest.param({"rope_parameters": LONG_ROPE}, 4096, 3000, 2048, id="long rope"),
        pytest.param(
            {"model_type": "llama4_text", "max_position_embeddings": 1 << 16},
            *(1 << 16, 40000, 32768),
            id="Llama 4",
        ),
    ],
)
def test_a_fitted_length_does_not_hide_how_the_model_was_built(
    processes, llama, overrides, built, same_kv, other_kv
):
    def agrees_with_a_given_length(tokens):
        given, fitted = (
            processes[0].call(identify, llama, hf_overrides=overrides, **options)
            for options in (
                {"max_model_len": tokens},
                {"max_model_len": -1, "then": {"model_config.max_model_len": tokens}},
            )
        )
        assert not given.warnings + fitted.warnings
        return given == fitted

    assert list(map(agrees_with_a_given_length, (built, same_kv, other_kv))) == [True, True, False]


def test_the_temperature_tuning_of_llama_4_is_in_the_key(processes, llama, tmp_path):
    (tmp_path / "generation_config.json").write_text('{"attn_temperature_tuning": true}')
    plain, overridden, from_folder = (
        processes[0].call(identify, llama, hf_overrides={"model_type": "llama4_text"}, **options)
        for options in (
            {},
            {"override_generation_config": {"attn_temperature_tuning": True}},
            {"generation_config": str(tmp_path)},
        )
    )
    assert plain != overridden == from_folder


@pytest.mark.parametrize("method", ["draft_model", "eagle"])
def test_a_drafts_weights_and_settings_are_in_the_key(processes, llama, copy, method):
    def found(process, model=copy, then=(), **settings):
        draft = {"method": method, "model": model, "num_speculative_tokens": 2} | settings
        return process.call(identify, llama, speculative_config=draft, then=then)

    one, two = processes
    first = found(one)
    assert first == found(two, llama, draft_sample_method="probabilistic")
    others = [
        found(one, num_speculative_tokens=3),
        found(one, kv_cache_dtype="fp8"),
        found(one, quantization="fp8"),
        found(one, draft_load_config={"load_format": "dummy"}),
        found(one, then={"speculative_config.draft_model_config.hf_config.hidden_size": 1}),
    ]
    with open(f"{copy}/model.safetensors", "r+b") as weights:
        weights.seek(-4, os.SEEK_END)
        weights.write(b"else")
    time.sleep(0.02)
    others.append(found(one))
    assert len({x.identity for x in [first, *others]}) == 7
    assert not any(x.warnings for x in [first, *others])
    assert found(one, then={"speculative_config.draft_model_config.model": "org/x"}).by_content


def refusal(model, pooler_config=None, **arguments):
    from vllm.config import PoolerConfig

    from kvshm.connector.vllm.model.features import check_features

    pooler = pooler_config and PoolerConfig(**pooler_config)
    try:
        check_features(build_config(model, pooler_config=pooler, **arguments))
    except Error as error:
        return str(error)
    return None


def test_configurations_that_must_run_uncached_are_refused_with_the_reason(
    release, processes, llama
):
    cases = dict(UNCACHED)
    if release < "0.28":
        cases["--calculate-kv-scales"] = {"kv_cache_dtype": "fp8", "calculate_kv_scales": True}
    if release >= "0.30":
        cases["HiSparse"] = {"then": {"attention_config.hisparse_config": SimpleNamespace()}}
    assert processes[0].call(refusal, llama) is None
    for reason, case in cases.items():
        assert reason in processes[0].call(refusal, llama, **case)


def seed_and_warnings(model, algorithm, variables):
    """Whether vLLM really draws its seed at random, and what kvshm says."""
    from unittest.mock import patch

    from vllm.utils.hashing import get_hash_fn_by_name
    from vllm.v1.core import kv_cache_utils

    with patch.dict(os.environ):
        os.environ.pop("PYTHONHASHSEED", None)
        os.environ.update(variables)
        seeds = set()
        for _ in range(2):
            kv_cache_utils.init_none_hash(get_hash_fn_by_name(algorithm))
            seeds.add(kv_cache_utils.NONE_HASH)
        return len(seeds) > 1, identify(model, prefix_caching_hash_algo=algorithm).warnings


@pytest.mark.parametrize("algorithm", ["sha256", "xxhash"])
def test_a_hash_seeded_at_random_is_reported(release, processes, llama, algorithm):
    random, warnings = processes[0].call(seed_and_warnings, llama, algorithm, {})
    assert random == (algorithm == "xxhash" or release < "0.29")
    assert ["set PYTHONHASHSEED" in line for line in warnings] == [True] * random
    fixed = processes[0].call(seed_and_warnings, llama, algorithm, {"PYTHONHASHSEED": "0"})
    assert fixed == (False, [])


def identify_adapters(model, folder):
    from vllm.lora.request import LoRARequest

    from kvshm.connector.vllm.keys.adapters import Adapters
    from tests.engine.models import write_adapter

    old = write_adapter(folder / "old")
    config = build_config(model)
    time.sleep(0.02)
    new = write_adapter(folder / "new", seed=1)
    engines = Adapters(config), Adapters(config)

    def in_both(*arguments, **options):
        return [engine.identify(LoRARequest(*arguments, **options)) for engine in engines]

    return SimpleNamespace(
        old=in_both("old", 1, old),
        fused=in_both("old", 9, old, is_3d_lora_weight=True),
        new=in_both("new", 2, new),
        reloaded=in_both("new", 2, new, load_inplace=True),
        number_reused=in_both("new", 1, new),
        unreadable=[
            in_both("x", 3 + n, path) for n, path in enumerate(["org/x", "\0", "~nobody-/x"])
        ],
    )


def test_an_adapter_is_shared_only_if_its_weights_are_certain(processes, llama, tmp_path):
    found = processes[0].call(identify_adapters, llama, tmp_path)
    assert found.old[0] == found.old[1] and found.new[0] == found.new[1]
    assert len({found.old[0].key, found.fused[0].key, found.new[0].key}) == 3
    assert found.reloaded == found.new
    assert found.number_reused == [None, None]
    assert found.unreadable == [[None, None]] * 3


def identify_by_number(model, adapter, numbers, **options):
    from vllm.lora.request import LoRARequest

    from kvshm.connector.vllm.keys.adapters import Adapters

    adapters = Adapters(build_config(model, enable_lora=True, **options))
    return [adapters.identify(LoRARequest("a", number, adapter)) for number in numbers]


ADAPTER = str(released.FOLDER / "models" / "adapter")


def test_how_experts_adapters_are_loaded_keys_the_adapter_and_not_the_model(processes, llama):
    cases = {}, {"enable_mixed_moe_lora_format": True}, {"enable_moe_shared_loras": True}
    one, _ = processes
    assert len({one.call(identify_by_number, llama, ADAPTER, [1], **x)[0] for x in cases}) == 3
    assert len({one.call(identify, llama, enable_lora=True, **x).identity for x in cases}) == 1
