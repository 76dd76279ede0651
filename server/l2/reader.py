"""Brings the rest of a prefix from L2 into L1, under a deadline.

First a survey finds how far L2 can take the hit, so that a miss evicts nothing. Then the missing
entries are read straight into L1, head first and several at once. Fetches take turns.

A hit of a window or recurrent model also needs the windows at its end, which come last. So a fetch
that is running out of time makes a *stop*: it reads the windows at the chunk that it has reached.
"""

import bisect
import collections
import functools
import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from kvshm.server.cache.cache import Cache, entry_bytes, is_whole, resume_point
from kvshm.server.cache.index import Entry, Table
from kvshm.server.cache.keys import entry_key, key_prefixes
from kvshm.server.l1 import L1
from kvshm.server.l2.backend import Backend, NoSuchObject, explain
from kvshm.server.l2.health import Health
from kvshm.server.l2.objects import BadObject, Object, name_of
from kvshm.server.l2.workers import Workers
from kvshm.server.tasks import Post, when_done
from kvshm.transport.protocol.messages import Namespace

log = logging.getLogger(__name__)

MAX_FETCHES = 1024
_THREADS = 8
_FOREIGN_S = 600
_MAX_FOREIGN = 4096
_SHARE_OF_L1 = 4  # reads under way hold at most a quarter of it, in case they hang

Wanted = list[tuple[int, int]]  # chunk and group


@dataclass(eq=False)
class _Fetch:
    """The work for one lookup or load that waits for L2."""

    namespace: Namespace
    keys: bytes
    then: Callable[[bool], None]
    table: Table  # as it was at the start
    started_at: float
    ends_at: float
    next_stop_at: float
    wanted: collections.deque[tuple[int, int]] | None = None  # once surveyed
    awaited: set[Entry] = field(default_factory=set)
    gained: bool = False

    def key(self, number: int, chunk: int) -> bytes:
        return entry_key(key_prefixes(self.namespace)[number], self.keys, chunk)


class Reader:
    """Runs the fetches. Its threads only probe and read; all else is on the loop's thread."""

    def __init__(
        self,
        backend: Backend,
        health: Health,
        cache: Cache,
        l1: L1,
        post: Post,
        deadline_s: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.fetched = 0
        self.bad_objects = 0
        self._backend, self._health, self._cache, self._l1 = backend, health, cache, l1
        self._post, self._deadline_s, self._clock = post, deadline_s, clock
        self._fetches: list[_Fetch] = []  # the next to have a turn first
        self._reading: dict[Entry, int] = {}  # and its size
        self._surveys = 0
        self._answered_at = 0.0
        self._read_ended_at = 0.0
        self._foreign: dict[str, float] = {}  # names to pass over, and until when
        self._surveyors, self._readers = Workers(_THREADS, "survey"), Workers(_THREADS, "read")

    def fetch(self, namespace: Namespace, keys: bytes, then: Callable[[bool], None]) -> None:
        """Call `then`, with whether anything arrived, once all has or the deadline has passed."""
        busy = max(len(self._fetches), self._surveys) >= MAX_FETCHES
        if busy or not self._health.may_try("reading"):
            return then(False)
        table, now = self._cache.refreshed(namespace, keys), self._clock()
        is_hybrid = len({not group.window_chunks for group in namespace.groups}) == 2
        stop_at = now + self._deadline_s / 2 if is_hybrid else math.inf
        fetch = _Fetch(namespace, keys, then, table, now, now + self._deadline_s, stop_at)
        if self._health.is_failing("reading"):
            then(False)  # the survey only finds out whether L2 is back; nobody waits for it
        else:
            self._fetches.append(fetch)
        self._start_survey(fetch, self._survey, self._surveyed)

    def advance(self) -> None:
        """Start the reads that may start, and end the fetches that are complete or late."""
        now = self._clock()
        self._share_out_reads(now)
        for fetch in list(self._fetches):
            late = now >= fetch.ends_at
            if late and self._is_silent_since(fetch.started_at):
                reason = f"no answer in {self._deadline_s:g} s; check it, or raise --l2-deadline-s"
                self._health.failed("reading", reason)
            if late or (fetch.wanted is not None and not fetch.wanted and not fetch.awaited):
                self._fetches.remove(fetch)
                fetch.then(fetch.gained)
            elif fetch.wanted and now >= fetch.next_stop_at:
                fetch.next_stop_at = math.inf  # until this one is planned
                survey = functools.partial(self._survey_windows, end=fetch.wanted[0][0])
                self._start_survey(fetch, survey, self._stop_surveyed)

    def give_up(self) -> None:
        """End every fetch now, with what it has got so far."""
        while self._fetches:
            self._fetches.pop().then(False)

    def _is_silent_since(self, moment: float) -> bool:
        """Whether L2 has been silent since then. While reads are out, only their end counts."""
        return (self._read_ended_at if self._reading else self._answered_at) < moment

    def _is_foreign(self, name: str) -> bool:
        return self._clock() < self._foreign.get(name, 0)

    def _start_survey(
        self,
        fetch: _Fetch,
        survey: Callable[[_Fetch], Wanted],
        then: Callable[[_Fetch, Wanted], None],
    ) -> None:
        def ended(outcome: Future[Wanted]) -> None:
            self._surveys -= 1
            error = outcome.exception()
            if error:
                self._health.failed("reading", explain(error))
            elif self._clock() < fetch.ends_at and not self._is_silent_since(fetch.started_at):
                self._health.worked("reading")
            then(fetch, [] if error else outcome.result())
            self.advance()

        self._surveys += 1
        when_done(self._surveyors.submit(lambda: survey(fetch)), self._post, ended)

    def _has(self, fetch: _Fetch, number: int, chunk: int) -> bool:
        if is_whole(fetch.table[number][chunk]):
            return True
        name = name_of(fetch.key(number, chunk))
        if self._clock() > fetch.ends_at or self._is_foreign(name):
            return False
        # Windows take a probe each, so what a late survey learned must serve the next.
        found = bool(fetch.namespace.groups[number].window_chunks and self._backend.knows(name))
        found = found or self._backend.has(name)
        self._answered_at = self._clock()
        return found

    def _survey(self, fetch: _Fetch) -> Wanted:
        """On a thread, find how far L2 can take the hit, and list the entries that this needs."""
        groups, end = fetch.namespace.groups, len(fetch.table[0])
        for number, (group, row) in enumerate(zip(groups, fetch.table, strict=True)):
            if not group.window_chunks:
                first = next((chunk for chunk in range(end) if not is_whole(row[chunk])), end)
                end = _first_gap(functools.partial(self._has, fetch, number), first, end)
        end = self._resume_point(fetch, end)
        return sorted((c, n) for n, group in enumerate(groups) for c in group.needed_chunks(end))

    def _survey_windows(self, fetch: _Fetch, end: int) -> Wanted:
        end, groups = self._resume_point(fetch, end), enumerate(fetch.namespace.groups)
        return [(c, n) for n, g in groups if g.window_chunks for c in g.needed_chunks(end)]

    def _resume_point(self, fetch: _Fetch, end: int) -> int:
        has = functools.cache(functools.partial(self._has, fetch))
        return resume_point(fetch.namespace.groups, end, has)

    def _surveyed(self, fetch: _Fetch, wanted: Wanted) -> None:
        fetch.wanted = collections.deque(wanted)

    def _stop_surveyed(self, fetch: _Fetch, windows: Wanted) -> None:
        fetch.next_stop_at = (self._clock() + fetch.ends_at) / 2
        if fetch.wanted:
            fetch.wanted.extendleft(windows)

    def _share_out_reads(self, now: float) -> None:
        """Let the fetches start one read each in turn, until none can start another."""
        turns = collections.deque(fetch for fetch in self._fetches if now < fetch.ends_at)
        while turns:
            fetch, reads = turns.popleft(), len(self._reading)
            while fetch.wanted and len(self._reading) == reads and self._take_next(fetch):
                pass
            if len(self._reading) > reads:
                turns.append(fetch)
                self._fetches.remove(fetch)
                self._fetches.append(fetch)

    def _take_next(self, fetch: _Fetch) -> bool:
        """Deal with the next wanted entry, unless it has to wait its turn."""
        assert fetch.wanted
        chunk, number = fetch.wanted[0]
        group, entries = fetch.namespace.groups[number], self._cache.index.entries
        key, size_bytes = fetch.key(number, chunk), entry_bytes(group)
        entry = entries.find(key)
        if not entry and not self._is_foreign(name_of(key)):
            if not self._has_turn(size_bytes):
                return False
            parent_key = fetch.key(number, chunk - 1) if chunk and not group.window_chunks else None
            entry = self._cache.admit(key, group, parent_key)
            if entry:
                self._reading[entry] = size_bytes
                self._start_read(entry, Object(key, fetch.namespace.chunk_tokens, group))
        fetch.wanted.popleft()
        if entry and entry in self._reading:  # whichever request asked first
            fetch.awaited.add(entry)
        elif not is_whole(entry):
            fetch.wanted.clear()
        return True

    def _has_turn(self, size_bytes: int) -> bool:
        arena = self._cache.index.arena
        if arena.free_bytes < size_bytes and arena.size_bytes < self._l1.capacity_bytes:
            return False  # room that is about to come beats evicting
        held_bytes = sum(self._reading.values()) + size_bytes
        return not self._reading or (
            len(self._reading) < _THREADS and held_bytes * _SHARE_OF_L1 <= self._l1.capacity_bytes
        )

    def _start_read(self, entry: Entry, stored: Object) -> None:
        def read() -> None:
            try:
                with self._backend.open(stored.name) as source:
                    stored.unpack(source, self._l1.pool.array, entry.extents)
            except BadObject as fault:
                if fault.ours:
                    self._backend.discard(stored.name)
                raise

        ended = functools.partial(self._read_ended, entry, stored)
        when_done(self._readers.submit(read), self._post, ended)

    def _read_ended(self, entry: Entry, stored: Object, read: Future[None]) -> None:
        error = read.exception()
        del self._reading[entry]
        self._answered_at = self._read_ended_at = self._clock()
        arrived = self._cache.settle(entry, filled=error is None)
        self.fetched += arrived
        if isinstance(error, BadObject):
            self.bad_objects += 1
            log.warning("the L2 object %s %s, so it is a miss", stored.name, error)
            if not error.ours:  # it stays, and must not cost an eviction at every lookup
                self._foreign[stored.name] = self._clock() + _FOREIGN_S
                if len(self._foreign) > _MAX_FOREIGN:
                    del self._foreign[next(iter(self._foreign))]
        elif not error or isinstance(error, NoSuchObject):
            self._health.worked("reading")
        else:
            self._health.failed("reading", explain(error))
        for fetch in self._fetches:
            if entry in fetch.awaited:
                fetch.awaited.remove(entry)
                fetch.gained |= arrived
                if not arrived and fetch.wanted:
                    fetch.wanted.clear()
        self.advance()


def _first_gap(has: Callable[[int], bool], first: int, end: int) -> int:
    """Find the first chunk that L2 lacks.

    L2 keeps heads longer than tails, so a few probes find the end. A hole shows when it is read.
    """
    if first == end or not has(first):
        return first
    if has(end - 1):
        return end
    return bisect.bisect_left(range(end), True, lo=first, key=lambda chunk: not has(chunk))
