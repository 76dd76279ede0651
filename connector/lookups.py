"""The requests of an engine's scheduler, which must never wait long for the server.

The scheduler sends a lookup as soon as a request arrives, and collects the answer when it needs it.
All the waiting of one step shares a budget of a millisecond. An answer that misses the budget is
collected in a later step, and one that stays away counts as a miss. The scheduler's thread has a
socket of its own for this and reads it itself, so no other thread needs the GIL meanwhile.
"""

import itertools
import logging
from dataclasses import dataclass, field

from kvshm.connector.link import Link
from kvshm.shm_layout.errors import Error
from kvshm.transport.client.channel import Channel, Refused
from kvshm.transport.client.session import Session
from kvshm.transport.protocol import messages as m
from kvshm.transport.protocol.l2_waits import MAX_PREFILLS

log = logging.getLogger(__name__)

STEP_BUDGET_S = 0.001  # of waiting, for all the requests of one scheduler step
PATIENCE_S = 0.3  # after which an unanswered lookup is a miss
_BEHIND_BUDGET_S = 0.00025  # after a step that waited in vain
_FRESH_BUDGET_S = 0.9 * STEP_BUDGET_S
_POLL_S = 0.00005
_MAX_PENDING = 512  # under ZMQ's own queue limit


@dataclass(slots=True)
class PendingAnswer:
    """The place where the answer to one request will be put."""

    sent_at: float
    wait_s: float = 0.0  # for which the server may keep it back
    chunks: int | None = None  # None until it has come; 0 if it was refused or never came
    branch_chunks: int = 0
    l2_chunks: int = 0  # the last so many of `chunks`
    l2_wait_s: float = 0.0
    misses: list[tuple[str, int]] = field(default_factory=list)
    changes: m.Changes | None = None


class Lookups:
    """Only the scheduler's thread may use it. It owns its link, and closes it."""

    def __init__(self, link: Link, register: m.Register) -> None:
        """The link opens each of its sessions with `register`."""
        self._link, self._register = link, register
        self._clock, self._sleep = link.runtime.clock, link.runtime.sleep
        self._described: object = None  # the last report that was sent, and its session
        self._last_refusal = ""
        self._session: Session | None = None
        self._channel: Channel | None = None
        self._pending: dict[int, PendingAnswer] = {}  # oldest first
        self._step_deadline: float | None = None  # None until the step first waits
        self._is_budget_spent = False
        self._budget_s = STEP_BUDGET_S

    @property
    def session(self) -> Session | None:
        """The session, if the server seems well."""
        return self._link.peek()

    @property
    def chunk_tokens(self) -> int | None:
        """The server's chunk size, or None unless the server seems well."""
        session = self._link.peek()
        return session.welcome.chunk_tokens if session else None

    @property
    def has_l2(self) -> bool:
        session = self._link.peek()
        return bool(session and session.welcome.l2_deadline_s)

    def describe(self, engine_report: m.EngineReport) -> None:
        """Keep the server's status of this engine up to date. It is sent only if it is news.

        Call this at each step, since a session that was opening meanwhile has the earlier report.
        """
        self._register.engine_report = engine_report
        described = self.session, engine_report
        if described != self._described:
            was_sent = self._send(m.Describe(engine_report), 0.0)
            self._described = described if was_sent else None

    def tell(self, notice: m.Announce | m.Spared | m.Tally | m.Retain | m.EndRetention) -> None:
        """Send a request whose answer nobody waits for."""
        self._send(notice, 0.0)

    def send(self, lookup: m.Lookup) -> PendingAnswer | None:
        """Return None if too many are unanswered. With the server down, the answer is a miss."""
        tokens = len(lookup.keys) // m.KEY_BYTES * lookup.namespace.chunk_tokens
        prefill_s = tokens / lookup.prefill_tokens_per_s if lookup.prefill_tokens_per_s else 0
        return self._send(lookup, lookup.wait_s + MAX_PREFILLS * prefill_s)

    def follow(self, follow: m.Follow) -> PendingAnswer | None:
        """Ask what has left L1. The answer's `changes` stay None if the server does not say."""
        return self._send(follow, 0.0)

    def has_ended(self, answer: PendingAnswer) -> bool:
        """Whether the answer has come, or will never come. This does not wait."""
        if answer.chunks is None:
            self._collect()
        return answer.chunks is not None

    def _send(self, request: m.Body, wait_s: float) -> PendingAnswer | None:
        answer = PendingAnswer(self._clock(), wait_s)
        if len(self._pending) >= _MAX_PENDING:
            self._collect()
        if not self._match_session():
            answer.chunks = 0
        elif len(self._pending) >= _MAX_PENDING:
            return None
        else:
            assert self._channel and self._session
            self._session.note_use()
            try:
                self._pending[self._channel.send(request)] = answer
            except Error:
                answer.chunks = 0
        return answer

    def wait(self, answer: PendingAnswer) -> int | None:
        """Wait within the step's budget. Return the chunks found, or None to ask again later."""
        while answer.chunks is None and self.has_budget():
            # ZMQ's own wait counts in whole milliseconds, so it suits only a fresh budget.
            fresh = (self._step_deadline or 0) - self._clock() > _FRESH_BUDGET_S
            self._collect(STEP_BUDGET_S if fresh else 0)
            if answer.chunks is None:
                self._sleep(_POLL_S)
        return answer.chunks

    def has_budget(self) -> bool:
        """Whether this step may still wait. Its budget starts to run at the first call."""
        if self._step_deadline is None:
            self._step_deadline = self._clock() + self._budget_s
        elif not self._is_budget_spent:
            self._is_budget_spent = self._clock() >= self._step_deadline
        return not self._is_budget_spent

    def end_step(self) -> None:
        """Renew the budget. It shrinks while the server is too far behind to answer within it."""
        if self._pending:
            self._collect()
        is_behind = self._is_budget_spent and self._pending
        self._budget_s = _BEHIND_BUDGET_S if is_behind else STEP_BUDGET_S
        self._step_deadline, self._is_budget_spent = None, False

    def close(self) -> None:
        self._drop_channel()
        self._link.close()

    def move_to(self, link: Link, register: m.Register) -> None:
        """Go on with another link, in place of the one that it had."""
        self.close()
        self._link, self._register = link, register

    def _drop_channel(self) -> None:
        for answer in self._pending.values():
            answer.chunks = 0
        self._pending.clear()
        if self._channel:
            self._channel.close()
        self._session = self._channel = None

    def _match_session(self) -> bool:
        """Keep the socket on the link's present session. Return whether there is one."""
        session = self._link.peek()
        if session is not self._session:
            self._drop_channel()
            if session:
                try:
                    self._session, self._channel = session, session.open_channel()
                except Error as error:
                    session.end(error)
        return self._session is not None

    def _collect(self, wait_s: float = 0) -> None:
        """Take in the replies that have come, and count as misses those that are too late."""
        if not self._match_session():
            return
        assert self._channel and self._session
        try:
            while self._pending and (reply := self._channel.receive(wait_s)):
                wait_s = 0
                if answer := self._pending.pop(reply.id, None):
                    self._fill_in(answer, reply, self._session)
        except Error as error:
            self._session.end(error)
        expired_before = self._clock() - PATIENCE_S - self._session.welcome.l2_deadline_s
        old = itertools.takewhile(lambda it: it[1].sent_at < expired_before, self._pending.items())
        for number, answer in list(old):
            if answer.sent_at + answer.wait_s < expired_before:
                self._pending.pop(number).chunks = 0

    def _fill_in(self, answer: PendingAnswer, reply: m.Reply, session: Session) -> None:
        """These requests hold nothing, so a refusal costs only that request. The session ends
        only if the server says that it no longer knows it.
        """
        answer.chunks = 0
        try:
            if isinstance(reply.body, m.Changes):
                answer.changes = session.unpack(reply, m.Changes)
            else:
                done = session.unpack(reply, m.Done)
                answer.chunks, answer.branch_chunks = done.chunks, done.branch_chunks
                answer.l2_chunks, answer.l2_wait_s = done.l2_chunks, done.l2_wait_s
                answer.misses = done.misses
        except Refused as refusal:
            reason = str(refusal)
            if reason == m.NO_SESSION:
                raise
            if reason != self._last_refusal:
                self._last_refusal = reason
                log.warning("kvshm: the server refused a request, and caching goes on: %s", reason)
