"""Which requests may load, how far they may store, and whose hashes other engines can trust."""

import logging
import re
import sys
from typing import Any

from kvshm.connector.vllm.compat import probes
from kvshm.connector.vllm.keys.identity import Adapters
from kvshm.connector.vllm.scheduler.request import RequestState
from kvshm.connector.vllm.settings import RequestOptions
from kvshm.shm_layout.errors import Error
from kvshm.transport.protocol.messages import Retention

log = logging.getLogger(__name__)

_DIGEST = re.compile(r"(content:)?([0-9a-f]{64}){1,2}")


class Eligibility:
    def __init__(self, config: Any) -> None:
        self._config, self._adapters = config, Adapters(config)
        role = config.kv_transfer_config.kv_role
        self._loads, self.stores = role != "kv_producer", role != "kv_consumer"
        self.limit = ""  # why it does less than its role asks
        if self._loads and probes.needs_routes_of_a_hit(config):
            self._loads = False
            self._note_limit(
                "stores but loads nothing, since a hit has no routed experts to return; "
                "drop --enable-return-routed-experts, or use vLLM 0.33 or later"
            )

    def track(self, request: Any) -> RequestState | None:
        """None for a request that runs uncached."""
        config = self._config
        if request.resumable:  # streaming input rewrites its own prompt
            return None
        if request.mm_features and _names_media_by_counter(config):
            return None
        if _shifts_positions(config, request):
            if config.cache_config.enable_prefix_caching:
                self.stop_storing(
                    "a request set mrope_position_delta, and vLLM's prefix cache may hand its "
                    "shifted KV to others; to keep storing, pass --no-enable-prefix-caching"
                )
            return None
        adapter = None
        if request.lora_request and not (adapter := self._adapters.identify(request.lora_request)):
            return None
        try:
            options = RequestOptions.parse(request.kv_transfer_params)
        except (Error, AttributeError) as error:
            log.warning("kvshm: request %r runs uncached: %s", request.request_id, error)
            return None
        limit = sys.maxsize if options.max_offload_tokens is None else options.max_offload_tokens
        return RequestState(
            request,
            adapter,
            is_private=not all(_is_named_by_content(config, item) for item in request.mm_features),
            may_load=self._loads and not (options.skip_load or probes.skips_reading(request)),
            max_store_tokens=0 if options.skip_save else limit,
            retentions=[Retention(options.retain_s)] if options.retain_s else [],
            tags=options.tags,
        )

    def has_same_adapter(self, tracked: RequestState) -> bool:
        """Its files may have changed since the request arrived."""
        lora = tracked.request.lora_request
        return not lora or self._adapters.identify(lora) == tracked.adapter

    def stop_storing(self, reason: str) -> None:
        if self.stores:
            self.stores = False
            self._note_limit(f"stores no more: {reason}")

    def _note_limit(self, limit: str) -> None:
        self.limit = f"it {limit}"
        log.warning("kvshm: this engine %s", limit)


def _names_media_by_counter(config: Any) -> bool:
    """vLLM does so with both of its caches off, and such a name never returns."""
    media = config.model_config.multimodal_config
    return bool(
        media and not media.mm_processor_cache_gb and not config.cache_config.enable_prefix_caching
    )


def _is_named_by_content(config: Any, item: Any) -> bool:
    """A client's own id may name other media in another engine, or after a restart."""
    # Beside remote encoders, an id that looks like a digest has not been marked: see compat.py.
    is_digest = _DIGEST.fullmatch(item.mm_hash or item.identifier)
    return bool(is_digest and not config.ec_transfer_config)


def _shifts_positions(config: Any, request: Any) -> bool:
    """vLLM 0.35 lets a request move its M-RoPE positions, which its block hashes do not show."""
    params = request.kv_transfer_params
    shifted = isinstance(params, dict) and params.get("mrope_position_delta")
    return bool(shifted and config.model_config.uses_mrope)
