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
from kvshm.transport.messages import Done, Heartbeat, Unregister
from kvshm.transport.session import TICK_S, Absent, Outage, Session

log = logging.getLogger(__name__)

STALL_S = 0.4  # of silence, after which nothing waits for the server
SILENCE_S = 3.0  # after which the session is given up
_WATCH_S = 0.1
_RETRY_S = 0.2
_RETRY_AFTER_FAULT_S = 1.0


class Link:
    def __init__(
        self, attach: Callable[[], Attachment], heartbeat_interval_s: float, quiet: bool = False
    ) -> None:
        """`quiet` leaves it to another link of the same engine to report the server's outages."""
        self._quiet = quiet
        self._warned: set[type[Error]] = set()
        self.problem: Error | None = None
        self.stalled = False  # the server is alive, but has not answered for STALL_S
        self._attach = attach
        self._heartbeat_interval_s = heartbeat_interval_s
        self._attachment: Attachment | None = None
        self._pid = os.getpid()
        self._used = False
        self._closed = False
        self._wake = threading.Event()
        self._attempts = 0
        self._attempted = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="kvshm-link", daemon=True)

    def connect(self) -> None:
        """Attach now or raise, and stay attached from then on."""
        self._attachment = self._attach()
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
            raise Error("this client belongs to the process that forked this one; connect again")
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
            raise Error("this client is closed; connect again")
        if attachment := self._attachment:
            attachment.session.check_server()
            return attachment
        problem = self.problem or Absent("not connected to the server yet")
        raise type(problem)(*problem.args)

    def _leave(self, session: Session) -> None:
        # Dropping the lock would do, but the caller may be about to free memory that the server
        # has open. With a view still open, the lock is what ends the session.
        if not self.stalled and not session.in_use:
            with contextlib.suppress(Error):
                session.call(Unregister(), Done, SILENCE_S)
        session.end(Error("this client is closed; connect again"))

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
            self._wake.wait(_RETRY_S if isinstance(self.problem, Outage) else _RETRY_AFTER_FAULT_S)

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
        except Error as error:
            if not self._closed:
                session.end(error)
                self._report(error)
                self._attachment, self.stalled = None, False

    def _heartbeat(self, session: Session, channel: Channel) -> None:
        channel.send(Heartbeat())
        for tick in range(1, round(SILENCE_S / TICK_S) + 1):
            if reply := channel.receive(TICK_S):
                session.unpack(reply, Done)
                self.stalled = False
                return
            session.check_server()
            self.stalled = tick * TICK_S >= STALL_S
        raise session.silence(SILENCE_S)

    def _report(self, problem: Error | None) -> None:
        """Warn once for an outage, once if the server turns us away, and once when all is well."""
        self.problem = problem and type(problem)(*problem.args)
        if not problem:
            if self._warned:
                log.warning("kvshm: connected to the server, and caching resumes")
            self._warned.clear()
            return
        kind = Outage if isinstance(problem, Outage) else Error
        if kind not in self._warned and not (self._quiet and kind is Outage):
            self._warned.add(kind)
            log.warning("kvshm: running uncached: %s", problem)
