"""Counts what the server does, for its log and for `kvshm status`."""

import collections
import logging
from dataclasses import asdict, dataclass
from typing import Any

from kvshm.server.cache import Cache, Lease
from kvshm.server.config import Config
from kvshm.server.l1 import L1
from kvshm.server.sessions import ServerSession, Sessions
from kvshm.transport.messages import RELEASE
from kvshm.transport.plan import Direction

log = logging.getLogger(__name__)


@dataclass
class Traffic:
    count: int = 0
    bytes: int = 0
    seconds: float = 0.0


class Stats:
    def __init__(self, config: Config, cache: Cache, l1: L1, sessions: Sessions) -> None:
        self._config, self._cache, self._l1, self._sessions = config, cache, l1, sessions
        self._lookup_tokens = 0
        self._hit_tokens = 0
        self._traffic: dict[tuple[str, str], Traffic] = collections.defaultdict(Traffic)

    def count_lookup(self, session: ServerSession, asked_tokens: int, hit_tokens: int) -> None:
        self._lookup_tokens += asked_tokens
        self._hit_tokens += hit_tokens
        session.lookup_tokens += asked_tokens
        session.hit_tokens += hit_tokens

    def count_transfer(
        self, session: ServerSession, lease: Lease, tokens: int, seconds: float
    ) -> None:
        traffic = self._traffic[str(session.route_name), lease.direction.value]
        traffic.count += 1
        traffic.bytes += lease.size_bytes
        traffic.seconds += seconds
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
        details = self._client_details()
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
            "transfers": [
                {"route": route, "direction": direction, **asdict(traffic)}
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
