"""Copies committed entries to L2 in the background.

It takes no leases, so it can never keep a store out of L1. A whole entry does not change, and its
bytes are reused only after it is dropped: a copy is right if the entry is still there afterwards.
"""

import collections
import functools
import itertools
import logging
import time
from collections.abc import Collection
from concurrent.futures import Future
from typing import Literal, NamedTuple

from kvshm.server.index import Entry, Table
from kvshm.server.l2.backend import Backend
from kvshm.server.l2.health import Health
from kvshm.server.l2.objects import Bytes, Object
from kvshm.server.l2.workers import Workers
from kvshm.transport.messages import Namespace

log = logging.getLogger(__name__)

MAX_QUEUED = 1 << 16  # new entries
_MAX_QUEUED_ITEMS = 1 << 19  # with the prefix of each job
_THREADS = 4


class _Item(NamedTuple):
    entry: Entry
    object: Object
    fresh: bool  # else it is an ancestor, which L2 should have already


class _Job(NamedTuple):
    outcome: Future[tuple[int, int]]
    items: int
    fresh: int


class Writer:
    """The public methods belong to the loop's thread."""

    def __init__(self, backend: Backend, health: Health, pool: Bytes) -> None:
        self.written = 0
        self.dropped = 0
        self.queued = 0
        self._backend, self._health, self._pool = backend, health, pool
        self._jobs: collections.deque[_Job] = collections.deque()
        self._queued_items = 0
        self._warned_of_size = False
        self._in_order = Workers(1, "queue")
        self._workers = Workers(_THREADS, "write")

    def offer(self, namespace: Namespace, table: Table, fresh: Collection[Entry]) -> None:
        """Make L2 hold a whole prefix, since a tail is of no use there without its head."""
        self.collect()
        full = self.queued >= MAX_QUEUED or self._queued_items >= _MAX_QUEUED_ITEMS
        if full or not self._health.may_try("writing"):
            self.dropped += len(fresh)
            return
        items = [
            _Item(entry, Object(entry.key, namespace.chunk_tokens, group), entry in fresh)
            for entries in zip(*table, strict=True)
            for entry, group in zip(entries, namespace.groups, strict=True)
            if entry and not entry.missing_ranks
        ]
        work = functools.partial(self._write_prefix, items, self._health.is_failing("writing"))
        self._jobs.append(_Job(self._in_order.submit(work), len(items), len(fresh)))
        self._queued_items += len(items)
        self.queued += len(fresh)

    def collect(self) -> None:
        while self._jobs and self._jobs[0].outcome.done():
            job = self._jobs.popleft()
            written, kept = job.outcome.result()
            self.written += written
            self.dropped += job.fresh - kept
            self.queued -= job.fresh
            self._queued_items -= job.items

    def flush(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while self._jobs and time.monotonic() < deadline:
            time.sleep(0.01)
            self.collect()

    def _write_prefix(self, items: list[_Item], is_retry: bool) -> tuple[int, int]:
        """Return how many objects were written, and how many fresh entries L2 now has."""
        # A prefix longer than L2 would push out its own head.
        totals = itertools.accumulate(item.object.size_bytes for item in items)
        fitting = sum(total <= self._backend.capacity_bytes for total in totals)
        if items and not fitting and not self._warned_of_size:
            self._warned_of_size = True
            size_bytes = items[0].object.size_bytes
            log.warning("a chunk of %d bytes is larger than L2; raise --l2-size-gb", size_bytes)
        items = items[:fitting]
        self._refresh(items)
        # L2 did not supply a fresh entry, so someone may have deleted what it is known to have.
        unknown = [it for it in items if it.fresh or not self._backend.knows(it.object.name)]
        outcomes = []
        for item in unknown if is_retry else ():  # the first real write finds out for all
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
            self._health.failed("writing", self._backend.explain(error))
            return "lost"
        self._health.worked("writing")
        return "written"

    def _refresh(self, items: list[_Item]) -> None:
        try:
            self._backend.refresh([item.object.name for item in reversed(items)])
        except OSError as error:
            self._health.failed("writing", self._backend.explain(error))
