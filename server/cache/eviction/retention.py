"""Prompts that are evicted last, for a time, whatever the policy. No I/O.

A retained entry leaves the policy for an order of its own, which is drawn on only when the policy
has no victim. When its last retention ends it goes back, as if it had just been used.
"""

import collections
import heapq
from collections.abc import Callable
from dataclasses import dataclass, field

from kvshm.server.cache.eviction.lru import Lru
from kvshm.server.cache.index import Entry, Policy, Use
from kvshm.shm_layout.errors import Error
from kvshm.transport.protocol.messages import MAX_RETAIN_S

# Past either, the retention that has the least time left ends early.
MAX_RETENTIONS = 64_000
MAX_RETAINED_ENTRIES = 1 << 20  # an entry counts for each retention that has it

# Told of each retention's name, seconds and entries. With no seconds, it has ended.
OnChange = Callable[[str, float, list[Entry]], None]


@dataclass(order=True, slots=True)
class _Retention:
    ends_at: float
    name: str = field(compare=False)
    entries: list[Entry] = field(compare=False)  # tails first


class Retaining(Policy):
    """Wraps the configured policy, and keeps the retained entries away from it."""

    def __init__(self, policy: Policy, clock: Callable[[], float], on_change: OnChange) -> None:
        self._policy, self._clock, self._on_change = policy, clock, on_change
        # The policy has found no victim, and nothing has been used since. To ask it again for
        # each entry of a store would walk all of that store's leased entries each time.
        self._is_policy_spent = False
        self._counts: collections.Counter[Entry] = collections.Counter()  # of retentions
        self._last = Lru()  # the order of the retained entries
        self._by_name: dict[str, _Retention] = {}
        self._endings: list[_Retention] = []  # a heap, where some may have ended already
        self._listed_entries = 0

    def retain(self, entries: list[Entry], seconds: float, name: str) -> None:
        if not 0 < seconds <= MAX_RETAIN_S:
            raise Error(f"retain_s is {seconds}; give seconds above 0, up to {MAX_RETAIN_S}")
        ends_at = self._clock() + seconds
        earlier = self._by_name.get(name)
        if earlier:
            ends_at = max(ends_at, earlier.ends_at)
            entries = entries + [entry for entry in earlier.entries if entry.key]
        retention = _Retention(ends_at, name, list(dict.fromkeys(entries)))
        for entry in retention.entries:
            self._policy.removed(entry)
        self._last.used(retention.entries, None)
        self._counts.update(retention.entries)
        self._listed_entries += len(retention.entries)
        self.release(name)
        self._by_name[name] = retention
        self._on_change(name, ends_at - self._clock(), retention.entries)
        heapq.heappush(self._endings, retention)
        if len(self._endings) > 2 * len(self._by_name):
            self._endings = sorted(self._by_name.values())
        self._end_those_due()

    def release(self, name: str) -> None:
        retention = self._by_name.pop(name, None)
        if retention:
            self._on_change(name, 0, [])
            entries, retention.entries = retention.entries, []
            self._listed_entries -= len(entries)
            self._counts.subtract(entry for entry in entries if entry.key)
            freed = [entry for entry in entries if entry.key and not self._counts[entry]]
            for entry in freed:
                self.removed(entry)
            self._use_in_policy(freed, None)

    def used(self, entries: list[Entry], use: Use | None) -> None:
        if self._by_name:
            self._end_those_due()
            self._last.used([entry for entry in entries if entry in self._counts], None)
            entries = [entry for entry in entries if entry not in self._counts]
        self._use_in_policy(entries, use)

    def removed(self, entry: Entry) -> None:
        if self._counts.pop(entry, None) is None:
            self._policy.removed(entry)
        else:
            self._last.removed(entry)

    def victim(self) -> Entry | None:
        if self._by_name:
            self._end_those_due()
        if self._is_policy_spent:
            return self._last.victim() or self._policy.victim()
        victim = self._policy.victim()
        self._is_policy_spent = victim is None
        return victim or self._last.victim()

    def _use_in_policy(self, entries: list[Entry], use: Use | None) -> None:
        self._is_policy_spent = False
        self._policy.used(entries, use)

    def _end_those_due(self) -> None:
        now = self._clock()
        while self._endings and (
            self._endings[0].ends_at <= now
            or len(self._by_name) > MAX_RETENTIONS
            or self._listed_entries > MAX_RETAINED_ENTRIES
        ):
            soonest = heapq.heappop(self._endings)
            if self._by_name.get(soonest.name) is soonest:
                self.release(soonest.name)
