"""Every field of vLLM's requests, in every supported release, by what it does to the KV.

A field that is missing here joins the request's key and its stamp if it is set. If its value is
not plain data, the request runs uncached.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from kvshm.connector.vllm.compat import manifest
from kvshm.connector.vllm.keys.encoding import digest, exact


class Fields(NamedTuple):
    hashed: str = ""  # by vLLM, into the hashes of the request's blocks
    examined: str = ""  # by `unhashed`, eligibility.py or adapters.py
    harmless: str = ""  # bookkeeping, or what happens after the model


# By the name of vLLM's class.
FIELDS = {
    "Request": Fields(
        hashed="""prompt_token_ids prompt_embeds cache_salt all_token_ids _all_token_ids
            output_token_ids _output_token_ids""",
        examined="""prompt_is_token_ids lora_request mm_features kv_transfer_params resumable
            streaming_queue""",
        harmless="""request_id client_index priority sampling_params pooling_params max_tokens
            structured_output_request arrival_time status events stop_reason ec_transfer_params
            _prompt_embeds_per_block_hashes num_prompt_tokens num_output_placeholders
            num_output_placeholder_steps async_tokens_to_discard num_in_flight_tokens
            next_decode_eligible_step last_sched_seq spec_token_ids num_computed_tokens
            trace_headers is_prefill_chunk shared_prefix_boundary num_nans_in_logits num_preemptions
            prefill_stats block_hashes _block_hasher skip_reading_prefix_cache abort_immediately
            kv_cache_report_mode num_stale_output_tokens drop_stale_output session_id kv_hints
            spec_decode_metrics replay_start prefix_cache_hit_limit mrope_position_delta
            aux_objects has_failed_kv_load""",
    ),
    "LoRARequest": Fields(
        hashed="lora_name",
        examined="lora_int_id lora_path is_3d_lora_weight tensorizer_config_dict",
        harmless="base_model_name load_inplace",
    ),
    "MultiModalFeatureSpec": Fields(
        hashed="identifier mm_position",
        examined="mm_hash",
        # The data are what the identifier names.
        harmless="""data modality skip_mm_cache is_metadata_only encoder_input_is_fallback
            shm_encoder_input_source""",
    ),
}
_CLASSIFIED = {kind: frozenset(" ".join(row).split()) for kind, row in FIELDS.items()}


def unhashed(request: manifest.Request) -> bytes:
    """A digest of what else the request's KV may depend on. It is empty for most requests.

    Raises `Error` for an unknown field whose value cannot be compared.
    """
    found = {
        name: exact(value, name)
        for name, value in _unknown(request)
        if not (value is None or (isinstance(value, int | str | list | dict | set) and not value))
    }
    if (mask := request.prompt_is_token_ids) is not None:
        found["embedded_spans"] = _embedded_spans(mask)
    return digest(found) if found else b""


def unclassified() -> list[str]:
    """The fields of the installed vLLM's requests that the table lacks."""
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest
    from vllm.multimodal.inputs import MultiModalFeatureSpec
    from vllm.v1.request import Request

    declared = {
        "Request": list(vars(Request("", [0], SamplingParams(), None))),
        "LoRARequest": list(LoRARequest.__struct_fields__),
        "MultiModalFeatureSpec": [x.name for x in dataclasses.fields(MultiModalFeatureSpec)],
    }
    return [
        f"{kind}.{name}"
        for kind, names in declared.items()
        for name in names
        if name not in _CLASSIFIED[kind]
    ]


def _unknown(request: Any) -> Iterator[tuple[str, Any]]:
    for name in vars(request).keys() - _CLASSIFIED["Request"]:
        yield f"request.{name}", getattr(request, name)
    if lora := request.lora_request:
        for name in set(lora.__struct_fields__) - _CLASSIFIED["LoRARequest"]:
            yield f"lora_request.{name}", getattr(lora, name)
    for number, item in enumerate(request.mm_features):
        for field in dataclasses.fields(item):
            if field.name not in _CLASSIFIED["MultiModalFeatureSpec"]:
                yield f"mm_features.{number}.{field.name}", getattr(item, field.name)


def _embedded_spans(is_token: list[bool]) -> list[tuple[int, int]]:
    """Where a mixed prompt has embeddings. Tokens that a later turn adds leave these alone."""
    spans, start = [], 0
    for are_tokens, run in itertools.groupby(is_token):
        end = start + len(list(run))
        if not are_tokens:
            spans.append((start, end))
        start = end
    return spans
