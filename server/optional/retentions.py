"""The requests that retain a prompt, so that it is evicted last for a time.

The order of eviction itself is in `cache/eviction/retention.py`. It takes the policy's place only
when the first retention is asked for, so a server that is never asked pays nothing.
"""

from collections.abc import Callable, Mapping
from typing import Any

from kvshm.server.cache.cache import Cache, Lease, tail_first
from kvshm.server.cache.eviction.retention import OnChange, Retaining
from kvshm.server.cache.index import Entry
from kvshm.server.cache.keys import key_prefixes
from kvshm.server.feature import Feature, Handler
from kvshm.server.sessions import Sessions
from kvshm.server.tasks import Task
from kvshm.transport.protocol import messages as m


class Retentions(Feature):
    """Answers `Retain` and `EndRetention`, and applies the retentions that a store carries."""

    def __init__(
        self,
        cache: Cache,
        sessions: Sessions,
        clock: Callable[[], float],
        most_bytes: Callable[[], float],
    ) -> None:
        """`most_bytes` gives how much of L1 may be retained. With none, retentions are ignored."""
        self.on_change: OnChange = lambda name, seconds, entries: None  # a kept pool sets this
        self._cache, self._sessions, self._clock = cache, sessions, clock
        self._most_bytes = most_bytes
        self._retaining: Retaining | None = None

    def handlers(self) -> Mapping[type, Handler]:
        return {m.Retain: self._on_retain, m.EndRetention: self._on_end}

    def status(self) -> dict[str, Any]:
        return {"retained_bytes": self._retaining.retained_bytes() if self._retaining else 0}

    def store_reserved(self, store: m.Store, lease: Lease) -> None:
        self._retain_prefix(store)

    def retain(self, entries: list[Entry], seconds: float, name: str) -> None:
        """Retain entries, given tails first. A name in use gains them, and never loses time."""
        if not self._most_bytes():
            return
        if not self._retaining:
            index = self._cache.index
            self._retaining = Retaining(index.policy, self._most_bytes, self._clock, self.on_change)
            index.replace_policy(self._retaining)
        self._retaining.retain(entries, seconds, name)

    def end(self, name: str) -> None:
        """End a retention early. A name that has ended, or never was, is no error."""
        if self._retaining:
            self._retaining.release(name)

    def _on_retain(self, number: int, retain: m.Retain) -> Task:
        self._sessions.active(number)
        self._retain_prefix(retain)
        yield m.Done()

    def _on_end(self, number: int, end: m.EndRetention) -> Task:
        self._sessions.active(number)
        self.end(end.name)
        yield m.Done()

    def _retain_prefix(self, request: m.Store | m.Retain) -> None:
        """Retain what L1 has of a request's prefix now, under each of its retentions."""
        if not (request.retentions and request.keys):
            return
        entries = tail_first(self._cache.table(request.namespace, request.keys))
        last_key = key_prefixes(request.namespace)[0] + request.keys[-m.KEY_BYTES :]
        for retention in request.retentions:
            self.retain(entries, retention.seconds, retention.name or last_key.hex())
