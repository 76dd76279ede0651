"""Sessions: what the server keeps for each client, and for how long.

    session:  OPENING -> ACTIVE -> DRAINING -> CLOSED -> forgotten

A client proves that it is alive by a lock in the key segment, on the byte at its session's number.
The session drains when the client leaves or dies: the server's own copies end, and its route is
closed. If the server has a part in a session's copies, it runs them on two *lanes*, which are
threads of that session's own.

Space that the client itself reads or writes stays leased even after the session has closed, since
a client that is merely stopped may touch it yet. Such a lease ends when the client releases it, or
when the client has died and its DMA has had time to land.
"""

import contextlib
import enum
import functools
import logging
import math
from dataclasses import dataclass
from typing import Protocol

from kvshm.server.cache.cache import Cache, Lease
from kvshm.server.l1 import L1
from kvshm.server.runtime import ServerRuntime
from kvshm.server.tasks import Pause, Resume, Steps, Task, advance
from kvshm.shm_layout.errors import Error
from kvshm.shm_layout.key import SERVER, KeySegment
from kvshm.transport.copy.plan import Direction, Wait
from kvshm.transport.lane import Errand, Lane
from kvshm.transport.protocol import messages as m
from kvshm.transport.protocol.leasing import DMA_GRACE_S, WINDOW
from kvshm.transport.routes.route import RouteEnd, ServerResources

log = logging.getLogger(__name__)

MAX_SESSIONS = 1024
MAX_LEASES = 1024  # for each session
MAX_WAITING = 4 * WINDOW  # stores, copies or `Unregister` requests, for each session

SessionState = enum.Enum("SessionState", "OPENING ACTIVE DRAINING CLOSED")


class LeaseState(enum.Enum):
    LENT = enum.auto()  # the client itself reads or writes the space
    COPYING = enum.auto()  # the server does, on a lane
    COPIED = enum.auto()


@dataclass(slots=True)
class OpenLease:
    """A lease that a session has been granted and has not ended, and how far its copy has got."""

    lease: Lease
    since: float
    store: m.Store | None  # None for a load
    loaded_tokens: int = 0  # that a load spares its client
    state: LeaseState = LeaseState.LENT
    after_copy: Resume | None = None  # a `Commit` or a `Release` that waits for the server's copy
    record: int = 0  # what `LeaseRecords.record` returned

    def end_copy(self) -> None:
        self.state = LeaseState.COPIED
        resume, self.after_copy = self.after_copy, None
        if resume:
            resume()


class LeaseRecords(Protocol):
    """Where leases are written down for a later server, as a kept pool needs."""

    def record(self, session: int, lease: Lease, has_dma: bool) -> int:
        """Return a number for `erase`. If there is no room, release the lease and raise."""

    def erase(self, record: int) -> None: ...


class ServerSession:
    """One client's connection: who it is, its leases, and the server's end of its route."""

    def __init__(
        self,
        number: int,
        register: m.Register,
        runtime: ServerRuntime,
        recorder: LeaseRecords | None,
    ) -> None:
        self.number, self.state = number, SessionState.OPENING
        self.label, self.engine, self.rank = register.label, register.engine, register.rank
        self.engine_ranks = register.engine_ranks
        self.origin = register.origin
        self.route_name, self.block_bytes = register.route, register.block_bytes
        self.route = runtime.routes.get(register.route or "")
        self.grace_s = DMA_GRACE_S if register.runs_dma else 0.0
        self.dead_since = math.inf
        self.leases: dict[int, OpenLease] = {}
        self.lookup_tokens = self.hit_tokens = 0  # the status counts these
        self.end: RouteEnd | None = None  # the server's end of the route, if it copies
        self.echo: Wait | None = None  # the server's part in the test copy
        self.on_close = contextlib.ExitStack()
        self.farewells: list[Resume] = []  # `Unregister` requests that wait for the drain
        self.errands = 0  # on its lanes
        self._post = runtime.post
        # A ring's client never touches L1, and the server's part of its copies dies with it.
        self._recorder = recorder if self.route and self.route.may_map_l1 else None
        self._has_dma = bool(register.runs_dma or register.cuda)  # its own, or the server's for it
        # A thread for each direction: a load never queues behind a store or a stopped peer.
        self.lanes: dict[Direction, Lane] = {}
        if self.route and self.route.open_server:
            self.lanes = {direction: runtime.open_lane(direction) for direction in Direction}

    @property
    def is_active(self) -> bool:
        return self.state is SessionState.ACTIVE

    def check(self) -> None:
        """Raise unless the session may still make requests and run copies."""
        if not self.is_active:
            raise Error(m.NO_SESSION)

    def check_may_lease(self, namespace: m.Namespace) -> None:
        """Raise unless this rank's blocks have the namespace's sizes, and no limit is reached."""
        self.check()
        position = namespace.position_of(self.rank)
        expected = tuple(group.block_bytes[position : position + 1] for group in namespace.groups)
        if not self.route or expected != tuple((size,) for size in self.block_bytes):
            raise Error(
                f"rank {self.rank} registered blocks of {self.block_bytes} bytes, which is not "
                "the namespace's geometry; register the tensors that the namespace describes"
            )
        if len(self.leases) >= MAX_LEASES:
            raise Error(f"this client holds {MAX_LEASES} leases, the limit; close some views")
        self.check_may_queue()

    def check_may_queue(self) -> None:
        if self.errands >= MAX_WAITING:
            raise Error(f"this client has {MAX_WAITING} copies waiting, the limit; let some finish")

    def add_lease(self, number: int, opened: OpenLease) -> None:
        if self._recorder:
            opened.record = self._recorder.record(self.number, opened.lease, self._has_dma)
        self.leases[number] = opened

    def pop_lease(self, number: int) -> Lease:
        """Forget a lease, which the caller must then commit or release in the cache."""
        opened = self.leases.pop(number)
        if self._recorder:
            self._recorder.erase(opened.record)
        return opened.lease

    def lease_after_copy(self, number: int) -> Steps[OpenLease | None]:
        """Wait for the server's part of a lease's copy, which on a ring can outlast the client's.

        Returns None if there is no such lease, as after that copy has failed.
        """
        opened = self.leases.get(number)
        if opened and opened.state is LeaseState.COPYING:
            if opened.after_copy:
                raise Error(f"lease {number} is being ended already")
            yield functools.partial(setattr, opened, "after_copy")
        return self.leases.get(number)

    def on_lane(self, direction: Direction, errand: Errand) -> Pause:
        """Return a pause that runs an errand on a lane, and resumes with its error or None."""

        def ended(resume: Resume, error: Error | None) -> None:
            self.errands -= 1
            resume(error)

        def submit(resume: Resume) -> None:
            self.errands += 1
            then = functools.partial(ended, resume)
            self.lanes[direction].submit(errand, lambda error: self._post(lambda: then(error)))

        return submit


class Sessions:
    """All sessions by number, from their registration until their client's lock has gone."""

    def __init__(
        self,
        key: KeySegment,
        gid: int | None,
        cache: Cache,
        l1: L1,
        runtime: ServerRuntime,
    ) -> None:
        self._key, self._gid, self._cache, self._l1 = key, gid, cache, l1
        self._runtime, self._clock = runtime, runtime.clock
        self.recorder: LeaseRecords | None = None  # of a kept pool
        self._all: dict[int, ServerSession] = {}
        self._stopping = False

    def present(self) -> list[ServerSession]:
        """The sessions that have not closed yet."""
        return [
            session for session in self._all.values() if session.state is not SessionState.CLOSED
        ]

    def find(self, number: int) -> ServerSession:
        if number not in self._all:
            raise Error(m.NO_SESSION)
        return self._all[number]

    def active(self, number: int) -> ServerSession:
        """Return a session that may make requests, or else raise."""
        session = self.find(number)
        session.check()
        return session

    def check_open(self) -> None:
        """Raise if no new session would be accepted."""
        if self._stopping:
            raise Error("the server is shutting down; start it again")
        if len(self._all) >= MAX_SESSIONS:
            raise Error(f"the server has {MAX_SESSIONS} clients, the limit; close some")

    def register(self, number: int, register: m.Register) -> Steps[ServerSession]:
        self.check_open()
        if number == SERVER or number in self._all or not self._key.is_alive(number):
            raise Error("a session registers once, and only while it holds its lock")
        session = self._all[number] = ServerSession(number, register, self._runtime, self.recorder)
        if session.lanes:
            opening = functools.partial(self._open_route, session, register)
            error = yield session.on_lane(Direction.LOAD, _errand(opening))
            if error:
                self.dismiss(session)
                raise Error(*error.args)
        if session.state is SessionState.OPENING:
            session.state = SessionState.ACTIVE
        if session.route:
            log.info("%r rank %d registered on %s", session.label, session.rank, register.route)
        return session

    def unregister(self, number: int, _: m.Unregister) -> Task:
        """End a session, and answer once the server touches that client's memory no more."""
        session = self._all.get(number)
        if session:
            self.dismiss(session)
            if len(session.farewells) >= MAX_WAITING:
                raise Error("this session's copies have not ended yet; ask again")
            if session.state is not SessionState.CLOSED:
                yield session.farewells.append
        yield m.Done()

    def dismiss(self, session: ServerSession) -> None:
        """Begin to drain a session, unless that has begun already."""
        if session.state in (SessionState.OPENING, SessionState.ACTIVE):
            session.state = SessionState.DRAINING
            advance(self._drain(session), None)

    def dismiss_all(self) -> None:
        self._stopping = True
        for session in self.present():
            self.dismiss(session)

    def dismiss_dead(self) -> None:
        """Drain the sessions whose clients have died, and end the leases that may end."""
        for session in list(self._all.values()):
            if not self._key.is_alive(session.number):
                session.dead_since = min(session.dead_since, self._clock())
                self.dismiss(session)
            if session.state is SessionState.CLOSED:
                self._release_unused(session)

    def _open_route(self, session: ServerSession, register: m.Register) -> None:
        assert session.route and session.route.open_server
        resources = ServerResources(
            self._key.epoch,
            session.number,
            self._gid,
            self._l1.pool,
            self._l1.start_pinning,
            session.check,
            session.on_close,
        )
        session.end, session.echo = session.route.open_server(register, resources)

    def _drain(self, session: ServerSession) -> Task:
        if session.lanes:
            # A lane ends its errands in order, so each of these waits for the copies before it.
            yield session.on_lane(Direction.STORE, _errand(lambda: None))
            error = yield session.on_lane(Direction.LOAD, _errand(session.on_close.close))
            if error:
                log.warning("closing the route of %r failed: %s", session.label, error)
        session.state = SessionState.CLOSED
        session.lanes = {}  # a lane's thread ends when the lane is dropped
        session.end = session.echo = None  # they refer to the session, and keep its rings mapped
        self._release_unused(session)
        while session.farewells:
            session.farewells.pop()()
        if session.route:
            log.info("%r rank %d left", session.label, session.rank)

    def _release_unused(self, session: ServerSession) -> None:
        """End a closed session's leases that nobody can touch, and forget it after the last."""
        for number, opened in list(session.leases.items()):
            grace_s = session.grace_s if opened.store else 0
            is_client_gone = self._clock() >= session.dead_since + grace_s
            if opened.state is not LeaseState.LENT or is_client_gone:
                self._cache.release(session.pop_lease(number))
        if not session.leases and session.dead_since < math.inf:
            self._all.pop(session.number, None)


def _errand(work: Wait) -> Errand:
    """A lane's errand that has nothing to begin early, and does all of its work in its turn."""
    return lambda: work
