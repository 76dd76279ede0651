"""Counts what the server does, for its log and for `kvshm status`."""

import bisect
import collections
import itertools
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from kvshm.server.cache.cache import Cache, Lease
from kvshm.server.cache.keys import key_prefixes
from kvshm.server.config import Config
from kvshm.server.feature import Feature, Handler
from kvshm.server.l1 import L1
from kvshm.server.sessions import ServerSession, Sessions
from kvshm.server.status.engines import Engines
from kvshm.server.status.miss_analysis import MissAnalysis
from kvshm.server.status.models import Models
from kvshm.server.tasks import Task
from kvshm.transport.copy.plan import Direction
from kvshm.transport.protocol.messages import (
    KEY_BYTES,
    RELEASE,
    Describe,
    Done,
    Lookup,
    Namespace,
    Register,
    Store,
    Tally,
    UncachedReason,
)

log = logging.getLogger(__name__)

BUCKETS_S = (0.0001, 0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0)


@dataclass
class Traffic:
    """The transfers of one route in one direction, with a histogram of their times."""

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


class StatusReport(Feature):
    """The feature that counts lookups and transfers, and puts the status's fields together."""

    def __init__(
        self, config: Config, cache: Cache, l1: L1, sessions: Sessions, clock: Callable[[], float]
    ) -> None:
        self.engines, self.models, self.misses = Engines(), Models(), MissAnalysis(config, cache)
        cache.index.listeners.append(self.models)
        self._config, self._cache, self._l1, self._sessions = config, cache, l1, sessions
        self._clock, self._started_at = clock, clock()
        self._lookup_tokens = 0
        self._hit_tokens = 0
        self._loaded_tokens = 0
        self._uncached_requests = collections.Counter[UncachedReason]()
        self._traffic: dict[tuple[str, str], Traffic] = collections.defaultdict(Traffic)

    def handlers(self) -> Mapping[type, Handler]:
        return {Describe: self._on_describe, Tally: self._on_tally}

    def registered(self, session: ServerSession, register: Register) -> None:
        if register.engine_report:
            self.engines.describe(session, register.engine_report, self._sessions.present())

    def transfer_requested(self, session: ServerSession, namespace: Namespace) -> None:
        self._name_model(session, namespace)

    def store_reserved(self, store: Store, lease: Lease) -> None:
        if not (lease.entries or lease.headless):  # any other counts once it is committed
            self.misses.stored(store)

    def store_committed(self, store: Store, lease: Lease, chunks: int) -> None:
        if chunks:
            self.misses.stored(store)

    def tick(self) -> None:
        self.misses.catch_up()
        self.misses.own_hits.keep_only({session.number for session in self._sessions.present()})

    def looked_up(self, session: ServerSession, lookup: Lookup, chunks: int) -> None:
        self._name_model(session, lookup.namespace)
        self.misses.looked_up(lookup, key_prefixes(lookup.namespace), chunks, session.number)
        if lookup.repeated:
            return
        tokens = lookup.namespace.chunk_tokens
        asked_tokens, hit_tokens = len(lookup.keys) // KEY_BYTES * tokens, chunks * tokens
        self._lookup_tokens += asked_tokens
        self._hit_tokens += hit_tokens
        session.lookup_tokens += asked_tokens
        session.hit_tokens += hit_tokens

    def transferred(
        self, session: ServerSession, lease: Lease, tokens: int, seconds: float
    ) -> None:
        self._traffic[str(session.route_name), lease.direction.value].add(lease.size_bytes, seconds)
        if lease.direction is Direction.LOAD and not session.rank:  # every rank loads the same
            self._loaded_tokens += tokens
        log.info(
            "%s %d tokens, %d bytes in %.2f ms for %r rank %d on %s",
            "stored" if lease.direction is Direction.STORE else "retrieved",
            tokens,
            lease.size_bytes,
            seconds * 1000,
            session.label,
            session.rank,
            session.route_name,
        )

    def status(self) -> dict[str, Any]:
        index = self._cache.index
        details, present = self._client_details(), self._sessions.present()
        misses = self.misses
        by_size = zip(misses.sizes, misses.hit_tokens(), misses.loaded_tokens(), strict=True)
        return {
            "release": RELEASE,
            "chunk_size": self._config.chunk_size,
            "eviction_policy": self._config.policy_name,
            "keep_l1": self._config.kept_name,
            "uptime_seconds": round(self._clock() - self._started_at, 3),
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
            "uncached_requests": dict(self._uncached_requests),
            "hit_rate_by_size": [
                {
                    "size_bytes": size_bytes,
                    "hit_rate": hit_tokens / max(1, self._lookup_tokens),
                    "hit_tokens": hit_tokens,
                    "loaded_tokens": loaded_tokens,
                }
                for size_bytes, hit_tokens, loaded_tokens in by_size
            ],
            "models": self.models.rows({session.engine for session in present}),
            "engines": self.engines.rows(present, self.models.engines_in_l1()),
            "transfers": [
                {"route": route, "direction": direction, **traffic.row()}
                for (route, direction), traffic in sorted(self._traffic.items())
            ],
            "client_details": details,
        }

    def _on_describe(self, number: int, describe: Describe) -> Task:
        session = self._sessions.find(number)
        self.engines.describe(session, describe.engine_report, self._sessions.present())
        yield Done()

    def _on_tally(self, number: int, tally: Tally) -> Task:
        self._sessions.active(number)
        yield Done()
        self._uncached_requests.update(tally.uncached_requests)
        for ticket, own_tokens in tally.own_hits:
            self.misses.own_hits.told(number, ticket, own_tokens)

    def labels_by_served_name(self) -> dict[str, set[str]]:
        return self.engines.labels_by_served_name(self._sessions.present())

    def _name_model(self, session: ServerSession, namespace: Namespace) -> None:
        self.models.name(key_prefixes(namespace)[0][:-1], session.label, session.engine)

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
