"""Lets a lookup wait for a store that is about to come. No I/O.

Where one engine computes a prompt and another decodes it, the second may ask before the first has
stored. So the first announces its store, and the second's lookup may wait for that.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import NamedTuple

from kvshm.server.cache.cache import Cache, Lease, check_keys, is_whole
from kvshm.server.cache.keys import entry_key, key_prefixes
from kvshm.server.feature import Feature, Handler
from kvshm.server.sessions import ServerSession, Sessions
from kvshm.server.tasks import Pause, Task
from kvshm.transport.protocol.messages import KEY_BYTES, Announce, Done, Lookup, Retrieve, Store

ANNOUNCED_S = 60.0  # a store is announced before the step that computes it
MAX_ANNOUNCED = 1 << 16
MAX_WAITING = 1024


class _Waiter(NamedTuple):
    keys: list[bytes]
    until: float
    answer: Callable[[], None]


class AnnouncedStores(Feature):
    """The keys that are announced and not yet whole, and the lookups that wait for them."""

    def __init__(self, cache: Cache, sessions: Sessions, clock: Callable[[], float]) -> None:
        self._cache, self._sessions, self._clock = cache, sessions, clock
        self._until: OrderedDict[bytes, float] = OrderedDict()  # by entry key, oldest first
        self._waiters: list[_Waiter] = []

    def handlers(self) -> Mapping[type, Handler]:
        return {Announce: self._on_announce}

    def before_reading(self, session: ServerSession, request: Lookup | Retrieve) -> Pause | None:
        if isinstance(request, Lookup) and request.wait_s:
            return functools.partial(self.wait, request)
        return None

    def announce(self, store: Store) -> None:
        check_keys(store.namespace, store.keys, store.chunks)
        until = self._clock() + ANNOUNCED_S
        for prefix, chunks in zip(key_prefixes(store.namespace), store.chunks, strict=False):
            for chunk in chunks[-MAX_ANNOUNCED:]:
                key = entry_key(prefix, store.keys, chunk)
                if not is_whole(self._cache.index.entries.find(key)):
                    self._until[key] = until
                    self._until.move_to_end(key)
                    if len(self._until) > MAX_ANNOUNCED:
                        self._until.popitem(last=False)

    def wait(self, lookup: Lookup, answer: Callable[[], None]) -> None:
        """Call `answer` once the lookup's announced entries are there, or its time is up."""
        if not (lookup.wait_s and self._until) or len(self._waiters) >= MAX_WAITING:
            return answer()
        check_keys(lookup.namespace, lookup.keys)
        prefixes = key_prefixes(lookup.namespace)
        asked = (
            entry_key(prefix, lookup.keys, chunk)
            for chunk in range(len(lookup.keys) // KEY_BYTES)
            for prefix in prefixes
        )
        keys = [key for key in asked if key in self._until]
        self._waiters.append(_Waiter(keys, self._clock() + lookup.wait_s, answer))
        self.tick()

    def store_committed(self, store: Store, lease: Lease, chunks: int) -> None:
        if self._until:
            for entry in filter(is_whole, lease.entries):
                self._until.pop(entry.key, None)
            self.tick()

    def tick(self) -> None:
        now = self._clock()
        while self._until and next(iter(self._until.values())) <= now:
            self._until.popitem(last=False)
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            while waiter.keys and waiter.keys[-1] not in self._until:
                waiter.keys.pop()
            if waiter.keys and now < waiter.until:
                self._waiters.append(waiter)
                continue
            for key in waiter.keys:  # a store that has failed delays one lookup, not all
                self._until.pop(key, None)
            waiter.answer()

    def _on_announce(self, number: int, announce: Announce) -> Task:
        self._sessions.active(number)
        self.announce(announce.store)
        yield Done()
