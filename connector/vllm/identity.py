"""All that an engine's KV depends on, besides the request. When in doubt, nothing is shared."""

import dataclasses
import enum
import hashlib
import logging
import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import vllm
import vllm.envs

from kvshm.connector.vllm.fingerprint import File, changed_since, fingerprint, list_files
from kvshm.shm_layout.errors import Error

log = logging.getLogger(__name__)

# By section of vLLM's configuration. A release that lacks a field has it as None.
_FIELDS = {
    "model_config": """dtype quantization quantization_config max_model_len disable_sliding_window
        model_impl model_class_overrides code_revision runner_type convert_type
        override_attention_dtype""",
    "cache_config": """cache_dtype kv_cache_layout kv_cache_dtype_skip_layers sliding_window
        mamba_cache_dtype mamba_ssm_cache_dtype mamba_cache_mode use_replayssm use_kda_recoverssm
        replayssm_buffer_len kv_sharing_fast_prefill swa_bounded_replay prefix_caching_hash_algo""",
    "load_config": "load_format ignore_patterns model_loader_extra_config",
    "parallel_config": """tensor_parallel_size pipeline_parallel_size decode_context_parallel_size
        prefill_context_parallel_size cp_kv_cache_interleave_size worker_cls""",
    "attention_config": "backend backend_per_kind indexer_kv_dtype use_non_causal",
    "speculative_config": "method",
    "lora_config": "lora_dtype target_modules enable_tower_connector_lora enable_embedding_modules",
    "model_config.multimodal_config": """mm_processor_kwargs media_io_kwargs video_pruning_rate
        video_pruning_method mm_hasher_algorithm mm_encoder_attn_dtype mm_device_do_normalize
        mm_encoder_fp8_scale_path""",
}
_VARIABLES = """VLLM_SSM_CONV_STATE_LAYOUT VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT VLLM_MLA_DISABLE
    VLLM_PP_LAYER_PARTITION VLLM_BATCH_INVARIANT"""
# Other loaders take the weights from somewhere besides the model's own files.
_FILE_LOADERS = """auto hf safetensors fastsafetensors instanttensor pt mistral gguf bitsandbytes
    sharded_state runai_streamer runai_streamer_sharded dummy"""
# Where the model came from says nothing about it, and would keep copies of it apart.
_PROVENANCE = {"_name_or_path", "name_or_path", "_commit_hash", "transformers_version"}


def digest(*facts: object) -> bytes:
    return hashlib.sha256(ascii(_plain(facts)).encode()).digest()


def engine_identity(config: Any) -> bytes:
    try:
        weights = _weights(config)
    except (Error, OSError) as error:
        log.warning("kvshm: this engine's entries are its own, and end with it: %s", error)
        weights = secrets.token_hex(16)
    if (
        "xxhash" in config.cache_config.prefix_caching_hash_algo
        and "PYTHONHASHSEED" not in os.environ
    ):
        log.warning(
            "kvshm: vLLM seeds xxhash at random, which rules out hits across restarts and engines; "
            "set PYTHONHASHSEED, or use --prefix-caching-hash-algo sha256"
        )
    settings = {}
    for section, names in _FIELDS.items():
        holder = config
        for step in section.split("."):
            holder = getattr(holder, step, None)
        settings[section] = {name: getattr(holder, name, None) for name in names.split()}
    settings["variables"] = {name: getattr(vllm.envs, name, None) for name in _VARIABLES.split()}
    return digest(vllm.__version__, weights, config.model_config.hf_config.to_dict(), settings)


class _Adapter(NamedTuple):
    files: list[File]
    fingerprint: str
    private: bool  # vLLM may have loaded it from files that were replaced before its first use


class Adapters:
    """Fingerprints LoRA adapters at first use. Workers keep an adapter's weights by its number."""

    def __init__(self, config: Any) -> None:
        self._started_ns = _started_ns(config)
        self._known: dict[int, _Adapter] = {}
        self._uncached: set[int] = set()

    def identify(self, lora: Any) -> str | None:
        """None for an adapter whose weights in the workers cannot be known: it runs uncached."""
        number, path = lora.lora_int_id, Path(os.path.expanduser(lora.lora_path))
        if number in self._uncached:
            return None
        try:
            files = list_files(path)
            if not (known := self._known.get(number)):
                known = self._known[number] = self._first_use(lora.lora_name, path, files)
            if known.files == files and not (known.private and lora.load_inplace):
                return f"{known.fingerprint} {lora.is_3d_lora_weight}"
            reason = "its weights have been replaced; load it under a new name"
        except (OSError, ValueError) as error:
            reason = f"its files cannot be read ({error!r}); use a local folder"
        log.warning("kvshm: the adapter %r runs uncached: %s", lora.lora_name, reason)
        self._uncached.add(number)
        return None

    def _first_use(self, name: str, path: Path, files: list[File]) -> _Adapter:
        found = fingerprint(files)
        if not changed_since(path, self._started_ns):
            return _Adapter(files, found, private=False)
        log.info("kvshm: the adapter %r is newer than this engine, and shares with no other", name)
        return _Adapter(files, secrets.token_hex(16), private=True)


def _weights(config: Any) -> object:
    model, loader = config.model_config, str(config.load_config.load_format)
    if config.weight_transfer_config or config.parallel_config.worker_extension_cls:
        raise Error("weight transfer or a worker extension can update its weights while it runs")
    if model.model_weights or loader not in _FILE_LOADERS.split():
        source = model.model_weights or f"the {loader} loader"
        raise Error(f"weights from {source} cannot be fingerprinted; use a local copy")
    seed = model.seed if loader == "dummy" else None
    if (path := Path(model.model)).exists():
        found = fingerprint(list_files(path))
        # The weights are loaded by now, so the files count only if they are the same ones.
        if changed_since(path, _started_ns(config)):
            raise Error(f"{path} changed while the engine was starting; restart it")
        return found, seed
    commit = getattr(model.revision, "resolved", None)
    if not commit and not model.hf_config_path:  # else the configuration is another repository's
        commit = getattr(model.hf_config, "_commit_hash", None)
    if not commit:
        raise Error(f"the revision of {model.model} is unknown; use a local copy")
    return model.model, commit, seed


def _started_ns(config: Any) -> int:
    """vLLM names an instance by the time at which it was configured, before any weights load."""
    time_ns = config.instance_id.partition("_")[0]  # a data-parallel rank may follow
    return int(time_ns) if time_ns.isdecimal() else 0  # if unknown, every file counts as changed


def _plain(value: Any) -> object:
    """A form whose text is the same in every process."""
    if isinstance(value, enum.Enum):
        return value.name
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
        return type(value).__name__, _plain(fields)
    if isinstance(value, Mapping):
        items = ((str(k), _plain(v)) for k, v in value.items() if k not in _PROVENANCE)
        return sorted(items, key=lambda item: item[0])
    if isinstance(value, set | frozenset):
        return sorted(map(ascii, map(_plain, value)))
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value
