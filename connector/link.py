"""Keeps a client attached: one thread watches the server, and registers again when it returns."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable

from kvshm.connector.attach import Attachment
from kvshm.shm_layout.errors import Error
from kvshm.transport.channel import Channel
from kvshm.transport.messages import Done, Heartbeat
from kvshm.transport.session import INHERITED, TICK_S, Absent, Outage, Session

log = logging.getLogger(__name__)

STALL_S = 0.4  # of silence, after which nothing waits for the server
SILENCE_S = 3.0  # after which the session is given up
_WATCH_S = 0.1
_RETRY_S = 0.2
_RETRY_AFTER_FAULT_S = 1.0
_PASSING_FAULTS = 3  # attempts that a server may turn away merely because it is shutting down
_CLOSED = "this client is closed; connect again"


class Link:
    def __init__(
        self, attach: Callable[[], Attachment], heartbeat_interval_s: float, quiet: bool = False
    ) -> None:
        """`quiet` leaves it to another link of the same engine to report the server's outages."""
        self._quiet = quiet
        self._warned: set[type[Error]] = set()
        self._faults = 0  # problems in a row that were not outages
        self.problem: Error | None = None
        self.stalled = False  # the server is alive, but has not answered for STALL_S
        self._attach = attach
        self._heartbeat_interval_s = heartbeat_interval_s
        self._attachment: Attachment | None = None
        self._pid = os.getpid()
        self._used = False
        self._closed = False
        self._leaving = threading.Lock()
        self._wake = threading.Event()
        self._attempts = 0
        self._attempted = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="kvshm-link", daemon=True)

    def connect(self) -> None:
        """Attach now or raise, and stay attached from then on."""
        self._attachment, self._attempts = self._attach(), 1
        self._thread.start()

    def connect_in_background(self, wait_s: float) -> None:
        """Wait only so long for the first attempt, whose failure is a warning."""
        with self._attempted:
            self._thread.start()
            self._attempted.wait(wait_s)

    @property
    def inherited(self) -> bool:
        return os.getpid() != self._pid

    def peek(self) -> Attachment | None:
        """The attachment, if the server seems well. Never waits."""
        attachment = self._attachment
        return None if not attachment or attachment.session.ended or self.stalled else attachment

    def get(self) -> Attachment:
        """The attachment, after one quick try for a new one if the server was simply gone."""
        if self.inherited:
            raise Error(INHERITED)
        self.mark_used()
        try:
            return self._current()
        except Absent:
            with self._attempted:
                target = self._attempts + 2  # the one under way may have looked too early
                while self._attempts < target and not self.peek() and not self._closed:
                    self._wake.set()
                    if not self._attempted.wait(1.0):
                        break
            return self._current()

    def mark_used(self) -> None:
        """While it is in use the server is checked often, so that a stall is found quickly."""
        self._used = True

    def close(self) -> None:
        if self._closed or self.inherited:
            return
        self._closed = True
        self._wake.set()
        if attachment := self._attachment:
            self._leave(attachment.session)

    def _current(self) -> Attachment:
        if self._closed:
            raise Error(_CLOSED)
        if attachment := self._attachment:
            attachment.session.check_server()
            return attachment
        problem = self.problem or Absent("not connected to the server yet")
        raise type(problem)(*problem.args)

    def _leave(self, session: Session) -> None:
        # Dropping the lock would do, but the caller may be about to free memory that the server
        # has open. With a view still open, the lock is what ends the session.
        with self._leaving:  # whichever thread comes second waits for the first one's farewell
            session.leave(Error(_CLOSED), 0 if self.stalled else SILENCE_S)

    def _run(self) -> None:
        while not self._closed:
            if self._attachment:
                self._watch(self._attachment.session)
            else:
                self._try_to_attach()
        if self._attachment:
            self._leave(self._attachment.session)
            self._attachment = None

    def _try_to_attach(self) -> None:
        self._wake.clear()
        try:
            self._attachment = self._attach()
        except Exception as error:  # whatever it is, the engine goes on and so do the retries
            self._report(
                error if isinstance(error, Error) else Error(f"attaching failed: {error!r}")
            )
        else:
            self._report(None)
        with self._attempted:
            self._attempts += 1
            self._attempted.notify_all()
        if self.problem:
            self._wake.wait(_RETRY_AFTER_FAULT_S if self._faults > _PASSING_FAULTS else _RETRY_S)

    def _watch(self, session: Session) -> None:
        """Return when the session is over."""
        try:
            with contextlib.closing(session.open_channel()) as channel:
                due = time.monotonic() + self._heartbeat_interval_s
                while not self._closed:
                    self._wake.wait(_WATCH_S)
                    self._wake.clear()
                    session.check_server()
                    if self._used or session.in_use or time.monotonic() >= due:
                        self._used = False
                        self._heartbeat(session, channel)
                        due = time.monotonic() + self._heartbeat_interval_s
        except Exception as error:
            if not self._closed:
                # Whatever ended the session, the next attempt may well succeed.
                outage = (type(error) if isinstance(error, Outage) else Absent)(str(error))
                session.end(outage)
                self._report(outage)
                self._attachment, self.stalled = None, False

    def _heartbeat(self, session: Session, channel: Channel) -> None:
        request_id = channel.send(Heartbeat())
        for tick in range(1, round(SILENCE_S / TICK_S) + 1):
            if (reply := channel.receive(TICK_S)) and reply.id == request_id:
                session.unpack(reply, Done)
                self.stalled = False
                return
            session.check_server()
            self.stalled = tick * TICK_S >= STALL_S
        raise session.silence(SILENCE_S)

    def _report(self, problem: Error | None) -> None:
        """Warn once for an outage, once if the server turns us away, and once when all is well."""
        self.problem = problem and type(problem)(*problem.args)
        kind = Outage if isinstance(problem, Outage) else Error
        self._faults = self._faults + 1 if problem and kind is Error else 0
        if not problem:
            if self._warned:
                log.warning("kvshm: connected to the server, and caching resumes")
            self._warned.clear()
            return
        if kind is Outage:
            news = not self._warned and not self._quiet
        else:
            lasting = self._attempts == 0 or self._faults > _PASSING_FAULTS
            news = lasting and Error not in self._warned
        if news:
            self._warned.add(kind)
            log.warning("kvshm: running uncached: %s", problem)
