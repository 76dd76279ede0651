"""How long a fetch may take. No I/O.

A fetch starts with a *grace*, half a second by default. If the engine has said how fast it
computes, each byte that arrives earns the time that the engine would have needed for it. So the
fetch goes on while L2 beats the prefill, and ends once it has fallen behind by the grace. It cannot
save up more than the grace, so an L2 that stops ends it within that time too.
"""

import math

from kvshm.transport.protocol.l2_waits import MAX_PREFILLS


class Deadline:
    """It is fixed until `race` is called. `reader.py` says what a stop is."""

    def __init__(self, now: float, grace_s: float) -> None:
        self.ends_at = self._latest_end = now + grace_s
        self._grace_s = grace_s
        self._seconds_per_byte = 0.0
        self._earned_s = 0.0
        self._arrived_at = now
        self._stop_lead_s = grace_s / 2

    def race(self, prefill_s: float, size_bytes: int) -> None:
        """Fetching so many bytes would spare the engine so much prefill."""
        self._seconds_per_byte = prefill_s / size_bytes
        self._latest_end += MAX_PREFILLS * prefill_s

    def note_arrival(self, size_bytes: int, now: float) -> None:
        earned_s = size_bytes * self._seconds_per_byte
        self._earned_s += earned_s
        self._arrived_at = now
        self.ends_at = min(self.ends_at + earned_s, self._latest_end)
        if self.ends_at >= now + self._grace_s:
            self.ends_at, self._stop_lead_s = now + self._grace_s, self._grace_s / 2

    def is_stop_due(self, now: float) -> bool:
        """Whether half of the time has gone that was left after the last stop."""
        return now >= self.ends_at - self._stop_lead_s

    def note_stop(self, now: float) -> None:
        self._stop_lead_s = (self.ends_at - now) / 2

    def extend_for_last_stop(self, now: float) -> bool:
        """Go on at any pace, for as long as what has arrived is worth. Return whether it may."""
        if self._seconds_per_byte == math.inf:  # it has been extended
            return False
        self._seconds_per_byte = math.inf
        self._latest_end = min(self._latest_end, now + self._earned_s)
        self.ends_at = min(self._latest_end, self._arrived_at + self._grace_s)
        return now < self.ends_at
