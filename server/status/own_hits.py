"""Pairs what is known of an engine's lookup with that engine's own hit. No I/O.

An engine looks a prompt up when its request arrives, but learns only when it admits the request how
much vLLM's own cache has of it. It then sends that, under the lookup's *ticket*. Either may reach
the server first, as a lookup can wait for L2.
"""

import collections
from collections.abc import Callable, Collection
from typing import Generic, TypeVar

T = TypeVar("T")

MAX_WAITING = 8192  # of each kind, for each session


class OwnHits(Generic[T]):
    """Calls `settle` once for each lookup, with the tokens of the own hit, or 0 if none is told."""

    def __init__(self, settle: Callable[[T, int], None]) -> None:
        self._settle = settle
        # By session, and then by ticket, oldest first.
        self._lookups = collections.defaultdict[int, dict[int, T]](collections.OrderedDict)
        self._early = collections.defaultdict[int, dict[int, int]](collections.OrderedDict)

    def looked_up(self, session: int, ticket: int, lookup: T) -> None:
        if not ticket:
            return self._settle(lookup, 0)
        if ticket in self._early[session]:
            return self._settle(lookup, self._early[session].pop(ticket))
        waiting = self._lookups[session]
        if ticket in waiting:  # its request has asked anew, as in another namespace
            self._settle(waiting.pop(ticket), 0)
        waiting[ticket] = lookup
        if len(waiting) > MAX_WAITING:
            self._settle(waiting.pop(next(iter(waiting))), 0)

    def told(self, session: int, ticket: int, own_tokens: int) -> None:
        if ticket in self._lookups[session]:
            return self._settle(self._lookups[session].pop(ticket), own_tokens)
        early = self._early[session]
        early[ticket] = own_tokens
        if len(early) > MAX_WAITING:
            del early[next(iter(early))]

    def keep_only(self, sessions: Collection[int]) -> None:
        """All other sessions have ended, and will tell nothing more."""
        for session in (self._lookups.keys() | self._early.keys()).difference(sessions):
            self._early.pop(session, None)
            for lookup in self._lookups.pop(session, {}).values():
                self._settle(lookup, 0)
