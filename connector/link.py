"""Keeps a client attached: one thread opens a session, and another whenever that one ends."""

import logging
import os
import threading
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future

from kvshm.shm_layout.errors import Error, bare
from kvshm.transport.client.channel import Absent, Outage
from kvshm.transport.client.connection import State
from kvshm.transport.client.session import INHERITED, Session
from kvshm.transport.lane import start_thread

log = logging.getLogger(__name__)

CLOSED = "this client is closed; connect again"
_RETRY_S = 0.2
_RETRY_AFTER_FAULT_S = 1.0
_PASSING_FAULTS = 3  # attempts that a server may turn away merely because it is shutting down

Waiter = Callable[[Session | Error], object]


class Link:
    def __init__(
        self, attach: Callable[[], Session], heartbeat_interval_s: float, quiet: bool = False
    ) -> None:
        """`quiet` leaves it to another link of the same engine to report the server's outages."""
        self._attach, self._heartbeat_interval_s = attach, heartbeat_interval_s
        self._warnings = _Warnings(quiet)
        self._latest: Session | Error = Absent("not connected to the server yet")
        self._waiters: list[Waiter] = []  # for the next attempt
        self._closed = False
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._wake = threading.Event()

    def connect(self) -> None:
        """Attach now or raise, and stay attached from then on."""
        _unwrap(self._start(persist=False).result())

    def connect_in_background(self, wait_s: float) -> None:
        """Wait only so long for the first attempt, whose failure is a warning."""
        futures.wait([self._start(persist=True)], wait_s)

    @property
    def inherited(self) -> bool:
        return os.getpid() != self._pid

    def peek(self) -> Session | None:
        """The session, if the server seems well. Never waits."""
        latest = self._latest
        return None if isinstance(latest, Error) or latest.connection.state != State.UP else latest

    def reach(self, waiter: Waiter) -> None:
        """Give each waiter in turn the session, after a quick new try if the server was gone."""
        if self.inherited:
            raise Error(INHERITED)
        with self._lock:
            current = self._current()
            if isinstance(current, Absent) or self._waiters:
                self._waiters.append(waiter)
                self._wake.set()
            else:
                waiter(current)

    def get(self) -> Session:
        if not self.inherited and isinstance(current := self._current(), Session):
            return current
        reached = Future[Session | Error]()
        self.reach(reached.set_result)
        try:
            return _unwrap(reached.result(1.0))
        except TimeoutError:
            return _unwrap(self._current())

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._wake.set()
            self._answer(None, Error(CLOSED))
        if isinstance(session := self._latest, Session):
            session.leave(Error(CLOSED))

    def _start(self, persist: bool) -> Future[Session | Error]:
        first = Future[Session | Error]()
        with self._lock:
            if self._closed:
                raise Error(CLOSED)
            self._waiters.append(first.set_result)
        start_thread("link", self._run, persist)
        return first

    def _current(self) -> Session | Error:
        if self._closed:
            return Error(CLOSED)
        if isinstance(latest := self._latest, Error):
            return latest
        latest.look_for_server()
        return _as_outage(latest.ended) if latest.ended else latest

    def _run(self, persist: bool) -> None:
        while not self._closed:
            self._wake.clear()
            waiting = len(self._waiters)  # for later ones, this attempt may have looked too early
            outcome = self._attempt()
            if isinstance(outcome, Session):
                self._warnings.note(None)
                self._answer(None, outcome)
                self._outlast(outcome)
                persist = True
            elif persist:
                self._warnings.note(outcome)
                self._answer(waiting, outcome)
                lasting = self._warnings.faults > _PASSING_FAULTS
                self._wake.wait(_RETRY_AFTER_FAULT_S if lasting else _RETRY_S)
            else:
                return self._answer(None, outcome)

    def _attempt(self) -> Session | Error:
        try:
            session = self._attach()
        except Exception as error:  # whatever it is, the engine goes on and so do the retries
            return bare(error)
        session.connection.heartbeat_interval_s = self._heartbeat_interval_s
        return session

    def _outlast(self, session: Session) -> None:
        if self._closed:  # meanwhile, by a thread that did not see this session
            session.leave(Error(CLOSED))
        session.over.wait()
        if session.ended and not self._closed:
            self._latest = _as_outage(session.ended)
            self._warnings.note(self._latest)

    def _answer(self, count: int | None, outcome: Session | Error) -> None:
        with self._lock:
            if isinstance(outcome, Session) or not self._closed:
                self._latest = outcome
            for _ in range(len(self._waiters[:count])):
                self._waiters.pop(0)(outcome)


class _Warnings:
    """Warn once for an outage, once if the server turns us away, and once when all is well."""

    def __init__(self, quiet: bool) -> None:
        self.faults = 0  # problems in a row that were not outages
        self._quiet, self._is_first = quiet, True
        self._warned: set[type[Error]] = set()

    def note(self, problem: Error | None) -> None:
        kind = Outage if isinstance(problem, Outage) else Error
        self.faults = self.faults + 1 if problem and kind is Error else 0
        is_first, self._is_first = self._is_first, False
        if not problem:
            if self._warned:
                log.warning("kvshm: connected to the server, and caching resumes")
            return self._warned.clear()
        if kind is Outage:
            news = not self._warned and not self._quiet
        else:
            news = (is_first or self.faults > _PASSING_FAULTS) and Error not in self._warned
        if news:
            self._warned.add(kind)
            log.warning("kvshm: running uncached: %s", problem)


def _as_outage(reason: Error) -> Error:
    """Whatever ended a session, the next attempt may well succeed."""
    return reason if isinstance(reason, Outage) else Absent(str(reason))


def _unwrap(outcome: Session | Error) -> Session:
    if isinstance(outcome, Error):
        raise bare(outcome)
    return outcome
