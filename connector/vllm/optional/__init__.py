"""Features that plug into the scheduler's side. A plain store or load needs none of them."""

import logging

from kvshm.connector.vllm.compat import manifest
from kvshm.connector.vllm.model import untested
from kvshm.connector.vllm.optional.explain import Explanations
from kvshm.connector.vllm.optional.kv_events import KVEvents
from kvshm.connector.vllm.optional.lazy import LazyStores, why_eager
from kvshm.connector.vllm.optional.resume_points import DraftWindows, RecurrentStates
from kvshm.connector.vllm.optional.retention import Retentions
from kvshm.connector.vllm.optional.tallies import Tallies
from kvshm.connector.vllm.optional.time_saved import SparedPrefill
from kvshm.connector.vllm.optional.untested_requests import UntestedRequests
from kvshm.connector.vllm.scheduler.caching import CachingScheduler
from kvshm.connector.vllm.settings import Settings

log = logging.getLogger(__name__)


def plug_in(side: CachingScheduler, config: manifest.Config, settings: Settings) -> None:
    """Add the features that this engine's settings ask for."""
    if notice := untested.notice():
        log.warning("kvshm: %s", notice)
    if untested.is_limited():
        side.features.append(UntestedRequests())
    side.features.append(Tallies(side))
    side.features += Explanations(), SparedPrefill(side)
    side.features.append(Retentions(side, config.model_config.model))
    if side.model.recurrent:
        side.features.append(RecurrentStates(side))
    if config.speculative_config and (drafts := DraftWindows(side, config)).windows:
        side.features.append(drafts)
    has_events = bool(config.kv_events_config and config.kv_events_config.enable_kv_cache_events)
    if settings.lazy_offload:
        if reason := why_eager(config, side.model):
            log.warning("kvshm: lazy_offload has no effect, and stores are eager: %s", reason)
        else:
            side.features.append(LazyStores(side, keeps_requests=has_events))
    if has_events:
        side.features.append(KVEvents(side))
