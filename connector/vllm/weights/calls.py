"""Every method of vLLM's workers, in every supported release, by what it does to the weights.

A method that is missing here may do anything, and so may a function that is sent to the workers.
"""

import enum
import importlib
import inspect
from collections.abc import Mapping, Sequence
from typing import Any


class Effect(enum.Enum):
    HARMLESS = enum.auto()
    LOADS_ADAPTER = enum.auto()
    ANYTHING = enum.auto()
    REPLACES = enum.auto()  # all of the weights, at once
    UPDATES = enum.auto()  # one part of an update, whose end is a call of its own
    ENDS_UPDATE = enum.auto()
    SLEEPS = enum.auto()  # the weights cannot be read until they wake, and come back as they were
    DISCARDS = enum.auto()  # the same, but they come back as anything
    WAKES = enum.auto()


_METHODS = {
    Effect.LOADS_ADAPTER: "add_lora",
    Effect.ANYTHING: "apply_model",
    Effect.REPLACES: "load_model reload_weights reset_weights",
    Effect.UPDATES: "start_weight_update start_draft_weight_update update_weights",
    Effect.ENDS_UPDATE: "finish_weight_update",
    Effect.SLEEPS: "sleep",
    Effect.DISCARDS: "discard",
    Effect.WAKES: "wake_up",
    # Elastic ranks and fault tolerance move experts between ranks, and leave the model as it is.
    Effect.HARMLESS: """
        execute_model sample_tokens take_draft_token_ids execute_dummy_batch probe_forward
        poll_kv_transfers next_kv_transfer_poll_time flush_aux_output synchronize_device
        check_health shutdown profile annotate_profile randomize_dummy_inputs

        init_worker init_device update_environment_variables determine_available_memory
        initialize_from_config compile_or_warm_up_model update_max_model_len update_config

        get_kv_cache_spec get_kv_cache_layer_configs get_cache_block_size_bytes
        get_supported_kv_cache_layouts set_kv_cache_layout set_mamba_block_size extend_kv_cache
        notify_kv_cache_ready set_kv_cache_reclaimable disable_extensible_kv_cache
        extensible_kv_cache_unsupported_reason get_simple_cpu_offload_num_cpu_blocks
        get_kv_connector_handshake_metadata

        get_model get_draft_model get_model_inspection get_supported_tasks vocab_size
        get_compilation_match_table get_encoder_timing_stats compute_weight_checksums
        save_sharded_state save_tensorized_model

        remove_lora list_loras pin_lora
        reset_mm_cache reset_encoder_cache release_late_interaction_query_cache

        init_weight_transfer_engine shutdown_weight_transfer_engine supports_draft_weight_updates
        has_incomplete_weight_update sleep_mode_backend checkpoint_prepare checkpoint_restore
        elastic_ep_execute handle_ft_command""",
}
EFFECTS = {name: effect for effect, names in _METHODS.items() for name in names.split()}
_WORKERS = {
    "vllm.v1.worker.worker_base": "WorkerWrapperBase",
    "vllm.v1.worker.gpu_worker": "Worker",
    "vllm.v1.worker.cpu_worker": "CPUWorker",
}


def effect_of(method: str, arguments: Sequence[Any], options: Mapping[str, Any]) -> Effect:
    """A sleep's effect depends on its level, and that of waking or discarding on their tags."""
    effect = EFFECTS.get(method, Effect.ANYTHING)
    if effect is Effect.SLEEPS:
        level = arguments[0] if arguments else options.get("level", 1)
        return effect if level == 1 else Effect.DISCARDS
    if effect in (Effect.DISCARDS, Effect.WAKES):
        tags = arguments[0] if arguments else options.get("tags")
        return effect if tags is None or "weights" in tags else Effect.HARMLESS
    return effect


def unclassified() -> list[str]:
    """The public methods of the installed vLLM's workers that the table lacks."""
    classes = (getattr(importlib.import_module(path), name) for path, name in _WORKERS.items())
    members = (member for each in classes for member in inspect.getmembers(each, callable))
    return sorted({name for name, _ in members if not name.startswith("_")} - EFFECTS.keys())
