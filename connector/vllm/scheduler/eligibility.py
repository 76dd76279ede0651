"""Which requests may load, how far they may store, and whose hashes other engines can trust."""

import logging
import re
import sys

import vllm.envs

from kvshm.connector.vllm.compat import manifest, probes
from kvshm.connector.vllm.keys import request_fields
from kvshm.connector.vllm.keys.adapters import Adapters
from kvshm.connector.vllm.scheduler.request import RequestState
from kvshm.connector.vllm.settings import RequestOptions
from kvshm.shm_layout.errors import Error
from kvshm.transport.protocol.messages import Retention

log = logging.getLogger(__name__)

_DIGEST = re.compile(r"(content:)?([0-9a-f]{64}){1,2}")


class Eligibility:
    """Applies the engine's role and each request's own options."""

    def __init__(self, config: manifest.Config) -> None:
        self._config, self.adapters = config, Adapters(config)
        role = config.kv_transfer_config.kv_role
        self._loads, self._stores = role != "kv_producer", role != "kv_consumer"
        self.trusts_media_ids = True  # while a client's ids get a mark that no other engine has
        self.limit = ""  # why the engine does less than its role asks
        if self._loads and probes.needs_routes_of_a_hit(config):
            self._loads = False
            limit = (
                "stores but loads nothing, since a hit has no routed experts to return; "
                "drop --enable-return-routed-experts, or use vLLM 0.33 or later"
            )
            self.limit = f"it {limit}"
            log.warning("kvshm: this engine %s", limit)

    def state_of(self, request: manifest.Request) -> RequestState:
        """Decide what a new request may do. An early return leaves it uncached."""
        config, state = self._config, RequestState(request)
        if request.lora_request:
            state.adapter = self.adapters.identify(request.lora_request)
        if _shifts_positions(config, request) or (request.lora_request and not state.adapter):
            state.run_uncached("positions" if _shifts_positions(config, request) else "adapter")
            return state
        try:
            state.unhashed = request_fields.unhashed(request)
        except Error as error:
            log.warning("kvshm: request %r runs uncached: %s", request.request_id, error)
            state.run_uncached("untested")
            return state
        if request.resumable:
            # New input replaces its last sampled token, whose hash vLLM keeps before 0.32.
            state.hashed_tokens, state.uncached_reason = request.num_prompt_tokens, "streaming"
            return state
        if request.mm_features and _names_media_by_counter(config):
            state.uncached_reason = "media"
            return state
        try:
            options = RequestOptions.parse(request.kv_transfer_params)
        except (Error, AttributeError) as error:
            log.warning("kvshm: request %r runs uncached: %s", request.request_id, error)
            state.uncached_reason = "bad_option"
            return state
        state.tags = options.tags
        state.is_private = not all(
            self.trusts_media_ids and _is_named_by_content(config, item)
            for item in request.mm_features
        )
        state.may_load = self._loads and not options.skip_load and self._may_hit(request)
        if self._stores and not options.skip_save:
            limit = options.max_offload_tokens
            state.max_store_tokens = sys.maxsize if limit is None else limit
        if options.retain_s:
            state.retentions.append(Retention(options.retain_s))
        state.uncached_reason = None
        return state

    def has_same_adapter(self, state: RequestState) -> bool:
        """Whether the adapter's files are still those that the request arrived with."""
        lora = state.request.lora_request
        return not lora or self.adapters.identify(lora) == state.adapter

    def _may_hit(self, request: manifest.Request) -> bool:
        # In a MultiConnector only the first member with a hit loads, and a prefill node has it all.
        is_delivered = (request.kv_transfer_params or {}).get("do_remote_prefill")
        if is_delivered and probes.has_other_members(self._config):
            return False
        return not probes.skips_reading(request)


def _names_media_by_counter(config: manifest.Config) -> bool:
    """With both of its caches off, vLLM names media by a counter, so no name is ever seen again."""
    media = config.model_config.multimodal_config
    return bool(
        media and not media.mm_processor_cache_gb and not config.cache_config.enable_prefix_caching
    )


def _is_named_by_content(config: manifest.Config, item: manifest.Media) -> bool:
    """Whether an image's id is a digest. A client's own id may name other media elsewhere."""
    # Beside remote encoders, an id that looks like a digest may be a client's: see patches.py.
    is_digest = _DIGEST.fullmatch(item.mm_hash or item.identifier)
    # So may any id from the Rust frontend, which does not run that wrap. None lets vLLM choose.
    has_python_frontend = getattr(vllm.envs, "VLLM_USE_RUST_FRONTEND", False) is False
    return bool(is_digest and has_python_frontend and not config.ec_transfer_config)


def _shifts_positions(config: manifest.Config, request: manifest.Request) -> bool:
    """Whether a request moves its M-RoPE positions, which its block hashes do not show."""
    params = request.kv_transfer_params
    shifted = isinstance(params, dict) and params.get("mrope_position_delta")
    return bool(shifted and config.model_config.uses_mrope)
