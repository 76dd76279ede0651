"""Copies committed entries to L2 in the background.

It takes no leases, so it can never keep a store out of L1. A whole entry does not change, and its
bytes are reused only after it is dropped: a copy is right if the entry is still there afterwards.

L2 must hold a prefix's head, and keep it longer than its tail, which takes a pass over all of it.
A long prefix that grows piece by piece gets one such pass in a period, and not one for each piece.
"""

import collections
import functools
import itertools
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Literal, NamedTuple

from kvshm.server.cache.cache import Cache
from kvshm.server.cache.index import Entry
from kvshm.server.cache.keys import Prefixes, entry_key, key_prefixes
from kvshm.server.l2.backend import Backend, explain
from kvshm.server.l2.health import Health
from kvshm.server.l2.objects import Bytes, Object
from kvshm.server.l2.workers import Workers
from kvshm.server.tasks import drop_frames
from kvshm.transport.protocol.messages import KEY_BYTES, Namespace

log = logging.getLogger(__name__)

MAX_QUEUED = 1 << 16  # new entries
_MAX_QUEUED_ITEMS = 1 << 19  # with the prefix of each job
PASS_PERIOD_S = 30.0
_LONG_CHUNKS = 16
_MAX_GROWING = 256
_THREADS = 4
_DELETES_AT_ONCE = 256
_DELETE_PASSES = 3  # that fail in a row with nothing deleted, after which a clear gives up
_DELETE_PAUSE_S = 0.5


class _Item(NamedTuple):
    entry: Entry
    object: Object
    fresh: bool  # else it is an ancestor, which L2 should have already


class _Job(NamedTuple):
    outcome: Future[tuple[int, int]]
    items: int
    fresh: int


@dataclass(eq=False)
class _Prefix:
    """A prompt that is being written, which may grow by further stores."""

    namespace: Namespace
    keys: bytes
    next_pass_at: float = 0.0
    size_bytes: int = 0  # in L2; counted on the queue's thread
    has_grown: bool = False  # since its last pass

    @property
    def tail(self) -> bytes:
        return key_prefixes(self.namespace)[0] + self.keys[-KEY_BYTES:]


class Writer:
    """Queues a job for each commit. One thread takes them in order, and a few more write for it.

    The public methods belong to the loop's thread.
    """

    def __init__(
        self,
        backend: Backend,
        health: Health,
        cache: Cache,
        pool: Bytes,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.written = 0
        self.dropped = 0
        self.queued = 0
        self._backend, self._health, self._pool = backend, health, pool
        self._cache, self._clock = cache, clock
        self._growing: dict[bytes, _Prefix] = {}  # by tail, the longest unchanged first
        self._jobs: collections.deque[_Job] = collections.deque()
        self._queued_items = 0
        self._warned_of_size = False
        self._in_order = Workers(1, "queue")
        self._workers = Workers(_THREADS, "write")

    def offer(self, namespace: Namespace, keys: bytes, fresh: Mapping[Entry, int]) -> None:
        """Make L2 hold a whole prefix. `fresh` has its new entries, and the chunk of each."""
        self.collect()
        full = self.queued >= MAX_QUEUED or self._queued_items >= _MAX_QUEUED_ITEMS
        if full or not self._health.may_try("writing"):
            self.dropped += len(fresh)
            return
        first = min(fresh.values(), default=0)
        prefix = self._take_grown(namespace, keys, first)
        if prefix:
            prefix.keys, prefix.has_grown = keys, True
        else:
            prefix, first = _Prefix(namespace, keys, self._clock() + PASS_PERIOD_S), 0
        self._queue(prefix, first, fresh)
        if len(keys) >= _LONG_CHUNKS * KEY_BYTES:
            self._growing[prefix.tail] = prefix
            if len(self._growing) > _MAX_GROWING:
                self._end_period(next(iter(self._growing)))

    def delete(self, starts: Prefixes[str]) -> Future[int]:
        """Delete the objects whose names start so, after the writes so far and before any later
        one.
        """
        return self._in_order.submit(functools.partial(self._delete, starts))

    def tick(self) -> None:
        self.collect()
        now = self._clock()
        for tail in [tail for tail, prefix in self._growing.items() if prefix.next_pass_at <= now]:
            self._end_period(tail)

    def collect(self) -> None:
        """Count the jobs that have ended."""
        while self._jobs and self._jobs[0].outcome.done():
            job = self._jobs.popleft()
            written, kept = job.outcome.result()
            self.written += written
            self.dropped += job.fresh - kept
            self.queued -= job.fresh
            self._queued_items -= job.items

    def flush(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        for tail in list(self._growing):
            self._end_period(tail)
        while self._jobs and time.monotonic() < deadline:
            time.sleep(0.01)
            self.collect()

    def _take_grown(self, namespace: Namespace, keys: bytes, first: int) -> _Prefix | None:
        """The prefix that new entries, from chunk `first` on, are a further piece of."""
        if first and not self._health.is_failing("writing"):
            for chunk in range(first - 1, len(keys) // KEY_BYTES):
                tail = entry_key(key_prefixes(namespace)[0], keys, chunk)
                if prefix := self._growing.pop(tail, None):
                    return prefix
        return None

    def _end_period(self, tail: bytes) -> None:
        prefix = self._growing.pop(tail)
        if prefix.has_grown and not self._health.is_failing("writing"):
            self._queue(_Prefix(prefix.namespace, prefix.keys), 0, {})

    def _queue(self, prefix: _Prefix, first: int, fresh: Mapping[Entry, int]) -> None:
        namespace = prefix.namespace
        table = self._cache.table(namespace, prefix.keys[first * KEY_BYTES :])
        items = [
            _Item(entry, Object(entry.key, namespace.chunk_tokens, group), entry in fresh)
            for entries in zip(*table, strict=True)
            for entry, group in zip(entries, namespace.groups, strict=True)
            if entry and not entry.missing_shards
        ]
        is_retry = self._health.is_failing("writing")
        work = functools.partial(self._write_prefix, prefix, items, is_retry)
        self._jobs.append(_Job(self._in_order.submit(work), len(items), len(fresh)))
        self._queued_items += len(items)
        self.queued += len(fresh)

    def _write_prefix(self, prefix: _Prefix, items: list[_Item], is_retry: bool) -> tuple[int, int]:
        """Return how many objects were written, and how many fresh entries L2 now has."""
        fitting = 0
        for item in items:  # a prefix longer than L2 would push out its own head
            prefix.size_bytes += item.object.size_bytes
            fitting += prefix.size_bytes <= self._backend.capacity_bytes
        size_bytes = items[0].object.size_bytes if items else 0
        if size_bytes > self._backend.capacity_bytes and not self._warned_of_size:
            self._warned_of_size = True
            log.warning("a chunk of %d bytes is larger than L2; raise --l2-size-gb", size_bytes)
        items = items[:fitting]
        self._refresh(items)
        # L2 did not supply a fresh entry, so someone may have deleted what it is known to have.
        unknown = [it for it in items if it.fresh or not self._backend.knows(it.object.name)]
        outcomes = []
        if is_retry:  # one at a time, until the first real write has found out for all
            for item in unknown:
                outcomes.append(self._write(item, is_retry))
                if outcomes[-1] != "present":
                    break
        rest = unknown[len(outcomes) :]
        tasks = [self._workers.submit(functools.partial(self._write, item)) for item in rest]
        outcomes += [task.result() for task in tasks]
        if unknown:
            self._refresh(items)
        lost = sum(item.fresh and it == "lost" for item, it in zip(unknown, outcomes, strict=True))
        return outcomes.count("written"), sum(item.fresh for item in items) - lost

    def _write(self, item: _Item, is_retry: bool = False) -> Literal["written", "present", "lost"]:
        if not item.entry.key or (self._health.is_failing("writing") and not is_retry):
            return "lost"
        try:
            if self._backend.has(item.object.name):
                return "present"
            content = item.object.pack(self._pool, item.entry.extents)
            if not item.entry.key:  # evicted during the copy
                return "lost"
            self._backend.write(item.object.name, content)
        except BaseException as error:
            self._health.failed("writing", explain(error))
            return "lost"
        self._health.worked("writing")
        return "written"

    def _delete(self, starts: Prefixes[str]) -> int:
        """Delete and count. After a failure it lists L2 again, while that makes progress."""
        deleted = fruitless_passes = 0
        while True:
            deleted_before = deleted
            try:
                for was_ours in self._delete_listed(starts):
                    deleted += was_ours
                return deleted
            except Exception as error:
                fruitless_passes = 0 if deleted > deleted_before else fruitless_passes + 1
                if fruitless_passes == _DELETE_PASSES:
                    raise
                drop_frames(error)
            time.sleep(_DELETE_PAUSE_S * fruitless_passes)

    def _delete_listed(self, starts: Prefixes[str]) -> Iterator[bool]:
        names = (it for it in self._backend.names() if starts.match(it.partition("/")[2]))
        remove = self._backend.remove_if_ours
        while batch := list(itertools.islice(names, _DELETES_AT_ONCE)):
            tasks = [self._workers.submit(functools.partial(remove, name)) for name in batch]
            yield from (task.result() for task in tasks if not task.exception())
            errors = [error for task in tasks if (error := task.exception())]
            for error in errors:
                drop_frames(error)
            if errors:
                raise errors[0]

    def _refresh(self, items: list[_Item]) -> None:
        try:
            self._backend.refresh([item.object.name for item in reversed(items)])
        except Exception as error:
            self._health.failed("writing", explain(error))
