"""Entries that a producer has announced, and the consumers' lookups that wait for them. No I/O."""

from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from kvshm.server.cache.cache import Cache, Lease, is_whole
from kvshm.server.cache.keys import entry_key, key_prefixes
from kvshm.transport.protocol.messages import KEY_BYTES, Lookup, Store

ANNOUNCED_S = 60.0  # a store is announced before the step that computes it
MAX_ANNOUNCED = 1 << 16
MAX_WAITING = 1024


class _Waiter(NamedTuple):
    keys: list[bytes]
    until: float
    answer: Callable[[], None]


class AnnouncedStores:
    def __init__(self, cache: Cache, clock: Callable[[], float]) -> None:
        self._cache, self._clock = cache, clock
        self._until: OrderedDict[bytes, float] = OrderedDict()  # by entry key, oldest first
        self._waiters: list[_Waiter] = []

    def announce(self, store: Store) -> None:
        until = self._clock() + ANNOUNCED_S
        for prefix, chunks in zip(key_prefixes(store.namespace), store.chunks, strict=False):
            for chunk in chunks[-MAX_ANNOUNCED:]:
                key = entry_key(prefix, store.keys, chunk)
                if not is_whole(self._cache.index.entries.get(key)):
                    self._until[key] = until
                    self._until.move_to_end(key)
                    if len(self._until) > MAX_ANNOUNCED:
                        self._until.popitem(last=False)

    def wait(self, lookup: Lookup, answer: Callable[[], None]) -> None:
        """Call `answer` once the lookup's announced entries are there, or its time is up."""
        if not (lookup.wait_s and self._until) or len(self._waiters) >= MAX_WAITING:
            return answer()
        keys = [
            key
            for chunk in range(len(lookup.keys) // KEY_BYTES)
            for prefix in key_prefixes(lookup.namespace)
            if (key := entry_key(prefix, lookup.keys, chunk)) in self._until
        ]
        self._waiters.append(_Waiter(keys, self._clock() + lookup.wait_s, answer))
        self.tick()

    def committed(self, lease: Lease) -> None:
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
