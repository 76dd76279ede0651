"""Counts what the server does, for its log and for `kvshm status`."""

import collections
import logging
import time
from dataclasses import asdict, dataclass
from typing import Any

from kvshm.server.cache import Cache
from kvshm.server.clients import Client, Held
from kvshm.server.config import Config
from kvshm.server.l1 import L1
from kvshm.transport.messages import RELEASE
from kvshm.transport.plan import Direction

log = logging.getLogger(__name__)


@dataclass
class Traffic:
    count: int = 0
    bytes: int = 0
    seconds: float = 0.0


class Stats:
    def __init__(self, config: Config, cache: Cache, l1: L1, clients: dict[int, Client]) -> None:
        self._config, self._cache, self._l1, self._clients = config, cache, l1, clients
        self._lookup_tokens = 0
        self._hit_tokens = 0
        self._traffic: dict[tuple[str, str], Traffic] = collections.defaultdict(Traffic)

    def count_lookup(self, client: Client, asked_tokens: int, hit_tokens: int) -> None:
        self._lookup_tokens += asked_tokens
        self._hit_tokens += hit_tokens
        client.lookup_tokens += asked_tokens
        client.hit_tokens += hit_tokens

    def count_transfer(self, client: Client, held: Held, tokens: int) -> None:
        lease, seconds = held.lease, time.monotonic() - held.since
        traffic = self._traffic[str(client.route), lease.direction.value]
        traffic.count += 1
        traffic.bytes += lease.size_bytes
        traffic.seconds += seconds
        log.info(
            "%s %d tokens, %d bytes in %.2f ms for %r rank %d on %s",
            "stored" if lease.direction is Direction.STORE else "retrieved",
            *(tokens, lease.size_bytes, seconds * 1000, client.label, client.rank, client.route),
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
        for client in self._clients.values():
            asked[client.engine] += client.lookup_tokens
            hit[client.engine] += client.hit_tokens
        return [
            {
                "label": client.label,
                "rank": client.rank,
                "route": client.route,
                "lookup_tokens": asked[client.engine],
                "hit_tokens": hit[client.engine],
            }
            for client in self._clients.values()
            if client.route
        ]
