"""The client's side of the protocol, as a state machine with no I/O and no clock of its own.

Its session tells it what the client wants and what has happened. It answers by filling two queues:
the requests to send, and the transfers to copy.

    UP <-> STALLED        A silent server stalls the connection, and any reply revives it.
     |        |
     +-> DRAINING -> DOWN

A transfer waits in a queue until the window has room. Then the server is asked for a lease, the
bytes are copied, and the lease is ended: by a commit for a good store, and otherwise by a release.
Where only the server copies, its answer comes after the copy, so the transfer skips COPYING. It
skips CLOSING if it has no lease to end, or need not hear that the lease has ended.

There is one way to recover from anything uncertain, which is `end`. The connection then drains. It
is DOWN once no copy and no borrow needs its leases, and the server can write its blocks no more.
"""

import collections
import enum
import itertools
import logging
import math
import weakref
from typing import Any, NamedTuple

from kvshm.shm_layout.errors import Error, bare
from kvshm.transport.client.channel import A, absence, expect, silence
from kvshm.transport.client.future import LockFreeFuture
from kvshm.transport.client.transfer import Headless, Phase, Transfer
from kvshm.transport.copy.plan import Direction
from kvshm.transport.protocol import messages as m
from kvshm.transport.protocol.address import Address
from kvshm.transport.protocol.leasing import DMA_GRACE_S, WINDOW, CopyingSide

log = logging.getLogger(__name__)

STALL_S = 0.4  # of silence, after which an engine waits for nothing
SILENCE_S = 3.0  # of silence, after which the connection ends

# A transfer is allowed a fixed time, and more for its bytes and for its chunks.
DEADLINE_S = 10.0
SLOWEST_BYTES_PER_S = 50e6
SLOWEST_CHUNKS_PER_S = 10_000

_WINDOW_SHARE = 1 / 8  # of the pool: space that is leased ahead cannot be evicted
_GATHER_BYTES = 256 << 20  # gathered requests, times the next copy's bytes, stay below this
_ABANDONED_S = 0.5  # that a ring is given to finish an abandoned transfer
_FAREWELL_INTERVAL_S = 0.5  # a farewell is an `Unregister` request, repeated until it is answered
_UNANSWERED, _HEARTBEAT, _FAREWELL = range(3)  # request ids; other requests count on from here


class ConnectionState(enum.Enum):
    UP = enum.auto()
    STALLED = enum.auto()  # the server is silent, so no further transfer is started
    DRAINING = enum.auto()  # it has ended, but something may still touch its memory
    DOWN = enum.auto()


class Borrow:
    """A caller's direct use of a session's memory, such as a view of L1.

    The connection does not go down while one lasts. It holds only a weak reference, so a borrow
    also ends when the caller drops it, as happens if an interrupt cuts its clean-up short.
    """


class _Call(NamedTuple):
    """A request that is not a transfer's, and waits for its answer."""

    future: LockFreeFuture[Any]
    expected: type[Any]
    timeout_s: float
    deadline: float
    borrow: Borrow | None


class Connection:
    """Others may read its public fields, and change them only through its methods."""

    def __init__(
        self,
        address: Address,
        epoch: int,
        welcome: m.Welcome,
        timeout_s: float,
        slack_s: float = 0.0,
    ) -> None:
        self._address, self._epoch, self._welcome = address, epoch, welcome
        self._timeout_s, self._slack_s = timeout_s, slack_s
        self.state = ConnectionState.UP
        self.ended: Error | None = None
        self._copying_side = CopyingSide.CLIENT

        # Work for the session.
        self._to_send: list[tuple[m.Body, int]] = []
        self.to_copy: collections.deque[Transfer] = collections.deque()

        # A transfer is queued, and then in flight until it resolves. Of those in flight, the window
        # has those whose `Commit` or `Release` is not queued yet (on a ring, not answered yet),
        # since they will hold space when the server reads the next request. It has their sizes.
        self._queued = {d: collections.deque[Transfer]() for d in Direction}
        self.in_flight: dict[Direction, list[Transfer]] = {d: [] for d in Direction}
        self._window: dict[Direction, dict[Transfer, int]] = {d: {} for d in Direction}
        self._pending: dict[int, Transfer | _Call] = {}  # who waits for the answer, by request id
        self._borrows: dict[weakref.ref[Borrow], int] = {}  # the lease of each, or 0
        self._ids = itertools.count(_FAREWELL + 1)

        # Times are on the connection's own clock, which only ticks move.
        self._now = 0.0
        self._heartbeat_interval_s: float | None = None  # until it has registered
        self._last_heartbeat_at = 0.0
        self._was_used = False  # since the last heartbeat
        self._silent_since = math.inf  # when the oldest unanswered heartbeat went out
        self._next_farewell_at = 0.0
        self._patient_until = 0.0  # how long `leave` stays for the answer to its farewell
        self._released_at = math.inf  # from when the server touches this client's memory no more

    # What the client wants

    def use_route(self, copying_side: CopyingSide) -> None:
        self._copying_side = copying_side

    def start_heartbeats(self, interval_s: float) -> None:
        """One goes out at every tick while the connection is in use, and else at this interval."""
        self._heartbeat_interval_s = interval_s

    def note_use(self) -> None:
        """This needs no lock: a note that is lost only puts off a heartbeat."""
        self._was_used = True

    def ask(
        self,
        body: m.Body,
        expected: type[A],
        timeout_s: float,
        future: LockFreeFuture[A],
        borrow: Borrow | None = None,
    ) -> None:
        if self.ended:
            return future.refuse(self.ended)
        self._was_used = True
        self._send(body, _Call(future, expected, timeout_s, self._now + timeout_s, borrow))

    def submit(self, transfer: Transfer) -> None:
        if self.ended:
            return transfer.refuse(self.ended)
        self._queued[transfer.direction].append(transfer)
        self._fill_window(transfer.direction)

    def begin_borrow(self, borrow: Borrow) -> None:
        self._borrows[weakref.ref(borrow)] = 0

    def end_borrow(self, borrow: Borrow) -> None:
        self._forget_borrow(weakref.ref(borrow))

    def end(self, reason: Error) -> None:
        if not self.ended:
            self.ended, self.state = bare(reason), ConnectionState.DRAINING

    def leave(self, reason: Error) -> None:
        """End, and give a server that is answering some time to let go of this client's memory."""
        if self.state is ConnectionState.UP:
            self._patient_until = self._now + SILENCE_S
        self.end(reason)

    # What the session asks

    def take_requests(self) -> list[tuple[m.Body, int]]:
        """Hand over what there is to send, with the id of each request."""
        requests, self._to_send = self._to_send, []
        return requests

    def has_backlog(self, direction: Direction) -> bool:
        """Whether transfers are waiting for room in the window."""
        return bool(self._queued[direction])

    @property
    def awaits_farewell(self) -> bool:
        """Whether `leave` still waits for the server to say that it has let go."""
        return self._now < self._patient_until and self._released_at == math.inf

    def may_gather(self, direction: Direction) -> bool:
        """Whether what there is to send can wait for the end of a small copy that is under way.

        Requests that wait share a frame, and a frame costs far more than a request in it.
        """
        gathered, window = len(self._to_send), self._window[direction]
        # Each copy adds a commit and a new request, so half of the window is left to run meanwhile.
        if self.ended or self._copying_side is not CopyingSide.CLIENT or gathered >= len(window):
            return False
        following = next(iter(window))
        return following.phase is Phase.COPYING and gathered * following.size_bytes < _GATHER_BYTES

    def server_gone(self) -> Error:
        return absence(f"the server at {self._address.url} has exited", self._address)

    # What happens

    def on_reply(self, reply: m.Reply) -> None:
        if reply.epoch != self._epoch:
            return self.end(self.server_gone())
        self._silent_since = math.inf
        if self.state is ConnectionState.STALLED:
            self.state = ConnectionState.UP
            for direction in Direction:
                self._fill_window(direction)
        answer, asker = reply.body, self._pending.pop(reply.id, None)
        if isinstance(asker, Transfer):
            self._on_transfer_answer(asker, answer)
        elif asker:
            self._on_call_answer(asker, answer)
        elif reply.id == _FAREWELL and isinstance(answer, m.Done):
            self._released_at = self._now
        elif reply.id in (_UNANSWERED, _HEARTBEAT) and isinstance(answer, m.Refusal):
            self.end(Error(answer.reason))

    def on_copied(self, transfer: Transfer, error: Error | None) -> None:
        """A transfer's copy has ended, on whichever side, so its lease can be ended."""
        lease, is_store = transfer.grant.lease, transfer.direction is Direction.STORE
        if is_store and not error:  # its blocks may have changed under the copy
            error = self.ended or (_abandoned() if transfer.abandoned else None)
        if not error and not is_store and self._copying_side is CopyingSide.CLIENT:
            self._release_after_reading(lease)  # the bytes are in place, whatever the server says
            return self._finish(transfer, transfer.outcome)
        transfer.phase, transfer.outcome = Phase.CLOSING, error or transfer.outcome
        if (
            self._copying_side is not CopyingSide.BOTH
        ):  # else the server's part may still be running
            self._window[transfer.direction].pop(transfer, None)
        if is_store and not error:
            self._send(m.Commit(lease), transfer)
        else:
            self._send(m.Release(lease, used=not error), transfer)
        self._fill_window(transfer.direction)

    def on_death(self) -> None:
        """The server's process has gone. DMA that it had queued may land for a little longer."""
        self.end(self.server_gone())
        self._released_at = min(self._released_at, self._now + DMA_GRACE_S)

    def on_tick(self, elapsed_s: float) -> None:
        self._now += elapsed_s
        for dropped in [borrow for borrow in self._borrows if borrow() is None]:
            self._forget_borrow(dropped)
        if self.ended:
            return
        for asker in self._pending.values():
            if isinstance(asker, _Call) and self._now >= asker.deadline:
                self.end(silence(self._address, asker.timeout_s))
        for in_flight in self.in_flight.values():
            self._check_deadlines(in_flight)
        if self._heartbeat_interval_s is not None:
            self._check_server(self._heartbeat_interval_s)

    def drain(self) -> None:
        """Fail all that can safely be failed. Once it has ended, call this after any events."""
        assert self.ended
        for request_id, asker in list(self._pending.items()):
            if isinstance(asker, _Call):
                del self._pending[request_id]
                asker.future.refuse(self.ended)
        for direction in Direction:
            for transfer in self.in_flight[direction].copy():
                if transfer.phase is Phase.DONE:
                    continue
                if self._is_at_risk(transfer):
                    transfer.abandon()  # so that an engine stops waiting for it
                elif isinstance(transfer.outcome, Error):
                    self._finish(transfer, transfer.outcome)
                else:
                    self._finish(transfer, self.ended)
            while self._queued[direction]:
                self._queued[direction].popleft().refuse(self.ended)
        if not (any(self.in_flight.values()) or self._borrows or self.awaits_farewell):
            self.state = ConnectionState.DOWN
        elif self._released_at == math.inf and self._now >= self._next_farewell_at:
            self._next_farewell_at = self._now + _FAREWELL_INTERVAL_S
            self._to_send.append((m.Unregister(), _FAREWELL))

    # A transfer's way

    def _fill_window(self, direction: Direction) -> None:
        """Ask the server for as many of the queued transfers as may hold space at once."""
        queued = self._queued[direction]
        while queued and self.state is ConnectionState.UP and self._has_room_for(queued[0]):
            transfer = queued.popleft()
            if transfer.start():
                transfer.phase = Phase.ASKED
                self.in_flight[direction].append(transfer)
                self._window[direction][transfer] = transfer.size_bytes
                self._send(self._first_request(transfer), transfer)

    def _has_room_for(self, transfer: Transfer) -> bool:
        window = self._window[transfer.direction]
        if len(window) >= WINDOW or len(self.in_flight[transfer.direction]) >= 2 * WINDOW:
            return False
        leased_bytes = sum(window.values()) + transfer.size_bytes
        return not window or leased_bytes <= _WINDOW_SHARE * self._welcome.pool_bytes

    def _first_request(self, transfer: Transfer) -> m.Body:
        if self._copying_side is CopyingSide.CLIENT:
            return transfer.request
        block_ids = transfer.block_ids if self._copying_side is CopyingSide.SERVER else ()
        return m.Copy(transfer.request, [ids.tobytes() for ids in block_ids], transfer.whole)

    def _on_transfer_answer(self, transfer: Transfer, answer: m.Answer) -> None:
        if answer == m.Refusal(m.NO_SESSION):  # as a heartbeat would soon find
            self.end(Error(m.NO_SESSION))
        if transfer.phase is Phase.ASKED:
            self._on_grant(transfer, answer)
        elif transfer.phase is Phase.CLOSING:
            self._on_closed(transfer, answer)
        elif isinstance(answer, m.Reserved | m.Found) and answer.lease:
            # The transfer was abandoned and has ended, so nothing will use this lease.
            self._to_send.append((m.Release(answer.lease), _UNANSWERED))

    def _on_grant(self, transfer: Transfer, answer: m.Answer) -> None:
        is_store = transfer.direction is Direction.STORE
        try:
            grant = expect(answer, m.Reserved) if is_store else expect(answer, m.Found)
        except Error as error:
            return self._finish(transfer, bare(error))
        transfer.grant, transfer.outcome = grant, _expected_outcome(transfer, grant)
        if not grant.lease:
            self._finish(transfer, transfer.outcome)
        elif isinstance(transfer.outcome, Error):
            self.on_copied(transfer, transfer.outcome)
        elif self._copying_side is CopyingSide.SERVER:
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
        """Loads and failures resolve at once, and good stores in the order in which they came.

        A store that wrote nothing may have skipped chunks that an earlier one has yet to commit.
        """
        in_flight = self.in_flight[transfer.direction]
        transfer.phase, transfer.outcome = Phase.DONE, outcome
        self._window[transfer.direction].pop(transfer, None)
        if transfer.direction is Direction.LOAD or isinstance(outcome, Error):
            in_flight.remove(transfer)
            transfer.resolve(outcome)
        while in_flight and in_flight[0].phase is Phase.DONE:
            oldest = in_flight.pop(0)
            oldest.resolve(oldest.outcome)
        self._fill_window(transfer.direction)

    def _is_at_risk(self, transfer: Transfer) -> bool:
        """Whether a copy may yet touch its blocks, however long the server has been stopped."""
        server_writes = (
            self._copying_side is CopyingSide.SERVER and transfer.direction is Direction.LOAD
        )
        return transfer.phase is Phase.COPYING or (server_writes and self._now < self._released_at)

    # Other requests

    def _on_call_answer(self, call: _Call, answer: m.Answer) -> None:
        if call.borrow and isinstance(answer, m.Found) and answer.lease:
            if weakref.ref(call.borrow) in self._borrows:
                self._borrows[weakref.ref(call.borrow)] = answer.lease
            else:  # the caller was interrupted while it waited
                self._to_send.append((m.Release(answer.lease), _UNANSWERED))
        try:
            call.future.resolve(expect(answer, call.expected))
        except Error as error:
            call.future.resolve(error)

    def _forget_borrow(self, borrow: weakref.ref[Borrow]) -> None:
        if lease := self._borrows.pop(borrow, 0):
            self._release_after_reading(lease)

    def _send(self, body: m.Body, asker: Transfer | _Call) -> None:
        request_id = next(self._ids)
        self._pending[request_id] = asker
        self._to_send.append((body, request_id))

    def _release_after_reading(self, lease: int) -> None:
        self._to_send.append((m.Release(lease, used=True), _UNANSWERED))

    # Time

    def _check_deadlines(self, in_flight: list[Transfer]) -> None:
        # A transfer's time counts from when it is the oldest, since until then it waits for others.
        if in_flight and in_flight[0].deadline == math.inf:
            in_flight[0].deadline = self._now + self._time_allowed_s(in_flight[0])
        for transfer in in_flight.copy():
            if transfer.abandoned and transfer in in_flight:
                self._hurry(transfer)
            if self._now >= transfer.deadline and transfer in in_flight:
                self.end(
                    Error(
                        f"a {transfer.direction} is overdue, as its copy hangs or the server at "
                        f"{self._address.url} gave no answer; if it recurs, restart the server"
                    )
                )

    def _time_allowed_s(self, transfer: Transfer) -> float:
        chunks = len(transfer.request.keys) / m.KEY_BYTES
        for_size_s = transfer.size_bytes / SLOWEST_BYTES_PER_S + chunks / SLOWEST_CHUNKS_PER_S
        allowed_s = DEADLINE_S + for_size_s + self._welcome.l2_deadline_s + self._slack_s
        return min(self._timeout_s, allowed_s)

    def _hurry(self, abandoned: Transfer) -> None:
        """End an abandoned transfer as soon as its route allows."""
        if self._copying_side is CopyingSide.BOTH:
            # A ring cannot skip a transfer, so it either ends soon or takes the connection with it.
            abandoned.deadline = min(abandoned.deadline, self._now + _ABANDONED_S)
        elif self._copying_side is CopyingSide.CLIENT and abandoned.phase is not Phase.COPYING:
            # It waits only for answers, and they write nothing to its blocks.
            self._finish(abandoned, _abandoned())

    def _check_server(self, interval_s: float) -> None:
        silent_s = self._now - self._silent_since
        if silent_s >= SILENCE_S:
            self.end(silence(self._address, SILENCE_S))
        elif silent_s >= STALL_S and not self.ended:
            self.state = ConnectionState.STALLED
        is_in_use = self._was_used or self._pending or self._borrows or any(self.in_flight.values())
        is_unanswered = self._silent_since != math.inf
        if is_in_use or is_unanswered or self._now >= self._last_heartbeat_at + interval_s:
            self._was_used, self._last_heartbeat_at = False, self._now
            self._silent_since = min(self._silent_since, self._now)
            self._to_send.append((m.Heartbeat(), _HEARTBEAT))


def _expected_outcome(transfer: Transfer, grant: m.Reserved | m.Found) -> int | Error:
    """The outcome if the copy goes well. A store's tokens are known only at its commit."""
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


def _abandoned() -> Error:
    return Error("the transfer was given up, and its blocks may have been reused")
