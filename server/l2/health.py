"""Whether L2 works, for reading and for writing apart: a full disk can still be read."""

import logging
import math
import threading
import time
from typing import Literal

log = logging.getLogger(__name__)

Activity = Literal["reading", "writing"]

REST_S = 2.0  # between tries while reading or writing is failing
_WARNING_INTERVAL_S = 60.0  # so that an endpoint that comes and goes does not fill the log


class Health:
    """Notes failures from any thread, spaces out the retries, and logs each cause once."""

    def __init__(self) -> None:
        self.errors = 0
        self._next_try: dict[Activity, float] = {}
        self._warned_at = -math.inf
        self._logged_reasons: set[str] = set()  # since L2 last worked
        self._lock = threading.Lock()

    def is_failing(self, activity: Activity | None = None) -> bool:
        return activity in self._next_try if activity else bool(self._next_try)

    def may_try(self, activity: Activity) -> bool:
        """Whether to use L2 now: always while it works, and once in a while when it is failing."""
        with self._lock:
            if activity not in self._next_try:
                return True
            now = time.monotonic()
            if now < self._next_try[activity]:
                return False
            self._next_try[activity] = now + REST_S
            return True

    def failed(self, activity: Activity, reason: str) -> None:
        with self._lock:
            now = time.monotonic()
            self.errors += 1
            self._next_try[activity] = now + REST_S
            if reason not in self._logged_reasons and now > self._warned_at + _WARNING_INTERVAL_S:
                self._warned_at = now
                self._logged_reasons.add(reason)
                log.warning("%s L2 fails, and L1 carries on alone: %s", activity, reason)

    def worked(self, activity: Activity) -> None:
        with self._lock:
            self._next_try.pop(activity, None)
            if self._logged_reasons and not self._next_try:
                self._logged_reasons.clear()
                log.info("L2 works again")
