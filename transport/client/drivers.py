"""The threads that make a session and a link take their turns.

Neither `Session` nor `Link` has a loop of its own. Each has a `turn` that does what can be done
now, and a driver calls it whenever there may be more. The simulation calls the same turns, in the
order that its seed chooses.
"""

import os
import select
import time
import weakref
from collections.abc import Callable
from typing import Protocol

from kvshm.transport.client.channel import Channel
from kvshm.transport.lane import start_thread
from kvshm.transport.latch import Bell

TICK_S = 0.1


class Driven(Protocol):
    """What a `SessionDriver` needs of a session."""

    def turn(self, elapsed_s: float | None) -> bool: ...

    def fail(self, error: BaseException) -> None: ...


class SessionDriver:
    """Gives a session a turn when a reply comes, when it is woken, and at every tick."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._wake_up: _WakeUp | None = _WakeUp()
        self._next_tick = time.monotonic() + TICK_S

    def start(self, session: Driven) -> None:
        start_thread("session", self._run, session)

    def wake(self) -> None:
        """Any thread may call this at any time. It never blocks."""
        if wake_up := self._wake_up:
            os.eventfd_write(wake_up.fd, 1)

    def _run(self, session: Driven) -> None:
        try:
            while session.turn(self._wait()):
                pass
        except BaseException as error:
            session.fail(error)
            # It must still drain, since a copy may be under way. That needs only ticks.
            while session.turn(TICK_S):
                time.sleep(TICK_S)
        finally:
            self._wake_up = None

    def _wait(self) -> float | None:
        """Sleep until there is work. Return the time to count, if a tick is due."""
        assert self._wake_up
        poller = select.poll()
        poller.register(self._channel, select.POLLIN)
        poller.register(self._wake_up.fd, select.POLLIN)
        ready = poller.poll(max(0, self._next_tick - time.monotonic()) * 1e3)
        if (self._wake_up.fd, select.POLLIN) in ready:
            os.eventfd_read(self._wake_up.fd)
        now = time.monotonic()
        if now < self._next_tick:
            return None
        self._next_tick = now + TICK_S
        return TICK_S  # and no more: time for which this process was stopped does not count


class LinkDriver:
    """Gives a link a turn when it is woken, or after the pause that its last turn asked for."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._bell = Bell()

    def start(self, turn: Callable[[], float | None]) -> None:
        """`turn` returns the longest pause before the next one, or None if it was the last."""
        start_thread(self._name, self._run, turn)

    def wake(self) -> None:
        """Any thread may call this at any time. It never blocks."""
        self._bell.ring()

    def _run(self, turn: Callable[[], float | None]) -> None:
        while (pause_s := turn()) is not None:
            self._bell.wait(pause_s)


class _WakeUp:
    """An eventfd that closes with its last reference, so that no writer meets a reused number."""

    def __init__(self) -> None:
        self.fd = os.eventfd(0, os.EFD_CLOEXEC)
        weakref.finalize(self, os.close, self.fd).atexit = False
