"""L2 as the service sees it: told of each commit, and asked before each lookup."""

import contextlib
import functools
import itertools
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from kvshm.server.cache.cache import Cache, Lease, hit_chunks, is_whole
from kvshm.server.cache.keys import Prefixes, key_prefixes
from kvshm.server.config import Config
from kvshm.server.feature import Feature
from kvshm.server.l1 import L1
from kvshm.server.l2.backend import Backend, explain
from kvshm.server.l2.health import Health
from kvshm.server.l2.objects import name_start
from kvshm.server.l2.reader import Prefill, Reader
from kvshm.server.l2.writer import Writer
from kvshm.server.sessions import ServerSession
from kvshm.server.tasks import Pause, Post, Steps, when_done
from kvshm.shm_layout.errors import Error
from kvshm.transport.protocol.messages import KEY_BYTES, Done, Lookup, Namespace, Retrieve, Store

log = logging.getLogger(__name__)

FLUSH_S = 5.0


class _Arrival(NamedTuple):
    """What L1 alone had of a lookup, and when."""

    hit_chunks: int
    time: float


class Tier(Feature):
    """The feature behind `--l2`. It passes commits to the writer, and misses to the reader."""

    def __init__(self, config: Config, backend: Backend, cache: Cache, l1: L1, post: Post) -> None:
        self._backend = backend
        self._cache, self._health, self._post = cache, Health(), post
        self._closed_to: Prefixes[bytes] | None = None  # the namespaces that are being cleared
        self._arrivals: dict[int, _Arrival] = {}  # by the id of each lookup that waits for L2
        self._writer = Writer(backend, self._health, cache, l1.pool.array)
        self._reader = Reader(backend, self._health, cache, l1, post, config.l2_wait_s)
        self._is_deadline_flat = config.l2_deadline_s is not None

    def store_committed(self, store: Store, lease: Lease, chunks: int) -> None:
        written = zip(lease.entries, itertools.chain(*lease.chunks), strict=True)
        fresh = {entry: chunk for entry, chunk in written if entry.key and is_whole(entry)}
        if fresh:
            self._writer.offer(store.namespace, store.keys, fresh)

    def before_reading(self, session: ServerSession, request: Lookup | Retrieve) -> Pause | None:
        namespace, keys = request.namespace, request.keys
        in_l1 = hit_chunks(namespace, self._cache.table(namespace, keys))
        if in_l1 * KEY_BYTES == len(keys):
            return None
        if self._closed_to and self._closed_to.match(key_prefixes(namespace)[0]):
            return None
        prefill = None
        if request.prefill_tokens_per_s and not self._is_deadline_flat:
            prefill = Prefill(session.number, request.prefill_tokens_per_s, request.own_tokens)
        if isinstance(request, Lookup):
            self._arrivals[id(request)] = _Arrival(in_l1, time.monotonic())
        return functools.partial(self._fetch, namespace, keys, prefill)

    def add_to_answer(self, session: ServerSession, lookup: Lookup, answer: Done) -> None:
        arrival = self._arrivals.pop(id(lookup), None)
        if arrival and answer.chunks > arrival.hit_chunks:
            answer.l2_chunks = answer.chunks - arrival.hit_chunks
            answer.l2_wait_s = time.monotonic() - arrival.time

    def _fetch(
        self, namespace: Namespace, keys: bytes, prefill: Prefill | None, then: Callable[[], None]
    ) -> None:
        def fetched(gained: bool) -> None:
            then()
            if gained:  # which counts as a use in L2 too
                self._writer.offer(namespace, keys, {})

        self._reader.fetch(namespace, keys, fetched, prefill)

    @contextlib.contextmanager
    def closed_to(self, namespaces: tuple[bytes, ...]) -> Iterator[None]:
        """Fetch nothing of these namespaces meanwhile, or a lookup could undo their clear."""
        if self._closed_to:
            raise Error("L2 is being cleared already; ask again when that has ended")
        self._closed_to = Prefixes(namespaces)
        try:
            self._reader.give_up()
            yield
        finally:
            self._closed_to = None

    def delete(self, namespaces: tuple[bytes, ...]) -> Steps[int]:
        """Delete these namespaces' objects, and return how many there were."""
        starts = Prefixes(map(name_start, namespaces))
        done = yield lambda resume: when_done(self._writer.delete(starts), self._post, resume)
        if error := done.exception():
            raise Error(f"L1 is cleared, but not all of L2: {explain(error)}")
        return int(done.result())

    def tick(self) -> None:
        self._reader.advance()
        self._writer.tick()

    def pool_grew(self) -> None:
        self._reader.advance()

    def stop(self) -> None:
        self._reader.give_up()

    def close(self) -> None:
        self._writer.flush(FLUSH_S)
        if self._writer.queued:
            log.warning("%d chunks had not reached L2 after %g s", self._writer.queued, FLUSH_S)

    def status(self) -> dict[str, Any]:
        self._writer.collect()
        used_bytes = self._backend.used_bytes
        size = {} if used_bytes is None else {"l2_used_bytes": used_bytes}
        return size | {
            "l2": self._backend.location.encode(errors="backslashreplace").decode(),
            "l2_healthy": not self._health.is_failing(),
            "l2_queued_chunks": self._writer.queued,
            "l2_written_chunks_total": self._writer.written,
            "l2_dropped_chunks_total": self._writer.dropped,
            "l2_fetched_chunks_total": self._reader.fetched,
            "l2_bad_objects_total": self._reader.bad_objects,
            "l2_errors_total": self._health.errors,
        }
