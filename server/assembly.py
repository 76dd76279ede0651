"""Builds the service, and plugs the optional features into it.

This is the one place that knows them all. The server's process and the simulation both call it.
"""

from typing import TYPE_CHECKING

from kvshm.server.cache.cache import Cache
from kvshm.server.cache.eviction.policies import policy_named
from kvshm.server.config import Config
from kvshm.server.keep.keeper import Keeper
from kvshm.server.l1 import L1
from kvshm.server.l2.schemes import open_backend
from kvshm.server.optional.announced_stores import AnnouncedStores
from kvshm.server.optional.clearing import Clearing
from kvshm.server.optional.removals import Removals
from kvshm.server.optional.retentions import Retentions
from kvshm.server.runtime import ServerRuntime
from kvshm.server.service import Service
from kvshm.server.sessions import Sessions
from kvshm.server.status.lookup_reasons import LookupReasons
from kvshm.server.status.report import StatusReport
from kvshm.server.status.time_saved import TimeSaved
from kvshm.server.tasks import Post
from kvshm.shm_layout.key import KeySegment

if TYPE_CHECKING:
    from kvshm.server.l2.backend import Backend
    from kvshm.server.l2.tier import Tier


def assemble(
    config: Config,
    key: KeySegment,
    l1: L1,
    runtime: ServerRuntime,
    keeper: Keeper | None = None,
    l2_backend: "Backend | None" = None,
) -> Service:
    """Return a service that is ready for requests. Features are called in the order given here."""
    cache = Cache(policy_named(config.eviction_policy))
    sessions = Sessions(key, config.gid, cache, l1, runtime)
    l2_deadline_s = 0.0 if config.l2_url is None else config.l2_wait_s
    service = Service(cache, sessions, l1, runtime, config.chunk_size, l2_deadline_s)

    report = StatusReport(config, cache, l1, sessions, runtime.clock)
    retentions = Retentions(
        cache, sessions, runtime.clock, lambda: config.retained_share * l1.capacity_bytes
    )
    service.plug_in(report)
    service.plug_in(retentions)
    service.plug_in(AnnouncedStores(cache, sessions, runtime.clock))
    service.plug_in(Removals(cache, sessions))
    if keeper:
        service.plug_in(keeper.adopt(key, cache, sessions, report.models, retentions))
    l2 = _tier(config, l2_backend, cache, l1, runtime.post) if l2_backend else None
    if l2:
        service.plug_in(l2)
    service.plug_in(LookupReasons(report.misses))
    service.plug_in(TimeSaved(sessions, has_l2=l2 is not None))
    service.plug_in(Clearing(cache.index, report, l2, runtime.post))
    return service


def open_l2_backend(config: Config) -> "Backend | None":
    """Open what `--l2` names. This is apart from `assemble`, as it may refuse the start."""
    return None if config.l2_url is None else open_backend(config.l2_url, config.l2_size_gb)


def _tier(config: Config, backend: "Backend", cache: Cache, l1: L1, post: Post) -> "Tier":
    from kvshm.server.l2.tier import Tier  # its packages are an extra

    return Tier(config, backend, cache, l1, post)
