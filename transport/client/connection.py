"""The client's side of the protocol. No I/O: events come in, and what to send or copy goes out.

    connection:  UP <-> STALLED        transfer:  QUEUED -> ASKED -> COPYING -> CLOSING -> DONE
                  |        |
                  +-> DRAINING -> DOWN

A transfer skips COPYING where only the server copies, and CLOSING where it has no lease to end or
need not hear that it has ended. There is one way to recover from anything uncertain: `end`. The
connection then drains, and is DOWN once no copy and no view needs its leases, and the server can
write its blocks no more.
"""

import collections
import contextlib
import enum
import itertools
import logging
import math
import weakref
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from typing import Any, NamedTuple

from kvshm.shm_layout.errors import Error, bare
from kvshm.transport.client.channel import A, absence, expect, silence
from kvshm.transport.copy.plan import Direction, Ints
from kvshm.transport.protocol import messages as m
from kvshm.transport.protocol.address import Address
from kvshm.transport.protocol.leasing import DMA_GRACE_S, WINDOW, CopyingSide

log = logging.getLogger(__name__)

STALL_S = 0.4  # of silence, after which an engine waits for nothing
SILENCE_S = 3.0  # after which the connection ends
DEADLINE_S, SLOWEST_BYTES_PER_S = 10.0, 50e6  # a transfer has the one, and its size at the other
SLOWEST_CHUNKS_PER_S = 10_000  # the index takes time too, however small they are
_WINDOW_SHARE = 1 / 8  # of the pool: space that is leased ahead cannot be evicted
_GATHER_BYTES = 256 << 20  # over the next copy's size: how many requests may wait for its end
_ABANDONED_S = 0.5
_FAREWELL_INTERVAL_S = 0.5
_UNANSWERED, _HEARTBEAT, _FAREWELL = range(3)  # request ids

State = enum.Enum("State", "UP STALLED DRAINING DOWN")
Phase = enum.Enum("Phase", "QUEUED ASKED COPYING CLOSING DONE")


class Headless(Error):
    """A store wrote nothing, as the server lacks the chunks before those that it offered."""


class Transfer(Future[int]):
    """Resolves to a number of tokens. Until then its blocks belong to kvshm."""

    grant: m.Reserved | m.Found
    outcome: int | Error = 0
    phase = Phase.QUEUED
    due = math.inf  # on the connection's clock
    abandoned = False
    cut_off = False  # its connection has ended

    def __init__(
        self, request: m.Store | m.Retrieve, block_ids: Sequence[Ints], whole: bool = False
    ) -> None:
        super().__init__()
        self.request, self.block_ids, self.whole = request, block_ids, whole
        self.direction = Direction.STORE if isinstance(request, m.Store) else Direction.LOAD
        groups = zip(request.namespace.groups, block_ids, strict=False)
        self.size_bytes = sum(len(ids) * sum(group.block_bytes) for group, ids in groups)

    def start(self) -> bool:
        """False if it was cancelled."""
        was_queued, self.phase = self.phase is Phase.QUEUED, Phase.ASKED
        return was_queued and self.set_running_or_notify_cancel()

    def resolve(self, outcome: int | Error) -> None:
        self.start()
        self.phase = Phase.DONE
        with contextlib.suppress(InvalidStateError):  # cancelled
            if isinstance(outcome, Error):
                self.set_exception(bare(outcome))
            else:
                self.set_result(outcome)


class _Call(NamedTuple):
    future: Future[Any]
    expected: type[Any]
    timeout_s: float
    due: float


class Connection:
    def __init__(self, address: Address, epoch: int, welcome: m.Welcome, timeout_s: float) -> None:
        self.address, self.epoch, self.welcome, self.timeout_s = address, epoch, welcome, timeout_s
        self.state = State.UP
        self.ended: Error | None = None
        self.copier = CopyingSide.CLIENT
        self.heartbeat_interval_s: float | None = None  # once it has registered
        self.used = False  # since the last tick
        self.views: weakref.WeakSet[object] = weakref.WeakSet()
        self.to_send: list[tuple[m.Body, int]] = []
        self.to_copy: collections.deque[Transfer] = collections.deque()
        self.in_flight: dict[Direction, list[Transfer]] = {d: [] for d in Direction}
        self._queued = {d: collections.deque[Transfer]() for d in Direction}
        # Those that hold space by the time that the server reads the next request, and how much.
        self._ahead: dict[Direction, dict[Transfer, int]] = {d: {} for d in Direction}
        self._pending: dict[int, Transfer | _Call] = {}
        self._ids = itertools.count(_FAREWELL + 1)
        self._now = self._heartbeat_at = self._farewell_at = self._patient_until = 0.0
        self._silent_since = math.inf  # when the oldest unanswered heartbeat went out
        self._released_at = math.inf  # from when the server touches this client's memory no more

    # What the client wants

    def ask(self, body: m.Body, expected: type[A], timeout_s: float, future: Future[A]) -> None:
        self._send(body, _Call(future, expected, timeout_s, self._now + timeout_s))

    def release(self, lease: int) -> None:
        self.to_send.append((m.Release(lease, used=True), _UNANSWERED))

    def submit(self, transfer: Transfer) -> None:
        self._queued[transfer.direction].append(transfer)
        self._fill_window(transfer.direction)

    def end(self, reason: Error, patience_s: float = 0) -> None:
        """With patience, it stays that long for the server to let go of this client's memory."""
        if not self.ended:
            reason, until = bare(reason), self._now + patience_s
            self.ended, self.state, self._patient_until = reason, State.DRAINING, until

    @property
    def awaits_farewell(self) -> bool:
        return self._now < self._patient_until and self._released_at == math.inf

    def may_gather(self, direction: Direction) -> bool:
        """Whether what there is to send can wait for the end of a small copy that is under way."""
        gathered, ahead = len(self.to_send), self._ahead[direction]
        # Each copy adds a commit and a new request, so half of the window is left to run meanwhile.
        if self.ended or self.copier is not CopyingSide.CLIENT or gathered >= len(ahead):
            return False
        following = next(iter(ahead))
        return following.phase is Phase.COPYING and gathered * following.size_bytes < _GATHER_BYTES

    # What happens

    def on_reply(self, reply: m.Reply) -> None:
        if reply.epoch != self.epoch:
            return self.end(self.gone())
        self._silent_since = math.inf
        if self.state is State.STALLED:
            self.state = State.UP
            for direction in Direction:
                self._fill_window(direction)
        answer = reply.body
        if isinstance(asker := self._pending.pop(reply.id, None), Transfer):
            if answer == m.Refusal(m.NO_SESSION):  # as a heartbeat would soon find
                self.end(Error(m.NO_SESSION))
            self._on_answer(asker, answer)
        elif asker:
            try:
                asker.future.set_result(expect(answer, asker.expected))
            except Error as error:
                asker.future.set_exception(bare(error))
        elif reply.id == _FAREWELL and isinstance(answer, m.Done):
            self._released_at = self._now
        elif reply.id < _FAREWELL and isinstance(answer, m.Refusal):
            self.end(Error(answer.reason))

    def on_copied(self, transfer: Transfer, error: Error | None) -> None:
        """The copy has ended, on whichever side."""
        lease, is_store = transfer.grant.lease, transfer.direction is Direction.STORE
        if is_store and not error:
            error = _given_up() if transfer.abandoned else self.ended
        if not error and not is_store and self.copier is CopyingSide.CLIENT:
            self.release(lease)
            return self._finish(transfer, transfer.outcome)
        transfer.phase, transfer.outcome = Phase.CLOSING, error or transfer.outcome
        if self.copier is not CopyingSide.BOTH:  # else the server's part may still be running
            self._ahead[transfer.direction].pop(transfer, None)
        self._send(
            m.Commit(lease) if is_store and not error else m.Release(lease, not error), transfer
        )
        self._fill_window(transfer.direction)

    def on_death(self) -> None:
        self.end(self.gone())
        self._released_at = min(self._released_at, self._now + DMA_GRACE_S)

    def on_tick(self, elapsed_s: float) -> None:
        self._now += elapsed_s
        if self.ended:
            return
        calls = [each for each in self._pending.values() if isinstance(each, _Call)]
        if late := [call.timeout_s for call in calls if self._now >= call.due]:
            self.end(silence(self.address, late[0]))
        for flying in self.in_flight.values():
            self._check_deadlines(flying)
        if self.heartbeat_interval_s is not None:
            self._check_server(self.heartbeat_interval_s)

    def drain(self) -> None:
        """Call after any events, once it has ended."""
        assert self.ended
        for request_id, asker in list(self._pending.items()):
            if isinstance(asker, _Call):
                del self._pending[request_id]
                asker.future.set_exception(bare(self.ended))
        for direction in Direction:
            for transfer in self.in_flight[direction].copy():
                transfer.cut_off = True
                if transfer.phase is not Phase.DONE and not self._is_at_risk(transfer):
                    known = isinstance(transfer.outcome, Error)
                    self._finish(transfer, transfer.outcome if known else self.ended)
            while self._queued[direction]:
                self._queued[direction].popleft().resolve(self.ended)
        if not (any(self.in_flight.values()) or self.views or self.awaits_farewell):
            self.state = State.DOWN
        elif self._released_at == math.inf and self._now >= self._farewell_at:
            self._farewell_at = self._now + _FAREWELL_INTERVAL_S
            self.to_send.append((m.Unregister(), _FAREWELL))

    # A transfer's way

    def _fill_window(self, direction: Direction) -> None:
        queued, flying = self._queued[direction], self.in_flight[direction]
        ahead, most_bytes = self._ahead[direction], _WINDOW_SHARE * self.welcome.pool_bytes
        while queued and len(ahead) < WINDOW and len(flying) < 2 * WINDOW:
            is_large = ahead and sum(ahead.values(), queued[0].size_bytes) > most_bytes
            if is_large or self.state is not State.UP:
                return
            flying.append(transfer := queued[0])  # first: an interrupt must not lose it
            queued.popleft()
            if not transfer.start():
                flying.pop()
                continue
            ahead[transfer] = transfer.size_bytes
            if self.copier is CopyingSide.CLIENT:
                self._send(transfer.request, transfer)
            else:
                blocks = transfer.block_ids if self.copier is CopyingSide.SERVER else ()
                copy = m.Copy(transfer.request, [ids.tobytes() for ids in blocks], transfer.whole)
                self._send(copy, transfer)

    def _on_answer(self, transfer: Transfer, answer: m.Answer) -> None:
        if transfer.phase is Phase.ASKED:
            self._on_grant(transfer, answer)
        elif transfer.phase is Phase.CLOSING:
            self._on_closed(transfer, answer)
        elif isinstance(answer, m.Reserved | m.Found) and answer.lease:  # too late
            self.to_send.append((m.Release(answer.lease), _UNANSWERED))

    def _on_grant(self, transfer: Transfer, answer: m.Answer) -> None:
        is_store = transfer.direction is Direction.STORE
        try:
            grant = expect(answer, m.Reserved) if is_store else expect(answer, m.Found)
        except Error as error:
            return self._finish(transfer, bare(error))
        transfer.grant, transfer.outcome = grant, _outcome(transfer, grant)
        if not grant.lease:
            self._finish(transfer, transfer.outcome)
        elif isinstance(transfer.outcome, Error):
            self.on_copied(transfer, transfer.outcome)
        elif self.copier is CopyingSide.SERVER:
            self.on_copied(transfer, None)
        else:
            transfer.phase = Phase.COPYING
            self.to_copy.append(transfer)

    def _on_closed(self, transfer: Transfer, answer: m.Answer) -> None:
        outcome = transfer.outcome
        try:
            chunks = expect(answer, m.Done).chunks
            if transfer.direction is Direction.STORE and not isinstance(outcome, Error):
                outcome = chunks * transfer.request.namespace.chunk_tokens
        except Error as error:
            outcome = bare(error)
            self.end(outcome)  # its lease may be left with no owner
        self._finish(transfer, outcome)

    def _finish(self, transfer: Transfer, outcome: int | Error) -> None:
        flying = self.in_flight[transfer.direction]
        transfer.start()
        transfer.phase, transfer.outcome = Phase.DONE, outcome
        self._ahead[transfer.direction].pop(transfer, None)
        # A store that wrote nothing may have skipped what an earlier one has yet to commit.
        if transfer.direction is Direction.LOAD or isinstance(outcome, Error):
            flying.remove(transfer)
            transfer.resolve(outcome)
        while flying and flying[0].phase is Phase.DONE:
            oldest = flying.pop(0)
            oldest.resolve(oldest.outcome)
        self._fill_window(transfer.direction)

    def _is_at_risk(self, transfer: Transfer) -> bool:
        """Whether a copy may yet touch its blocks, however long the server has been stopped."""
        server_writes = self.copier is CopyingSide.SERVER and transfer.direction is Direction.LOAD
        return transfer.phase is Phase.COPYING or (server_writes and self._now < self._released_at)

    def _send(self, body: m.Body, asker: Transfer | _Call) -> None:
        self._pending[request_id := next(self._ids)] = asker
        self.to_send.append((body, request_id))

    def gone(self) -> Error:
        return absence(f"the server at {self.address.url} has exited", self.address)

    # Time

    def _check_deadlines(self, flying: list[Transfer]) -> None:
        if flying and flying[0].due == math.inf:  # its time counts from when it is the oldest
            by_size_s = DEADLINE_S + flying[0].size_bytes / SLOWEST_BYTES_PER_S
            by_size_s += len(flying[0].request.keys) / m.KEY_BYTES / SLOWEST_CHUNKS_PER_S
            flying[0].due = self._now + min(self.timeout_s, by_size_s + self.welcome.l2_deadline_s)
        for transfer in flying.copy():
            if (
                transfer.abandoned and self.copier is CopyingSide.BOTH
            ):  # a ring cannot skip a transfer
                transfer.due = min(transfer.due, self._now + _ABANDONED_S)
            needs_only_answers = (
                self.copier is CopyingSide.CLIENT and transfer.phase is not Phase.COPYING
            )
            if transfer.abandoned and needs_only_answers and transfer in flying:
                self._finish(transfer, _given_up())
            elif self._now >= transfer.due:
                self.end(
                    Error(
                        f"a {transfer.direction} is overdue, as its copy hangs or the server at "
                        f"{self.address.url} gave no answer; if it recurs, restart the server"
                    )
                )

    def _check_server(self, interval_s: float) -> None:
        silent_s = self._now - self._silent_since
        if silent_s >= SILENCE_S:
            self.end(silence(self.address, SILENCE_S))
        elif silent_s >= STALL_S and not self.ended:
            self.state = State.STALLED
        in_use = self.used or self._pending or self.views or any(self.in_flight.values())
        if in_use or silent_s >= 0 or self._now >= self._heartbeat_at + interval_s:
            self.used, self._heartbeat_at = False, self._now
            self._silent_since = min(self._silent_since, self._now)
            self.to_send.append((m.Heartbeat(), _HEARTBEAT))


def _outcome(transfer: Transfer, grant: m.Reserved | m.Found) -> int | Error:
    """If its copy goes well. A store's tokens are known only at its commit."""
    request = transfer.request
    if isinstance(grant, m.Found):
        if transfer.whole and grant.chunks * m.KEY_BYTES < len(request.keys):
            return Error("part of the prefix left the cache after it was looked up")
        return grant.chunks * request.namespace.chunk_tokens
    if grant.unfit_chunks:
        log.warning(
            "kvshm: %d chunks did not fit in L1; raise the server's --l1-size-gb",
            grant.unfit_chunks,
        )
    return Headless("the start of the prompt is no longer cached") if grant.headless else 0


def _given_up() -> Error:
    return Error("the transfer was given up, and its blocks may have been reused")
