"""Answers each request, exactly once. All of it runs on the loop's thread, but for the copies."""

import collections
import functools
import itertools
import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from kvshm.server.cache import Cache, Lease, entry_bytes
from kvshm.server.clients import MAX_CLIENTS, Client, Held, Respond
from kvshm.server.config import Config
from kvshm.server.expected import Expected
from kvshm.server.l1 import L1
from kvshm.server.loop import Post, refusal
from kvshm.server.sessions import Sessions
from kvshm.server.stats import Stats
from kvshm.shm_layout.errors import Error
from kvshm.shm_layout.key import Key
from kvshm.transport import messages as m
from kvshm.transport.plan import Direction, Pieces

if TYPE_CHECKING:
    from kvshm.server.l2.tier import Tier

log = logging.getLogger(__name__)


Handler = Callable[[Client, Any, Respond], None]


class Service:
    def __init__(self, config: Config, key: Key, l1: L1, post: Post) -> None:
        self.cache = Cache(config.eviction_policy)
        self._expected = Expected(self.cache, time.monotonic)
        self.sessions = Sessions(key, config.gid, self.cache, l1, post)
        self.stats = Stats(config, self.cache, l1, self.sessions.clients)
        self.l2: Tier | None = None
        self._config, self._l1 = config, l1
        self._lease_numbers = itertools.count(1)
        self._early_stores: collections.deque[tuple[int, m.Store, Respond]] = collections.deque()
        self._handlers: dict[type, Handler] = {
            m.Heartbeat: lambda client, body, respond: respond(m.Done()),
            m.Probe: self.sessions.probe,
            m.Lookup: self._look_up_when_due,
            m.Announce: self._announce,
            m.Store: self._store,
            m.Retrieve: functools.partial(self._through_l2, self._retrieve),
            m.Copy: self._copy,
            m.Commit: self._commit,
            m.Release: self._release,
        }

    def handle(self, session: int, body: m.Body, respond: Respond) -> None:
        """Raises only before it has responded or arranged to."""
        if handler := self._handlers.get(type(body)):
            handler(self.sessions.active(session), body, respond)
        elif isinstance(body, m.Register):
            self.sessions.register(session, body, respond)
        elif isinstance(body, m.Unregister):
            self.sessions.unregister(session, respond)
        elif isinstance(body, m.Status):
            respond(m.Report(self.status()))
        elif isinstance(body, m.Clear):
            respond(m.Done(self.clear()))
        else:
            deadline_s = self._config.l2_deadline_s if self.l2 else 0.0
            respond(m.Welcome(self._config.chunk_size, m.RELEASE, deadline_s))

    def status(self) -> dict[str, Any]:
        return self.stats.report() | (self.l2.status() if self.l2 else {})

    def clear(self) -> int:
        cleared = self.cache.clear()
        log.info("cleared %d chunks", cleared)
        return cleared

    def grow(self) -> None:
        """Take in the slices that have become ready, and retry the stores that waited for them."""
        arena = self.cache.index.arena
        if ready_bytes := self._l1.pool.ready_bytes - arena.size_bytes:
            arena.grow(ready_bytes)
        for _ in range(len(self._early_stores)):
            session, store, respond = self._early_stores.popleft()
            try:
                self.handle(session, store, respond)
            except Exception as error:
                respond(refusal(error))
        if self.l2:
            self.l2.tick()

    def tick(self) -> None:
        if self.l2:
            self.l2.tick()
        self._expected.tick()
        self.sessions.dismiss_dead()

    def stop(self) -> None:
        if self.l2:
            self.l2.stop_reading()  # it would reuse space that a dismissed client still views
        self.sessions.dismiss_all()

    def _through_l2(
        self, handler: Handler, client: Client, body: m.Lookup | m.Retrieve, respond: Respond
    ) -> None:
        if not self.l2:
            return handler(client, body, respond)

        def answer() -> None:
            try:
                handler(self.sessions.active(client.session), body, respond)
            except Exception as error:
                respond(refusal(error))

        self.l2.before_reading(body.namespace, body.keys, answer)

    def _announce(self, client: Client, announce: m.Announce, respond: Respond) -> None:
        self._expected.announce(announce.store)
        respond(m.Done())

    def _look_up_when_due(self, client: Client, lookup: m.Lookup, respond: Respond) -> None:
        def answer() -> None:
            try:
                self._through_l2(self._lookup, client, lookup, respond)
            except Exception as error:
                respond(refusal(error))

        self._expected.wait(lookup, answer)

    def _lookup(self, client: Client, lookup: m.Lookup, respond: Respond) -> None:
        chunks = self.cache.lookup(lookup.namespace, lookup.keys)
        respond(m.Done(chunks))
        if not lookup.repeated:
            asked, tokens = len(lookup.keys) // m.KEY_BYTES, lookup.namespace.chunk_tokens
            self.stats.count_lookup(client, asked * tokens, chunks * tokens)

    def _store(self, client: Client, store: m.Store, respond: Respond) -> None:
        client.check_fits(store.namespace)
        if self._should_wait_for_pool(store):
            return self._early_stores.append((client.session, store, respond))
        lease, unfit = self.cache.reserve(store, client.rank)
        number = self._hold(client, lease, store)
        respond(m.Reserved(number, lease.chunks, lease.extents, unfit, lease.headless))
        if unfit:
            log.warning(
                "%d chunks from %r did not fit in L1; raise --l1-size-gb", unfit, client.label
            )
        elif not lease.entries:
            reason = "the start of the prompt is missing" if lease.headless else "nothing new"
            log.info("stored 0 tokens for %r: %s", client.label, reason)

    def _should_wait_for_pool(self, store: m.Store) -> bool:
        """Room that is about to come beats evicting."""
        arena = self.cache.index.arena
        if arena.size_bytes >= self._l1.capacity_bytes or len(self._early_stores) >= MAX_CLIENTS:
            return False
        offers = zip(store.namespace.groups, store.chunks, strict=False)
        return sum(entry_bytes(group) * len(chunks) for group, chunks in offers) > arena.free_bytes

    def _retrieve(self, client: Client, retrieve: m.Retrieve, respond: Respond) -> None:
        client.check_fits(retrieve.namespace)
        chunks, lease = self.cache.find(retrieve, client.rank)
        respond(m.Found(self._hold(client, lease), chunks, lease.extents))
        if not lease.entries:
            log.info("retrieved 0 tokens for %r: a miss", client.label)

    def _hold(self, client: Client, lease: Lease, store: m.Store | None = None) -> int:
        if not lease.entries:
            return 0
        number = next(self._lease_numbers)
        client.held[number] = Held(lease, time.monotonic(), store)
        return number

    def _copy(self, client: Client, copy: m.Copy, respond: Respond) -> None:
        held, end, pool = client.idle_lease(copy.lease), client.end, self._l1.pool
        if not end or held.lease.direction is not copy.direction:
            raise Error(f"the server has no {copy.direction} to copy for lease {copy.lease}")
        if any(len(ids) % 8 for ids in copy.block_ids):
            raise Error("block ids must be 64-bit integers")

        def work() -> None:
            l1 = Pieces.from_extents(held.lease.extents, pool.address, pool.size_bytes)
            end.copy(copy.direction, l1, [np.frombuffer(ids, "<i8") for ids in copy.block_ids])

        def finish(error: BaseException | None) -> None:
            held.copying, held.copied = False, not error
            respond(refusal(error) if error else m.Done())
            if error:
                log.warning("a %s for %r failed: %s", copy.direction, client.label, error)
            if error or copy.direction is Direction.LOAD:
                self.cache.release(client.held.pop(copy.lease).lease)
                if not error:
                    self.stats.count_transfer(client, held, held.lease.tokens)

        self.sessions.run(client, copy.direction, work, finish)
        held.copying = True

    def _commit(self, client: Client, commit: m.Commit, respond: Respond) -> None:
        held = client.idle_lease(commit.lease)
        copied = held.copied or client.route == "mapped"
        if not held.store or not copied:
            raise Error(f"lease {commit.lease} is not a store that has been copied")
        chunks = self.cache.commit(client.held.pop(commit.lease).lease)
        respond(m.Done(chunks))
        self.stats.count_transfer(client, held, chunks * held.lease.chunk_tokens)
        self._expected.committed(held.lease)
        if self.l2:
            self.l2.committed(held.store, held.lease)

    def _release(self, client: Client, release: m.Release, respond: Respond) -> None:
        if release.lease not in client.held:  # a failed copy has ended it already
            return respond(m.Done())
        held = client.idle_lease(release.lease)
        self.cache.release(client.held.pop(release.lease).lease)
        respond(m.Done())
        if held.lease.direction is Direction.LOAD and release.used:
            self.stats.count_transfer(client, held, held.lease.tokens)
