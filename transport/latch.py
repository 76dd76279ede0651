"""Ways to wait for another thread that share no lock with it.

A user's thread can be stopped between any two bytecodes, by Ctrl-C or by a signal handler that
calls kvshm again. `threading.Event` and `Condition` have a lock that both sides take, so a waiter
that is stopped while it holds that lock blocks the thread that would wake it. Here each step is one
operation that the interpreter does whole, and the side that wakes never blocks.
"""

import contextlib
import threading
from collections.abc import Callable

Listener = Callable[[], object]


class Bell:
    """Wakes one thread. A ring that comes before the wait is remembered, but only once."""

    def __init__(self) -> None:
        self._silent = threading.Lock()  # locked whenever no ring is waiting to be heard
        self._silent.acquire()

    def ring(self) -> None:
        with contextlib.suppress(RuntimeError):  # it has been rung already
            self._silent.release()

    def wait(self, timeout_s: float | None = None) -> bool:
        """Return whether it rang in time."""
        if timeout_s is None or timeout_s > threading.TIMEOUT_MAX:
            return self._silent.acquire()
        return self._silent.acquire(timeout=max(0, timeout_s))


class Latch:
    """A flag that is set once and stays set. Any number of threads can wait for it."""

    def __init__(self) -> None:
        self._is_set = False
        self._listeners: dict[Listener, None] = {}

    @classmethod
    def first_of(cls, *latches: "Latch") -> "Latch":
        """Return a latch that is set as soon as any of these is."""
        first = cls()
        for latch in latches:
            latch.listen(first.set)
        return first

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        """Set it and call the listeners. If this is interrupted, a second call finishes it."""
        self._is_set = True
        for listener in self._listeners.copy():
            listener()
        self._listeners.clear()

    def listen(self, listener: Listener) -> None:
        """Call `listener` once it is set. A listener must not block, and may be called twice."""
        self._listeners[listener] = None
        if self._is_set:
            listener()
            self.forget(listener)

    def forget(self, listener: Listener) -> None:
        self._listeners.pop(listener, None)

    def wait(self, timeout_s: float | None = None) -> bool:
        """Return whether it was set in time."""
        if not self._is_set:
            bell = Bell()
            try:
                self.listen(bell.ring)
                bell.wait(timeout_s)
            finally:
                self.forget(bell.ring)
        return self._is_set
