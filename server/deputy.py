"""A thread that stands in for the loop while one piece of work keeps that for long.

A request of a million entries takes seconds, and so does making room for a large entry among
millions of small ones. Each is one step for the cache, which keeps its rules simple. Meanwhile the
deputy answers what needs only a look at the index.
"""

import contextlib
import math
import sys
import threading
import time
from collections.abc import Callable

from kvshm.transport.lane import start_thread

_PATIENCE_S = 0.005
_SWITCH_S = 0.0005  # each call into ZMQ gives up the GIL, and by default waits 5 ms for it


class Deputy(contextlib.AbstractContextManager[None]):
    """The loop enters it for each piece of work. Only then does the deputy use the socket."""

    def __init__(self, socket_lock: "threading.RLock", stand_in: Callable[[], None]) -> None:
        self._lock, self._stand_in = socket_lock, stand_in
        self._due_at = math.inf
        self._on_call = threading.Event()  # so that an idle server does not wake it
        start_thread("deputy", self._run)

    def __enter__(self) -> None:
        self._due_at = time.monotonic() + _PATIENCE_S
        if not self._on_call.is_set():
            self._on_call.set()

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._due_at = math.inf

    def _run(self) -> None:
        sys.setswitchinterval(_SWITCH_S)
        while self._on_call.wait():
            self._on_call.clear()
            time.sleep(_PATIENCE_S)
            with self._lock:
                if time.monotonic() >= self._due_at:
                    self._stand_in()
                if self._due_at < math.inf:
                    self._on_call.set()
