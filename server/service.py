"""The service: a handler for each request that a plain store or load needs.

A client *leases* space in L1, the bytes are copied, and the lease ends. Which requests that takes
depends on who copies, and that is a property of the session's route:

    who copies           store                      load
    the client           Store, (copy), Commit      Retrieve, (copy), Release
    the server           Copy, Commit               Copy
    both, by a ring      Copy, (copy), Commit       Copy, (copy), Release

The answer that names a lease, `Reserved` or `Found`, is a *grant*. A handler is a generator that
yields its one answer, and yields a pause where it has to wait (`tasks.py`). All of this runs on the
loop's thread, but for the server's copies, which run on the session's lanes.

Everything else that the server does is a feature that plugs in here (`feature.py`).
"""

import functools
import itertools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from kvshm.server.cache.cache import Cache
from kvshm.server.feature import Feature, Handler
from kvshm.server.l1 import L1
from kvshm.server.runtime import ServerRuntime
from kvshm.server.sessions import LeaseState, OpenLease, ServerSession, Sessions
from kvshm.server.store_queue import StoreQueue
from kvshm.server.tasks import Respond, Steps, Task, advance, in_steps
from kvshm.shm_layout.errors import Error
from kvshm.transport.copy.plan import Direction, Ints, Wait
from kvshm.transport.protocol import messages as m
from kvshm.transport.protocol.leasing import CopyingSide, granted_blocks

log = logging.getLogger(__name__)

Grant = m.Reserved | m.Found  # its `lease` is 0 if there is nothing to copy


class Service:
    """Answers requests from the cache and the sessions, and tells the features what happened."""

    def __init__(
        self,
        cache: Cache,
        sessions: Sessions,
        l1: L1,
        runtime: ServerRuntime,
        chunk_tokens: int,
        l2_deadline_s: float,
    ) -> None:
        self.cache, self.sessions = cache, sessions
        self._l1, self._post, self._clock = l1, runtime.post, runtime.clock
        self._welcome = m.Welcome(chunk_tokens, m.RELEASE, l2_deadline_s)
        self._stores = StoreQueue(cache, l1, runtime.post)
        self._lease_numbers = itertools.count(1)
        self._features: list[Feature] = []
        self._handlers: dict[type, Handler] = {
            m.Hello: self._hello,
            m.Register: self._register,
            m.Probe: self._probe,
            m.Heartbeat: self._heartbeat,
            m.Unregister: sessions.unregister,
            m.Status: self._report,
            m.Lookup: self._lookup,
            m.Store: self._lend,
            m.Retrieve: self._lend,
            m.Copy: self._copy,
            m.Commit: self._commit,
            m.Release: self._release,
        }

    def plug_in(self, feature: Feature) -> None:
        self._features.append(feature)
        self._handlers.update(feature.handlers())

    def handle(self, session: int, body: m.Body, respond: Respond) -> None:
        """Begin to serve a request. `respond` is called exactly once, now or later."""
        advance(self._handlers[type(body)](session, body), respond)

    def status(self) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for feature in self._features:
            fields |= feature.status()
        return fields

    def grow(self) -> None:
        """Take in the part of the pool that has become ready, and resume what waited for it."""
        arena = self.cache.index.arena
        if self._l1.pool.ready_bytes > arena.size_bytes:
            arena.grow(self._l1.pool.ready_bytes - arena.size_bytes)
        self._stores.pool_grew()
        for feature in self._features:
            feature.pool_grew()

    def tick(self) -> None:
        self.sessions.dismiss_dead()
        for feature in self._features:
            feature.tick()

    def stop(self) -> None:
        """Begin to shut down. The loop must go on until every session has drained."""
        for feature in self._features:
            feature.stop()
        self.sessions.dismiss_all()

    def close(self) -> None:
        self.stop()  # should the loop itself have failed, no thread is left waiting
        for feature in self._features:
            feature.close()

    # Sessions

    def _hello(self, *_: object) -> Task:
        yield replace(self._welcome, pool_bytes=self._l1.capacity_bytes)

    def _register(self, number: int, register: m.Register) -> Task:
        session = yield from self.sessions.register(number, register)
        yield m.Done()
        for feature in self._features:
            feature.registered(session, register)

    def _probe(self, number: int, _: m.Probe) -> Task:
        """Run the server's part of the test copy, by which a new client checks its route."""
        session = self.sessions.active(number)
        session.check_may_queue()
        echo = session.echo
        if not echo:
            raise Error("the server has no part in this route's copies")
        error = yield session.on_lane(Direction.LOAD, lambda: echo)
        yield m.Refusal(str(error)) if error else m.Done()

    def _heartbeat(self, number: int, _: m.Heartbeat) -> Task:
        self.sessions.active(number)
        yield m.Done()

    def _report(self, *_: object) -> Task:
        yield m.Report(self.status())

    # Lookups, stores and loads

    def _lookup(self, number: int, lookup: m.Lookup) -> Task:
        session = self.sessions.active(number)
        yield from self._before_reading(session, lookup)
        chunks = self.cache.lookup(lookup.namespace, lookup.keys, lookup.repeated)
        answer = m.Done(chunks, branch_chunks=self.cache.branch_chunks(lookup, chunks))
        for feature in self._features:
            feature.add_to_answer(session, lookup, answer)
        yield answer
        for feature in self._features:
            feature.looked_up(session, lookup, chunks)

    def _lend(self, number: int, request: m.Store | m.Retrieve) -> Task:
        """Lease space to a client that reads or writes L1 by itself."""
        session = self.sessions.active(number)
        grant = yield from self._grant(session, request)
        yield grant
        opened = session.leases.get(grant.lease)
        if opened and opened.store:
            self.cache.index.note_reserved(opened.lease.entries)

    def _copy(self, number: int, copy: m.Copy) -> Task:
        """Lease space, and run the server's part of the copy."""
        session = self.sessions.active(number)
        if not (session.route and session.end):
            raise Error("the server has no part in this route's copies")
        if any(len(ids) % 8 for ids in copy.block_ids):
            raise Error("block ids must be 64-bit integers")
        grant = yield from self._grant(session, copy.request, copy.whole)
        if not grant.lease:
            yield grant
        elif session.route.copying_side is CopyingSide.SERVER:
            yield from self._copy_alone(session, copy, grant)
        else:
            yield from self._copy_with_client(session, grant)

    def _commit(self, number: int, commit: m.Commit) -> Task:
        """End a store's lease, and publish what it wrote."""
        session = self.sessions.active(number)
        opened = yield from session.lease_after_copy(commit.lease)
        if not (opened and opened.store) or (session.end and opened.state is not LeaseState.COPIED):
            raise Error(f"lease {commit.lease} is not a store that has been copied")
        lease = session.pop_lease(commit.lease)
        chunks = yield from in_steps(self.cache.commit(lease), self._post)
        yield m.Done(chunks)
        self._tell_of_transfer(session, opened, chunks * lease.chunk_tokens)
        for feature in self._features:
            feature.store_committed(opened.store, lease, chunks)

    def _release(self, number: int, release: m.Release) -> Task:
        """End a load's lease, or abandon a store. A session that has ended may still do so."""
        session = self.sessions.find(number)
        opened = yield from session.lease_after_copy(release.lease)
        if opened:
            self.cache.release(session.pop_lease(release.lease))
        elif release.used:
            raise Error("the server's part of this load failed or was cut off; its log says why")
        yield m.Done()
        if opened and release.used and not opened.store:
            self._tell_of_transfer(session, opened, opened.loaded_tokens)

    # Leasing

    def _grant(
        self, session: ServerSession, request: m.Store | m.Retrieve, whole: bool = False
    ) -> Steps[Grant]:
        """Lease space for a store or a load, and enter the lease in the session."""
        for feature in self._features:
            feature.transfer_requested(session, request.namespace)
        if isinstance(request, m.Store):
            return (yield from self._grant_store(session, request))
        return (yield from self._grant_load(session, request, whole))

    def _grant_store(self, session: ServerSession, store: m.Store) -> Steps[m.Reserved]:
        lease = yield from self._stores.reserve(session, store)
        number = 0
        if lease.entries:
            number = next(self._lease_numbers)
            session.add_lease(number, OpenLease(lease, self._clock(), store))
        if lease.unfit:
            message = "%d chunks from %r did not fit in L1; raise --l1-size-gb"
            log.warning(message, lease.unfit, session.label)
        elif not lease.entries:
            reason = "the start of the prompt is missing" if lease.headless else "nothing new"
            log.info("stored 0 tokens for %r: %s", session.label, reason)
        for feature in self._features:
            feature.store_reserved(store, lease)
        return m.Reserved(number, lease.chunks, lease.extents, lease.unfit, lease.headless)

    def _grant_load(
        self, session: ServerSession, retrieve: m.Retrieve, whole: bool
    ) -> Steps[m.Found]:
        """With `whole`, a hit that is shorter than the request counts as a miss."""
        yield from self._before_reading(session, retrieve)
        session.check_may_lease(retrieve.namespace)
        chunks, lease = self.cache.find(retrieve, session.rank)
        if retrieve.is_lookup:
            for feature in self._features:
                feature.looked_up(session, m.Lookup(retrieve.namespace, retrieve.keys), chunks)
        if not lease.entries or (whole and chunks * m.KEY_BYTES < len(retrieve.keys)):
            self.cache.release(lease)
            log.info("retrieved 0 tokens for %r: a miss", session.label)
            return m.Found(0, chunks, b"")
        number = next(self._lease_numbers)
        loaded_tokens = max(0, chunks * lease.chunk_tokens - retrieve.own_tokens)
        session.add_lease(number, OpenLease(lease, self._clock(), None, loaded_tokens))
        return m.Found(number, chunks, lease.extents)

    def _before_reading(
        self, session: ServerSession, request: m.Lookup | m.Retrieve
    ) -> Steps[None]:
        for feature in self._features:
            pause = feature.before_reading(session, request)
            if pause:
                yield pause

    # The server's copies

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
            if grant.lease in session.leases:  # unless a `Release` has waited for the copy
                self.cache.release(session.pop_lease(grant.lease))
            yield replace(grant, lease=0, extents=b"")
            self._tell_of_transfer(session, opened, opened.loaded_tokens)

    def _copy_with_client(self, session: ServerSession, grant: Grant) -> Task:
        """The client needs the grant to do its part, so the answer goes out before the copy.

        That answer cannot tell of a failure. The client learns of one from its `Commit` or
        `Release`, which waits for this copy and is refused if the lease has gone.
        """
        yield grant
        error = yield from self._run_copy(session, grant.lease, blocks=lambda: ())
        if error:
            self.sessions.dismiss(session)  # or the client's part could wait for ever

    def _run_copy(
        self, session: ServerSession, number: int, blocks: Callable[[], Sequence[Ints]]
    ) -> Steps[Error | None]:
        """Run the server's part of a copy on the session's lane. A failure ends the lease."""
        opened, end = session.leases[number], session.end
        lease = opened.lease
        assert end

        def begin() -> Wait:
            session.check()
            return end.begin(lease.direction, number, lease.extents, blocks())

        opened.state = LeaseState.COPYING
        error: Error | None = yield session.on_lane(lease.direction, begin)
        if error:
            log.warning("a %s for %r failed: %s", lease.direction, session.label, error)
            self.cache.release(session.pop_lease(number))
        opened.end_copy()
        return error

    def _tell_of_transfer(self, session: ServerSession, opened: OpenLease, tokens: int) -> None:
        seconds = self._clock() - opened.since
        for feature in self._features:
            feature.transferred(session, opened.lease, tokens, seconds)
