"""Estimates the time that loads have saved: the prefill that they spared, less their own time.

Only an engine knows how fast it computes, so it tells what its loads spared. Only the server can
time their copies, since an engine sees a copy's end no sooner than the end of its step.
"""

import collections
from collections.abc import Mapping
from typing import Any

from kvshm.server.cache.cache import Lease
from kvshm.server.feature import Feature, Handler
from kvshm.server.sessions import ServerSession, Sessions
from kvshm.server.tasks import Task
from kvshm.transport.copy.plan import Direction
from kvshm.transport.protocol.messages import Done, Spared


class TimeSaved(Feature):
    """Loads that took longer than a prefill count as no saving, since a total may not fall."""

    def __init__(self, sessions: Sessions, has_l2: bool) -> None:
        self._sessions, self._has_l2 = sessions, has_l2
        self._saved_s = self._l2_saved_s = 0.0
        self._copy_s = collections.defaultdict[str, float](float)  # by engine, since it last told

    def handlers(self) -> Mapping[type, Handler]:
        return {Spared: self._on_spared}

    def transferred(
        self, session: ServerSession, lease: Lease, tokens: int, seconds: float
    ) -> None:
        if lease.direction is Direction.LOAD and not session.rank:  # the ranks copy side by side
            self._copy_s[session.engine] += seconds

    def tick(self) -> None:
        for engine in self._copy_s.keys() - {it.engine for it in self._sessions.present()}:
            del self._copy_s[engine]

    def status(self) -> dict[str, Any]:
        from_l2 = {"l2_saved_seconds_total": self._l2_saved_s} if self._has_l2 else {}
        return {"saved_seconds_total": self._saved_s} | from_l2

    def _on_spared(self, number: int, spared: Spared) -> Task:
        engine = self._sessions.active(number).engine
        yield Done()
        less_copies_s = spared.prefill_s - self._copy_s.pop(engine, 0.0)
        self._saved_s += max(0.0, less_copies_s - spared.l2_wait_s)
        self._l2_saved_s += max(0.0, less_copies_s * spared.l2_share - spared.l2_wait_s)
