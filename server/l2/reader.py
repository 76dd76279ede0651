"""Brings the rest of a prefix from L2 into L1, under a deadline (`deadline.py`).

First a survey finds how far L2 can take the hit, so that a miss evicts nothing. Then the missing
entries are read straight into L1, head first and several at once. Fetches take turns.

A hit of a window or recurrent model also needs the windows at its end, which come last. So a fetch
that is running out of time makes a *stop*: it reads the windows at the chunk that it has reached.
One that has lost its race with the prefill gets extra time for a last stop, or all would be wasted.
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
from typing import NamedTuple

from kvshm.server.cache.cache import Cache, entry_bytes, hit_chunks, is_whole, resume_point
from kvshm.server.cache.index import Entry, Table
from kvshm.server.cache.keys import entry_key, key_prefixes
from kvshm.server.l1 import L1
from kvshm.server.l2.backend import Backend, NoSuchObject, explain
from kvshm.server.l2.deadline import Deadline
from kvshm.server.l2.health import Health
from kvshm.server.l2.objects import BadObject, Object, name_of
from kvshm.server.l2.workers import Workers
from kvshm.server.tasks import Post, when_done
from kvshm.transport.protocol.messages import KEY_BYTES, MAX_CHUNKS, Namespace

log = logging.getLogger(__name__)

MAX_FETCHES = 1024
_THREADS = 8
_FOREIGN_S = 600
_MAX_FOREIGN = 4096
_WARNING_INTERVAL_S = 60.0
_SHARE_OF_L1 = 4  # reads under way hold at most a quarter of it, in case they hang

Wanted = list[tuple[int, int]]  # chunk and group


class Prefill(NamedTuple):
    """What an engine would do in place of waiting for a fetch."""

    session: int  # the fetches of one would share its compute
    tokens_per_s: float
    own_tokens: int  # which it has already


@dataclass(eq=False)
class _Read:
    """One entry on its way into L1."""

    size_bytes: int
    arrived_bytes: int = 0  # counted up by the thread that reads
    credited_bytes: int = 0  # to the deadlines

    def note_bytes(self, count: int) -> None:
        self.arrived_bytes += count


@dataclass(eq=False)
class _Fetch:
    """The work for one lookup or load that waits for L2."""

    namespace: Namespace
    keys: bytes
    then: Callable[[bool], None]
    table: Table  # as it was at the start
    deadline: Deadline
    prefill: Prefill | None
    wanted: collections.deque[tuple[int, int]] | None = None  # once surveyed
    awaited: set[Entry] = field(default_factory=set)
    gained: bool = False
    is_planning_stop: bool = False

    @property
    def is_hybrid(self) -> bool:
        return len({not group.window_chunks for group in self.namespace.groups}) == 2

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
        self._reading: dict[Entry, _Read] = {}
        self._surveys = 0
        self._answered_at = 0.0
        self._read_at = 0.0  # when a read last got on
        self._warned_of_room_at = -math.inf
        self._foreign: dict[str, float] = {}  # names to pass over, and until when
        self._surveyors, self._readers = Workers(_THREADS, "survey"), Workers(_THREADS, "read")

    def fetch(
        self,
        namespace: Namespace,
        keys: bytes,
        then: Callable[[bool], None],
        prefill: Prefill | None = None,
    ) -> None:
        """Call `then`, with whether anything arrived, once all has or the deadline has passed."""
        busy = max(len(self._fetches), self._surveys) >= MAX_FETCHES
        if busy or not self._health.may_try("reading"):
            return then(False)
        table = self._cache.refreshed(namespace, keys)
        deadline = Deadline(self._clock(), self._deadline_s)
        fetch = _Fetch(namespace, keys, then, table, deadline, prefill)
        if self._health.is_failing("reading"):
            then(False)  # the survey only finds out whether L2 is back; nobody waits for it
        else:
            self._fetches.append(fetch)
        self._start_survey(fetch, self._survey, self._surveyed)

    def advance(self) -> None:
        """Start the reads that may start, and end the fetches that are complete or late."""
        now = self._clock()
        self._credit_arrivals(now)
        self._share_out_reads(now)
        for fetch in list(self._fetches):
            if fetch.wanted is not None and not fetch.wanted and not fetch.awaited:
                self._end(fetch)
            elif now >= fetch.deadline.ends_at:
                self._time_out(fetch, now)
            elif fetch.wanted and fetch.deadline.is_stop_due(now) and fetch.is_hybrid:
                self._plan_stop(fetch, fetch.wanted[0][0])

    def give_up(self) -> None:
        """End every fetch now, with what it has got so far."""
        while self._fetches:
            self._fetches.pop().then(False)

    def _end(self, fetch: _Fetch) -> None:
        self._fetches.remove(fetch)
        fetch.then(fetch.gained)

    def _time_out(self, fetch: _Fetch, now: float) -> None:
        if not (fetch.is_hybrid and fetch.deadline.extend_for_last_stop(now)):
            if self._is_silent(now):
                reason = f"no answer in {self._deadline_s:g} s; check it, or raise --l2-deadline-s"
                self._health.failed("reading", reason)
            return self._end(fetch)
        groups = fetch.namespace.groups
        ahead = (chunk for chunk, number in fetch.wanted or () if not groups[number].window_chunks)
        if (reached := next(ahead, None)) is not None:
            fetch.wanted = None
            survey = functools.partial(self._survey_windows, end=reached)
            self._start_survey(fetch, survey, self._last_stop_surveyed)

    def _plan_stop(self, fetch: _Fetch, chunk: int) -> None:
        if not fetch.is_planning_stop:
            fetch.is_planning_stop = True
            survey = functools.partial(self._survey_windows, end=chunk)
            self._start_survey(fetch, survey, self._stop_surveyed)

    def _credit_arrivals(self, now: float) -> None:
        """Give each fetch the time that the new bytes have earned for any fetch of its engine."""
        by_session = collections.Counter[int]()
        racing = [(fetch, fetch.prefill.session) for fetch in self._fetches if fetch.prefill]
        for entry, read in self._reading.items():
            if new_bytes := read.arrived_bytes - read.credited_bytes:
                read.credited_bytes += new_bytes
                self._read_at = now
                for session in {session for fetch, session in racing if entry in fetch.awaited}:
                    by_session[session] += new_bytes
        for fetch, session in racing:
            if by_session[session]:
                fetch.deadline.note_arrival(by_session[session], now)

    def _is_silent(self, now: float) -> bool:
        """Whether L2 has been silent for a whole deadline. While reads are out, only they count."""
        return (self._read_at if self._reading else self._answered_at) + self._deadline_s <= now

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
            error, now = outcome.exception(), self._clock()
            if error:
                self._health.failed("reading", explain(error))
            elif now < fetch.deadline.ends_at and not self._is_silent(now):
                self._health.worked("reading")
            then(fetch, [] if error else outcome.result())
            self.advance()

        self._surveys += 1
        when_done(self._surveyors.submit(lambda: survey(fetch)), self._post, ended)

    def _has(self, fetch: _Fetch, number: int, chunk: int) -> bool:
        if is_whole(fetch.table[number][chunk]):
            return True
        name = name_of(fetch.key(number, chunk))
        if self._clock() > fetch.deadline.ends_at or self._is_foreign(name):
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
        if end > (fitting := _fitting_chunks(fetch.namespace, self._l1.capacity_bytes)):
            end = fitting
            self._post(functools.partial(self._warn_of_room, fetch, end))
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
        if not (fetch.prefill and wanted):
            return
        namespace, end = fetch.namespace, wanted[-1][0] + 1
        in_l1_tokens = hit_chunks(namespace, fetch.table) * namespace.chunk_tokens
        tokens = end * namespace.chunk_tokens - max(in_l1_tokens, fetch.prefill.own_tokens)
        lacking = (number for chunk, number in wanted if not is_whole(fetch.table[number][chunk]))
        size_bytes = sum(entry_bytes(namespace.groups[number]) for number in lacking)
        if tokens > 0 and size_bytes:
            fetch.deadline.race(tokens / fetch.prefill.tokens_per_s, size_bytes)

    def _stop_surveyed(self, fetch: _Fetch, windows: Wanted) -> None:
        fetch.is_planning_stop = False
        fetch.deadline.note_stop(self._clock())
        if fetch.wanted:
            fetch.wanted.extendleft(windows)

    def _last_stop_surveyed(self, fetch: _Fetch, windows: Wanted) -> None:
        fetch.wanted = collections.deque(windows)

    def _share_out_reads(self, now: float) -> None:
        """Let the fetches start one read each in turn, until none can start another."""
        turns = collections.deque(fetch for fetch in self._fetches if now < fetch.deadline.ends_at)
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
                self._reading[entry] = _Read(size_bytes)
                self._start_read(entry, Object(key, fetch.namespace.chunk_tokens, group))
            elif self._cache.index.arena.free_bytes < size_bytes:
                self._warn_of_room(fetch, chunk)
        fetch.wanted.popleft()
        if entry and entry in self._reading:  # whichever request asked first
            fetch.awaited.add(entry)
        elif not is_whole(entry):
            fetch.wanted.clear()
        return True

    def _warn_of_room(self, fetch: _Fetch, chunks: int) -> None:
        now, chunk_tokens = self._clock(), fetch.namespace.chunk_tokens
        if now >= self._warned_of_room_at + _WARNING_INTERVAL_S:
            self._warned_of_room_at = now
            log.warning(
                "a hit from L2 is cut short at %d of %d tokens, as L1 has no room for more; "
                "raise --l1-size-gb",
                chunks * chunk_tokens,
                len(fetch.keys) // KEY_BYTES * chunk_tokens,
            )

    def _has_turn(self, size_bytes: int) -> bool:
        arena = self._cache.index.arena
        if arena.free_bytes < size_bytes and arena.size_bytes < self._l1.capacity_bytes:
            return False  # room that is about to come beats evicting
        held_bytes = sum(read.size_bytes for read in self._reading.values()) + size_bytes
        return not self._reading or (
            len(self._reading) < _THREADS and held_bytes * _SHARE_OF_L1 <= self._l1.capacity_bytes
        )

    def _start_read(self, entry: Entry, stored: Object) -> None:
        note_bytes = self._reading[entry].note_bytes

        def read() -> None:
            try:
                with self._backend.open(stored.name) as source:
                    stored.unpack(source, self._l1.pool.array, entry.extents, note_bytes)
            except BadObject as fault:
                if fault.ours:
                    self._backend.discard(stored.name)
                raise

        ended = functools.partial(self._read_ended, entry, stored)
        when_done(self._readers.submit(read), self._post, ended)

    def _read_ended(self, entry: Entry, stored: Object, read: Future[None]) -> None:
        error = read.exception()
        self._answered_at = self._read_at = now = self._clock()
        self._credit_arrivals(now)
        del self._reading[entry]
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


def _fitting_chunks(namespace: Namespace, capacity_bytes: int) -> int:
    """The longest hit that an L1 of this size can hold."""

    def hit_bytes(chunks: int) -> int:
        return sum(len(it.needed_chunks(chunks)) * entry_bytes(it) for it in namespace.groups)

    return bisect.bisect_right(range(MAX_CHUNKS + 1), capacity_bytes, key=hit_bytes) - 1


def _first_gap(has: Callable[[int], bool], first: int, end: int) -> int:
    """Find the first chunk that L2 lacks.

    L2 keeps heads longer than tails, so a few probes find the end. A hole shows when it is read.
    """
    if first == end or not has(first):
        return first
    if has(end - 1):
        return end
    return bisect.bisect_left(range(end), True, lo=first, key=lambda chunk: not has(chunk))
