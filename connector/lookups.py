"""Lookups for a scheduler, which must never wait long: sent early, collected under a budget."""

import time
from dataclasses import dataclass

from kvshm.connector.link import Link
from kvshm.shm_layout.errors import Error
from kvshm.transport.client.channel import Channel
from kvshm.transport.client.session import Session
from kvshm.transport.protocol import messages as m

STEP_BUDGET_S = 0.001  # of waiting, for all the requests of one scheduler step
PATIENCE_S = 0.3  # after which an unanswered lookup is a miss
_BEHIND_BUDGET_S = 0.00025  # after a step that waited in vain
_FRESH_BUDGET_S = 0.9 * STEP_BUDGET_S
_POLL_S = 0.00005
_MAX_PENDING = 512  # under ZMQ's own queue limit


@dataclass(slots=True)
class Answer:
    sent_at: float
    wait_s: float = 0.0  # for which the server may keep it back
    chunks: int | None = None  # until it has come, or been given up
    changes: m.Changes | None = None


class Lookups:
    """For one thread. It owns its link."""

    def __init__(self, link: Link, register: m.Register) -> None:
        """The link opens each of its sessions with `register`."""
        self._link, self._register = link, register
        self._described: object = None
        self._session: Session | None = None
        self._channel: Channel | None = None
        self._pending: dict[int, Answer] = {}  # oldest first
        self._step_deadline: float | None = None
        self._budget_s = STEP_BUDGET_S

    @property
    def session(self) -> Session | None:
        return self._link.peek()

    @property
    def chunk_tokens(self) -> int | None:
        """The server's chunk size; None unless the server seems well. Never waits."""
        session = self._link.peek()
        return session.welcome.chunk_tokens if session else None

    def describe(self, engine_report: m.EngineReport) -> None:
        """Call at each step: a session that was opening meanwhile may have the earlier one."""
        self._register.engine_report = engine_report
        if self._described != (described := (self.session, engine_report)):
            self._described = described if self._send(m.Describe(engine_report), 0.0) else None

    def tell(self, notice: m.Announce | m.Retain | m.EndRetention) -> None:
        """Nobody waits for its answer."""
        self._send(notice, 0.0)

    def send(self, lookup: m.Lookup) -> Answer | None:
        """None if too many are unanswered for now. With the server down, the answer is a miss."""
        return self._send(lookup, lookup.wait_s)

    def follow(self, follow: m.Follow) -> Answer | None:
        return self._send(follow, 0.0)

    def has_ended(self, answer: Answer) -> bool:
        """Never waits."""
        if answer.chunks is None:
            self._collect()
        return answer.chunks is not None

    def _send(self, request: m.Body, wait_s: float) -> Answer | None:
        answer = Answer(time.monotonic(), wait_s)
        if len(self._pending) >= _MAX_PENDING:
            self._collect()
        if not self._follow_link():
            answer.chunks = 0
        elif len(self._pending) >= _MAX_PENDING:
            return None
        else:
            assert self._channel and self._session
            self._session.connection.used = True  # so that a stall is found quickly
            try:
                self._pending[self._channel.send(request)] = answer
            except Error:
                answer.chunks = 0
        return answer

    def wait(self, answer: Answer) -> int | None:
        """The chunks found, or None to ask again in a later step."""
        while answer.chunks is None and self.has_budget():
            # ZMQ's own wait counts in whole milliseconds, so it suits only a fresh budget.
            fresh = (self._step_deadline or 0) - time.monotonic() > _FRESH_BUDGET_S
            self._collect(STEP_BUDGET_S if fresh else 0)
            if answer.chunks is None:
                time.sleep(_POLL_S)
        return answer.chunks

    def has_budget(self) -> bool:
        if self._step_deadline is None:
            self._step_deadline = time.monotonic() + self._budget_s
        elif self._step_deadline and time.monotonic() >= self._step_deadline:
            self._step_deadline = 0.0  # spent
        return bool(self._step_deadline)

    def end_step(self) -> None:
        spent, self._step_deadline = self._step_deadline == 0, None
        if self._pending:
            self._collect()
        self._budget_s = _BEHIND_BUDGET_S if spent and self._pending else STEP_BUDGET_S

    def close(self) -> None:
        self._drop_channel()
        self._link.close()

    def _drop_channel(self) -> None:
        for answer in self._pending.values():
            answer.chunks = 0
        self._pending.clear()
        if self._channel:
            self._channel.close()
        self._session = self._channel = None

    def _follow_link(self) -> bool:
        if (session := self._link.peek()) is not self._session:
            self._drop_channel()
            if session:
                try:
                    self._session, self._channel = session, session.open_channel()
                except Error as error:
                    session.end(error)
        return self._session is not None

    def _collect(self, wait_s: float = 0) -> None:
        if not self._follow_link():
            return
        assert self._channel and self._session
        try:
            while self._pending and (reply := self._channel.receive(wait_s)):
                wait_s = 0
                if answer := self._pending.pop(reply.id, None):
                    answer.chunks = 0
                    if isinstance(reply.body, m.Changes):
                        answer.changes = self._session.unpack(reply, m.Changes)
                    else:
                        answer.chunks = self._session.unpack(reply, m.Done).chunks
        except Error as error:
            self._session.end(error)
        expired_before = time.monotonic() - PATIENCE_S - self._session.welcome.l2_deadline_s
        while self._pending:
            number, oldest = next(iter(self._pending.items()))
            if oldest.sent_at + oldest.wait_s >= expired_before:
                return
            self._pending.pop(number).chunks = 0
