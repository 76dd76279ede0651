"""A handler for each request. All of it runs on the loop's thread, but for the copies."""

import collections
import functools
import itertools
import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec.structs import replace

from kvshm.server.cache.cache import Cache, entry_bytes, hit_chunks
from kvshm.server.cache.keys import key_prefixes
from kvshm.server.config import Config
from kvshm.server.l1 import L1
from kvshm.server.optional.announced_stores import AnnouncedStores
from kvshm.server.optional.clearing import Clearing
from kvshm.server.optional.removals import Removals
from kvshm.server.runtime import Runtime
from kvshm.server.sessions import MAX_SESSIONS, LeaseState, OpenLease, ServerSession, Sessions
from kvshm.server.status.models import Models
from kvshm.server.status.report import StatusReport
from kvshm.server.tasks import Respond, Resume, Steps, Task, advance
from kvshm.shm_layout.errors import Error
from kvshm.shm_layout.key import KeySegment
from kvshm.transport.copy.plan import Direction, Ints, Wait
from kvshm.transport.protocol import messages as m
from kvshm.transport.protocol.leasing import CopyingSide, granted_blocks

if TYPE_CHECKING:
    from kvshm.server.l2.tier import Tier

log = logging.getLogger(__name__)

_GLANCE_ENTRIES = 16_384

Grant = m.Reserved | m.Found


class Service:
    def __init__(
        self,
        config: Config,
        key: KeySegment,
        l1: L1,
        runtime: Runtime,
    ) -> None:
        post, clock = runtime.post, runtime.clock
        self.cache = Cache(config.eviction_policy, clock)
        self.sessions = Sessions(key, config.gid, self.cache, l1, runtime)
        self.models = Models()
        self.cache.index.listeners.append(self.models)
        self.stats = StatusReport(config, self.cache, l1, self.sessions, self.models)
        self.l2: Tier | None = None
        self._config, self._l1, self._clock = config, l1, clock
        self._expected = AnnouncedStores(self.cache, clock)
        self._clearing = Clearing(self.cache.index, self.models, self.stats.misses, post)
        self._removals = Removals(self.cache)
        self._lease_numbers = itertools.count(1)
        self._early_stores: collections.deque[tuple[m.Store, Resume]] = collections.deque()
        self._handlers: dict[type, Callable[[int, Any], Task]] = {
            m.Hello: self._hello,
            m.Register: self._register,
            m.Describe: self._describe,
            m.Probe: self._probe,
            m.Unregister: self.sessions.unregister,
            m.Heartbeat: self._heartbeat,
            m.Lookup: self._lookup,
            m.Announce: self._announce,
            m.Retain: self._retain,
            m.EndRetention: self._end_retention,
            m.Store: self._lend,
            m.Retrieve: self._lend,
            m.Copy: self._copy,
            m.Commit: self._commit,
            m.Release: self._release,
            m.Follow: self._follow,
            m.Status: self._report,
            m.Clear: self._clear,
        }

    def handle(self, session: int, body: m.Body, respond: Respond) -> None:
        advance(self._handlers[type(body)](session, body), respond)

    def status(self) -> dict[str, Any]:
        return self.stats.report() | (self.l2.status() if self.l2 else {})

    def glance(self, number: int, body: m.Body) -> m.Done | None:
        """For the deputy's thread. A hit is only advice, so a changing index does no harm."""
        if isinstance(body, m.Heartbeat | m.Lookup):
            self._active(number)
            if isinstance(body, m.Heartbeat):
                return m.Done()
            if len(body.keys) * len(body.namespace.groups) <= _GLANCE_ENTRIES * m.KEY_BYTES:
                hit = hit_chunks(body.namespace, self.cache.table(body.namespace, body.keys))
                if hit * m.KEY_BYTES == len(body.keys) or not (self.l2 or body.wait_s):
                    return m.Done(hit)
        return None

    def grow(self) -> None:
        """Take in the slices that have become ready, and resume the stores that waited for them."""
        arena = self.cache.index.arena
        if ready_bytes := self._l1.pool.ready_bytes - arena.size_bytes:
            arena.grow(ready_bytes)
        while self._early_stores and not self._is_early(self._early_stores[0][0]):
            self._early_stores.popleft()[1]()
        if self.l2:
            self.l2.tick()

    def tick(self) -> None:
        self.sessions.dismiss_dead()
        self._expected.tick()
        self.stats.misses.catch_up()
        if self.l2:
            self.l2.tick()

    def stop(self) -> None:
        if self.l2:
            self.l2.stop_reading()
        self.sessions.dismiss_all()

    def _active(self, number: int) -> ServerSession:
        session = self.sessions.find(number)
        session.check()
        return session

    def _hello(self, *_: object) -> Task:
        deadline_s = self._config.l2_deadline_s if self.l2 else 0.0
        yield m.Welcome(self._config.chunk_size, m.RELEASE, deadline_s, self._l1.capacity_bytes)

    def _register(self, number: int, register: m.Register) -> Task:
        yield from self.sessions.register(number, register)
        if register.engine_report:
            session = self.sessions.find(number)
            self.stats.engines.describe(session, register.engine_report, self.sessions.present())

    def _describe(self, number: int, describe: m.Describe) -> Task:
        session = self.sessions.find(number)
        self.stats.engines.describe(session, describe.engine_report, self.sessions.present())
        yield m.Done()

    def _follow(self, number: int, follow: m.Follow) -> Task:
        self._active(number)
        yield self._removals.changes(follow)

    def _report(self, *_: object) -> Task:
        yield m.Report(self.status())

    def _clear(self, _: int, clear: m.Clear) -> Task:
        return self._clearing.clear(clear, self.l2)

    def _heartbeat(self, number: int, _: m.Heartbeat) -> Task:
        self._active(number)
        yield m.Done()

    def _probe(self, number: int, _: m.Probe) -> Task:
        session = self._active(number)
        session.check_may_queue()
        if not (echo := session.echo):
            raise Error("the server has no part in this route's copies")
        error = yield session.on_lane(Direction.LOAD, lambda: echo)
        yield m.Refusal(str(error)) if error else m.Done()

    def _announce(self, number: int, announce: m.Announce) -> Task:
        self._active(number)
        self._expected.announce(announce.store)
        yield m.Done()

    def _retain(self, number: int, retain: m.Retain) -> Task:
        self._active(number)
        self.cache.retain_all(retain.namespace, retain.keys, retain.retentions)
        yield m.Done()

    def _end_retention(self, number: int, end: m.EndRetention) -> Task:
        self._active(number)
        self.cache.release_retained(end.name)
        yield m.Done()

    def _lookup(self, number: int, lookup: m.Lookup) -> Task:
        session = self._active(number)
        if lookup.wait_s:
            yield functools.partial(self._expected.wait, lookup)
        if self.l2:
            yield functools.partial(self.l2.before_reading, lookup.namespace, lookup.keys)
        chunks = self.cache.lookup(lookup.namespace, lookup.keys, lookup.repeated)
        yield m.Done(chunks)
        self.stats.count_lookup(session, lookup, chunks)

    def _lend(self, number: int, request: m.Store | m.Retrieve) -> Task:
        session = self._active(number)
        grant = yield from self._grant(session, request)
        yield grant
        if (opened := session.leases.get(grant.lease)) and opened.store:
            self.cache.index.note_reserved(opened.lease.entries)

    def _copy(self, number: int, copy: m.Copy) -> Task:
        session = self._active(number)
        if not (session.route and session.end):
            raise Error("the server has no part in this route's copies")
        if any(len(ids) % 8 for ids in copy.block_ids):
            raise Error("block ids must be 64-bit integers")
        grant = yield from self._grant(session, copy.request, copy.whole)
        if not grant.lease:  # there is nothing to copy
            yield grant
        elif session.route.copier is CopyingSide.SERVER:
            yield from self._copy_alone(session, copy, grant)
        else:
            yield from self._copy_with_client(session, grant)

    def _copy_alone(self, session: ServerSession, copy: m.Copy, grant: Grant) -> Task:
        """The server reaches the client's blocks, and answers when the copy has ended."""
        opened = session.leases[grant.lease]
        offered = [np.frombuffer(ids, "<i8") for ids in copy.block_ids]
        blocks = functools.partial(granted_blocks, copy.request, grant, offered)
        error = yield from self._run_copy(session, grant.lease, blocks)
        if error:
            yield m.Refusal(str(error))
        elif opened.store:  # its lease lasts until the client commits
            yield replace(grant, extents=b"")
        else:
            if grant.lease in session.leases:
                self.cache.release(session.pop_lease(grant.lease))
            yield replace(grant, lease=0, extents=b"")
            self._count(session, opened, opened.loaded_tokens)

    def _copy_with_client(self, session: ServerSession, grant: Grant) -> Task:
        """The client needs the grant to do its part, so the answer goes out before the copy.

        That answer cannot tell of a failure. The client learns of one from its `Commit` or
        `Release`, which waits for this copy and is refused if the lease has gone.
        """
        yield grant
        if (yield from self._run_copy(session, grant.lease, tuple)):
            self.sessions.dismiss(session)  # or the client's part could wait for ever

    def _run_copy(
        self, session: ServerSession, number: int, blocks: Callable[[], Sequence[Ints]]
    ) -> Steps[Error | None]:
        """Run the server's part of a copy on the session's thread. A failure ends the lease."""
        opened, end = session.leases[number], session.end
        lease = opened.lease
        assert end

        def begin() -> Wait:
            session.check()
            return end.begin(lease.direction, number, lease.extents, blocks())

        opened.state = LeaseState.COPYING
        error: Error | None = yield session.on_lane(lease.direction, begin)
        opened.state = LeaseState.COPIED
        if error:
            log.warning("a %s for %r failed: %s", lease.direction, session.label, error)
            self.cache.release(session.pop_lease(number))
        resume, opened.after_copy = opened.after_copy, None
        if resume:
            resume()
        return error

    def _commit(self, number: int, commit: m.Commit) -> Task:
        session = self._active(number)
        opened = yield from _when_idle(session, commit.lease)
        if not (opened and opened.store) or (session.end and opened.state is not LeaseState.COPIED):
            raise Error(f"lease {commit.lease} is not a store that has been copied")
        chunks = self.cache.commit(session.pop_lease(commit.lease))
        yield m.Done(chunks)
        self._count(session, opened, chunks * opened.lease.chunk_tokens)
        self._expected.committed(opened.lease)
        if chunks:
            self.stats.misses.stored(opened.store)
        if self.l2:
            self.l2.committed(opened.store, opened.lease)

    def _release(self, number: int, release: m.Release) -> Task:
        session = self.sessions.find(number)
        opened = yield from _when_idle(session, release.lease)
        if opened:
            self.cache.release(session.pop_lease(release.lease))
        elif release.used:
            raise Error("the server's part of this load failed or was cut off; its log says why")
        yield m.Done()
        if opened and release.used and not opened.store:
            self._count(session, opened, opened.loaded_tokens)

    def _grant(
        self, session: ServerSession, request: m.Store | m.Retrieve, whole: bool = False
    ) -> Steps[m.Reserved | m.Found]:
        self.models.name(key_prefixes(request.namespace)[0][:-1], session.label, session.engine)
        if isinstance(request, m.Store):
            return (yield from self._reserve(session, request))
        if self.l2:
            yield functools.partial(self.l2.before_reading, request.namespace, request.keys)
        session.check_may_lease(request.namespace)
        chunks, lease = self.cache.find(request, session.rank)
        if not lease.entries or (whole and chunks * m.KEY_BYTES < len(request.keys)):
            self.cache.release(lease)
            log.info("retrieved 0 tokens for %r: a miss", session.label)
            return m.Found(0, chunks, b"")
        tokens = max(0, chunks * lease.chunk_tokens - request.own_tokens)
        number = self._hold(session, OpenLease(lease, self._clock(), None, tokens))
        return m.Found(number, chunks, lease.extents)

    def _reserve(self, session: ServerSession, store: m.Store) -> Steps[m.Reserved]:
        # All in order, since a store may hang from the one before it.
        early = self._early_stores
        if (early or self._is_early(store)) and len(early) < MAX_SESSIONS:
            yield lambda resume: early.append((store, resume))
        session.check_may_lease(store.namespace)
        lease, unfit = self.cache.reserve(store, session.rank)
        if unfit:
            log.warning(
                "%d chunks from %r did not fit in L1; raise --l1-size-gb", unfit, session.label
            )
        elif not lease.entries:
            reason = "the start of the prompt is missing" if lease.headless else "nothing new"
            log.info("stored 0 tokens for %r: %s", session.label, reason)
        if not (lease.entries or lease.headless):  # else it counts once it is committed
            self.stats.misses.stored(store)
        number = self._hold(session, OpenLease(lease, self._clock(), store)) if lease.entries else 0
        return m.Reserved(number, lease.chunks, lease.extents, unfit, lease.headless)

    def _is_early(self, store: m.Store) -> bool:
        """Room that is about to come beats evicting."""
        arena = self.cache.index.arena
        if arena.size_bytes >= self._l1.capacity_bytes:
            return False
        offers = zip(store.namespace.groups, store.chunks, strict=False)
        return sum(entry_bytes(group) * len(chunks) for group, chunks in offers) > arena.free_bytes

    def _hold(self, session: ServerSession, opened: OpenLease) -> int:
        session.add_lease(number := next(self._lease_numbers), opened)
        return number

    def _count(self, session: ServerSession, opened: OpenLease, tokens: int) -> None:
        self.stats.count_transfer(session, opened.lease, tokens, self._clock() - opened.since)


def _when_idle(session: ServerSession, number: int) -> Steps[OpenLease | None]:
    """A ring's client may have done its part before the server has."""
    if (opened := session.leases.get(number)) and opened.state is LeaseState.COPYING:
        if opened.after_copy:
            raise Error(f"lease {number} is being ended already")
        yield functools.partial(setattr, opened, "after_copy")
    return session.leases.get(number)
