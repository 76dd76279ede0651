"""Prompts that are evicted last, for a time, whatever the policy. No I/O.

A retained entry leaves the policy for an order of its own, which is drawn on only when the policy
has no victim. When its last retention ends it goes back, as if it had just been used.

The retained entries may hold only so many bytes. Past that, the retention that has the least time
left ends early. One that is too large by itself covers only the head of its prompt.
"""

import collections
import heapq
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

from kvshm.server.cache.eviction.lru import Lru
from kvshm.server.cache.index import Entry, Policy, Use
from kvshm.shm_layout.arena import total_bytes
from kvshm.shm_layout.errors import Error
from kvshm.transport.protocol.messages import MAX_RETAIN_S

# Past either of these too, the retention that has the least time left ends early.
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

    def __init__(
        self,
        policy: Policy,
        most_bytes: Callable[[], float],
        clock: Callable[[], float],
        on_change: OnChange,
    ) -> None:
        self._policy, self._most_bytes = policy, most_bytes
        self._clock, self._on_change = clock, on_change
        # The policy has found no victim, and nothing has been used since. To ask it again for
        # each entry of a store would walk all of that store's leased entries each time.
        self._is_policy_spent = False
        self._counts: collections.Counter[Entry] = collections.Counter()  # of retentions
        self._last = Lru()  # the order of the retained entries
        self._by_name: dict[str, _Retention] = {}
        self._endings: list[_Retention] = []  # a heap, where some may have ended already
        self._listed_entries = 0
        self._retained_bytes = 0

    def retained_bytes(self) -> int:
        self._end_those_due()
        return self._retained_bytes

    def retain(self, entries: list[Entry], seconds: float, name: str) -> None:
        if not 0 < seconds <= MAX_RETAIN_S:
            raise Error(f"retain_s is {seconds}; give seconds above 0, up to {MAX_RETAIN_S}")
        ends_at = self._clock() + seconds
        earlier = self._by_name.get(name)
        if earlier:
            ends_at = max(ends_at, earlier.ends_at)
            entries = entries + [entry for entry in earlier.entries if entry.key]
        retention = _Retention(ends_at, name, _head_within(entries, self._most_bytes()))
        for entry in retention.entries:
            if entry not in self._counts:
                self._policy.removed(entry)
                self._retained_bytes += total_bytes(entry.extents)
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
            self._retained_bytes -= total_bytes(entry.extents)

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
            or self._retained_bytes > self._most_bytes()
            or len(self._by_name) > MAX_RETENTIONS
            or self._listed_entries > MAX_RETAINED_ENTRIES
        ):
            soonest = heapq.heappop(self._endings)
            if self._by_name.get(soonest.name) is soonest:
                self.release(soonest.name)


def _head_within(entries: list[Entry], most_bytes: float) -> list[Entry]:
    """Each of some entries once, tails first as they are given, less the tails that do not fit."""
    heads_first = list(dict.fromkeys(reversed(entries)))
    totals = itertools.accumulate(total_bytes(entry.extents) for entry in heads_first)
    return heads_first[: sum(total <= most_bytes for total in totals)][::-1]
