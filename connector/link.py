"""Keeps a client attached to the server: it opens a session, and another whenever that one ends.

Only the link's own thread opens sessions and changes which one is current. Callers read that field,
and if there is no session they queue a waiter and wake the thread. So they take no lock.
"""

import collections
import logging
import math
import os
from collections.abc import Callable

from kvshm.shm_layout.errors import Error, bare
from kvshm.transport.client.channel import Absent, Outage
from kvshm.transport.client.future import LockFreeFuture
from kvshm.transport.client.runtime import REAL, Runtime
from kvshm.transport.client.session import INHERITED, Session

log = logging.getLogger(__name__)

CLOSED = "this client is closed; connect again"
_RETRY_S = 0.2
_RETRY_AFTER_FAULT_S = 1.0
_PASSING_FAULTS = 3  # attempts that a server may turn away merely because it is shutting down
_REACH_S = 1.0  # that a call waits for a new attempt

# It is given the session, or the reason why there is none. While the link closes, it may be given
# an error as well, before or after that, and must then act on only one of the two.
Waiter = Callable[[Session | Error], object]


class Link:
    """`attach` opens and registers one session, or raises.

    A `quiet` link leaves it to another link of the same engine to report the server's outages.
    """

    def __init__(
        self,
        attach: Callable[[], Session],
        heartbeat_interval_s: float,
        quiet: bool = False,
        runtime: Runtime = REAL,
        thread_name: str = "link",
    ) -> None:
        self.runtime = runtime
        self._attach, self._heartbeat_interval_s = attach, heartbeat_interval_s
        self._warnings = _Warnings(quiet)
        self._latest: Session | Error = Absent("not connected to the server yet")
        self._waiters: collections.deque[Waiter] = collections.deque()
        self._retries = False  # whether a failed attempt is followed by another
        self._closed = False
        self._pid = os.getpid()
        self._driver = runtime.link_driver(thread_name)

    def connect(self) -> None:
        """Attach now or raise, and stay attached from then on."""
        self._start().unwrap()

    def connect_in_background(self, wait_s: float) -> None:
        """Keep trying until closed. Wait only so long for the first attempt, which may fail."""
        self._retries = True
        self.runtime.wait(self._start().finished, wait_s)

    @property
    def inherited(self) -> bool:
        """Whether this process is a fork of the one that made the link, and so has no threads."""
        return os.getpid() != self._pid

    def peek(self) -> Session | None:
        """Return the session if the server seems well. This never waits."""
        latest = self._latest
        return latest if isinstance(latest, Session) and latest.is_up else None

    def reach(self, waiter: Waiter) -> None:
        """Give `waiter` the session, or the reason why there is none, in the order of the calls.

        If the server was last seen absent it may be back, which takes no time to find out. The
        waiter is then called later, by the link's thread, after a new attempt.
        """
        if self.inherited:
            raise Error(INHERITED)
        current = self._current()
        if isinstance(current, Absent) or self._waiters:
            self._waiters.append(waiter)
            self._driver.wake()
            if self._closed:  # the thread may have gone before the waiter came
                waiter(Error(CLOSED))
        else:
            waiter(current)

    def get(self) -> Session:
        """Return the session, or raise the reason why there is none."""
        reached = LockFreeFuture[Session]()
        self.reach(reached.resolve)
        if not self.runtime.wait(reached.finished, _REACH_S):
            reached.resolve(self._current())
        return reached.unwrap()

    def close(self) -> None:
        """Leave the server. If this is interrupted, a second call finishes the job."""
        self._closed = True
        self._driver.wake()
        self._shut_down()

    def _start(self) -> LockFreeFuture[Session]:
        first = LockFreeFuture[Session]()
        self._waiters.append(first.resolve)
        if self._closed:
            raise Error(CLOSED)
        self._driver.start(self._turn)
        return first

    def _current(self) -> Session | Error:
        latest = self._latest
        if self._closed:
            return Error(CLOSED)
        if isinstance(latest, Error):
            return latest
        reason = latest.find_end()
        return _as_outage(reason) if reason else latest

    def _shut_down(self) -> None:
        for waiter in self._waiters.copy():
            waiter(Error(CLOSED))
        latest = self._latest
        if isinstance(latest, Session):
            latest.leave(Error(CLOSED))

    # On the link's thread

    def _turn(self) -> float | None:
        """Return the longest pause before the next turn, or None if there is to be none."""
        current = self._current()
        if self._closed:
            self._shut_down()  # `close` may have missed a session that was still opening
            return None
        if isinstance(current, Session):
            self._answer(len(self._waiters), current)
            return math.inf
        if isinstance(self._latest, Session):
            self._latest = current
            self._warnings.note(current)
        return self._try_to_attach()

    def _try_to_attach(self) -> float | None:
        waiting = len(self._waiters)  # for later ones, a failed attempt may have looked too early
        try:
            session = self._attach()
        except Exception as error:  # whatever it is, the engine goes on and so do the retries
            problem = bare(error)
            if self._retries:
                self._warnings.note(problem)
            may_pass = self._warnings.faults <= _PASSING_FAULTS
            self._latest = _as_outage(problem) if may_pass else problem
            self._answer(waiting, problem)
            if not self._retries:
                return None
            return _RETRY_S if may_pass else _RETRY_AFTER_FAULT_S
        session.start_heartbeats(self._heartbeat_interval_s)
        session.over.listen(self._driver.wake)
        self._warnings.note(None)
        self._latest, self._retries = session, True
        self._answer(len(self._waiters), session)
        return math.inf

    def _answer(self, count: int, outcome: Session | Error) -> None:
        for _ in range(count):
            self._waiters[0](outcome)
            self._waiters.popleft()  # only now, or a later call of `reach` could overtake it


class _Warnings:
    """Warns once of an outage, once if the server turns the client away, and once when it ends."""

    def __init__(self, quiet: bool) -> None:
        self.faults = 0  # problems in a row that were not outages
        self._quiet, self._is_first = quiet, True
        self._warned: set[type[Error]] = set()

    def note(self, problem: Error | None) -> None:
        """Take in why a session has ended or an attempt has failed, or None for a success."""
        is_first, self._is_first = self._is_first, False
        if problem is None:
            if self._warned:
                log.warning("kvshm: connected to the server, and caching resumes")
            self.faults = 0
            self._warned.clear()
        elif isinstance(problem, Outage):
            self.faults = 0
            if not self._warned and not self._quiet:
                self._warn(Outage, problem)
        else:
            self.faults += 1
            if (is_first or self.faults > _PASSING_FAULTS) and Error not in self._warned:
                self._warn(Error, problem)

    def _warn(self, kind: type[Error], problem: Error) -> None:
        self._warned.add(kind)
        log.warning("kvshm: running uncached: %s", problem)


def _as_outage(reason: Error) -> Error:
    """Whatever ended a session or an attempt, the next attempt may well succeed."""
    return reason if isinstance(reason, Outage) else Absent(str(reason))
