"""Counts what the server does, for its log and for `kvshm status`."""

import bisect
import collections
import itertools
import logging
from dataclasses import dataclass, field
from typing import Any

from kvshm.server.cache.cache import Cache, Lease
from kvshm.server.cache.keys import key_prefixes
from kvshm.server.config import Config
from kvshm.server.l1 import L1
from kvshm.server.sessions import ServerSession, Sessions
from kvshm.server.status.engines import Engines
from kvshm.server.status.miss_analysis import MissAnalysis
from kvshm.server.status.models import Models
from kvshm.transport.copy.plan import Direction
from kvshm.transport.protocol.messages import KEY_BYTES, RELEASE, Lookup

log = logging.getLogger(__name__)

BUCKETS_S = (0.0001, 0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0)


@dataclass
class Traffic:
    count: int = 0
    bytes: int = 0
    seconds: float = 0.0
    by_bucket: list[int] = field(default_factory=lambda: [0] * (len(BUCKETS_S) + 1))

    def add(self, size_bytes: int, seconds: float) -> None:
        self.count += 1
        self.bytes += size_bytes
        self.seconds += seconds
        self.by_bucket[bisect.bisect_left(BUCKETS_S, seconds)] += 1

    def row(self) -> dict[str, Any]:
        within = zip(map(str, BUCKETS_S), itertools.accumulate(self.by_bucket), strict=False)
        totals = {"count": self.count, "bytes": self.bytes, "seconds": self.seconds}
        return totals | {"buckets": dict(within)}


class StatusReport:
    def __init__(
        self, config: Config, cache: Cache, l1: L1, sessions: Sessions, models: Models
    ) -> None:
        self.engines, self.misses, self._models = Engines(), MissAnalysis(config, cache), models
        self._config, self._cache, self._l1, self._sessions = config, cache, l1, sessions
        self._lookup_tokens = 0
        self._hit_tokens = 0
        self._loaded_tokens = 0
        self._traffic: dict[tuple[str, str], Traffic] = collections.defaultdict(Traffic)

    def count_lookup(self, session: ServerSession, lookup: Lookup, chunks: int) -> None:
        prefixes = key_prefixes(lookup.namespace)
        self._models.name(prefixes[0][:-1], session.label, session.engine)
        self.misses.looked_up(lookup, prefixes, chunks)
        if lookup.repeated:
            return
        tokens = lookup.namespace.chunk_tokens
        asked_tokens, hit_tokens = len(lookup.keys) // KEY_BYTES * tokens, chunks * tokens
        self._lookup_tokens += asked_tokens
        self._hit_tokens += hit_tokens
        session.lookup_tokens += asked_tokens
        session.hit_tokens += hit_tokens

    def count_transfer(
        self, session: ServerSession, lease: Lease, tokens: int, seconds: float
    ) -> None:
        self._traffic[str(session.route_name), lease.direction.value].add(lease.size_bytes, seconds)
        if lease.direction is Direction.LOAD and not session.rank:  # every rank loads the same
            self._loaded_tokens += tokens
        log.info(
            "%s %d tokens, %d bytes in %.2f ms for %r rank %d on %s",
            "stored" if lease.direction is Direction.STORE else "retrieved",
            *(
                tokens,
                lease.size_bytes,
                seconds * 1000,
                session.label,
                session.rank,
                session.route_name,
            ),
        )

    def report(self) -> dict[str, Any]:
        index = self._cache.index
        details, present = self._client_details(), self._sessions.present()
        by_size = zip(self.misses.sizes, self.misses.hit_tokens(), strict=True)
        return {
            "release": RELEASE,
            "chunk_size": self._config.chunk_size,
            "capacity_bytes": self._l1.capacity_bytes,
            "ready_bytes": index.arena.size_bytes,
            "pinned_bytes": self._l1.pinner.pinned_bytes,
            "pinning_failure": self._l1.pinner.failure,
            "used_bytes": index.arena.used_bytes,
            "chunks": index.whole_entries,
            "leased_chunks": index.leased_entries,
            "clients": len(details),
            "stored_chunks_total": self._cache.stored_entries,
            "evicted_chunks_total": index.evicted_entries,
            "refused_chunks_total": self._cache.unfit_entries,
            "lookup_tokens_total": self._lookup_tokens,
            "hit_tokens_total": self._hit_tokens,
            "loaded_tokens_total": self._loaded_tokens,
            "missed_tokens": self.misses.missed_tokens(),
            "hit_rate_by_size": [
                {
                    "size_bytes": size_bytes,
                    "hit_rate": hit_tokens / max(1, self._lookup_tokens),
                    "hit_tokens": hit_tokens,
                }
                for size_bytes, hit_tokens in by_size
            ],
            "models": self._models.rows({session.engine for session in present}),
            "engines": self.engines.rows(present, self._models.engines_in_l1()),
            "transfers": [
                {"route": route, "direction": direction, **traffic.row()}
                for (route, direction), traffic in sorted(self._traffic.items())
            ],
            "client_details": details,
        }

    def _client_details(self) -> list[dict[str, Any]]:
        # An engine's scheduler does the lookups for all of its workers.
        asked: collections.Counter[str] = collections.Counter()
        hit: collections.Counter[str] = collections.Counter()
        for session in self._sessions.present():
            asked[session.engine] += session.lookup_tokens
            hit[session.engine] += session.hit_tokens
        return [
            {
                "label": session.label,
                "rank": session.rank,
                "route": session.route_name,
                "lookup_tokens": asked[session.engine],
                "hit_tokens": hit[session.engine],
            }
            for session in self._sessions.present()
            if session.route_name
        ]
