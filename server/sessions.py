"""What the server keeps for each client, and for how long. No I/O but what the lanes are given.

    session:  OPENING -> ACTIVE -> DRAINING -> CLOSED -> forgotten
    lease:    LENT, or COPYING -> COPIED

A session drains when its client leaves or dies: the server's own copies end, and its route closes.
What is LENT stays until the client releases it or has died, and its DMA has had time to land.
"""

import contextlib
import enum
import functools
import logging
import math
from dataclasses import dataclass

from kvshm.server.cache.cache import Cache, Lease
from kvshm.server.keep.lease_records import LeaseRecorder
from kvshm.server.l1 import L1
from kvshm.server.runtime import Runtime
from kvshm.server.tasks import Pause, Resume, Task, advance
from kvshm.shm_layout.errors import Error
from kvshm.shm_layout.key import SERVER, KeySegment
from kvshm.transport.copy.plan import Direction, Wait
from kvshm.transport.lane import Job
from kvshm.transport.protocol import messages as m
from kvshm.transport.protocol.leasing import DMA_GRACE_S, WINDOW
from kvshm.transport.routes.route import RouteEnd, ServerResources

log = logging.getLogger(__name__)

MAX_SESSIONS = 1024
MAX_LEASES = 1024  # for each session
MAX_WAITING = 4 * WINDOW  # copies, and farewells, for each session

SessionState = enum.Enum("SessionState", "OPENING ACTIVE DRAINING CLOSED")
LeaseState = enum.Enum(
    "LeaseState", "LENT COPYING COPIED"
)  # LENT: the client itself reads or writes it


@dataclass(slots=True)
class OpenLease:
    lease: Lease
    since: float
    store: m.Store | None
    loaded_tokens: int = 0  # that a load spares its client
    state: LeaseState = LeaseState.LENT
    after_copy: Resume | None = None
    record: int = 0  # its place among a kept pool's holds


class ServerSession:
    def __init__(
        self, number: int, register: m.Register, runtime: Runtime, recorder: LeaseRecorder | None
    ) -> None:
        self.number, self.state = number, SessionState.OPENING
        self.label, self.engine, self.rank = register.label, register.engine, register.rank
        self.route_name, self.block_bytes = register.route, register.block_bytes
        self.route = runtime.routes.get(register.route or "")
        self.grace_s = DMA_GRACE_S if register.runs_dma else 0.0
        self.dead_since = math.inf
        self.leases: dict[int, OpenLease] = {}
        self.lookup_tokens = self.hit_tokens = 0
        self.end: RouteEnd | None = None
        self.echo: Wait | None = None  # the server's part in the test copy
        self.on_close = contextlib.ExitStack()
        self.farewells: list[Resume] = []
        self.jobs = 0
        self._post = runtime.post
        # A ring's client never touches L1, and the server's part of its copies dies with it.
        self._recorder = recorder if self.route and self.route.may_map_l1 else None
        self._has_dma = bool(register.runs_dma or register.cuda)  # its own, or the server's for it
        # A thread for each direction: a load never queues behind a store or a stopped peer.
        copies_here = self.route and self.route.open_server
        self.lanes = {
            direction: runtime.open_lane(direction) for direction in Direction if copies_here
        }

    def check(self) -> None:
        if self.state is not SessionState.ACTIVE:
            raise Error(m.NO_SESSION)

    def check_may_lease(self, namespace: m.Namespace) -> None:
        self.check()
        expected = tuple(group.block_bytes[self.rank : self.rank + 1] for group in namespace.groups)
        if not self.route or expected != tuple((size,) for size in self.block_bytes):
            raise Error(
                f"rank {self.rank} registered blocks of {self.block_bytes} bytes, which is not "
                "the namespace's geometry; register the tensors that the namespace describes"
            )
        if len(self.leases) >= MAX_LEASES:
            raise Error(f"this client holds {MAX_LEASES} leases, the limit; close some views")
        self.check_may_queue()

    def check_may_queue(self) -> None:
        if self.jobs >= MAX_WAITING:
            raise Error(f"this client has {MAX_WAITING} copies waiting, the limit; let some finish")

    def add_lease(self, number: int, opened: OpenLease) -> None:
        if self._recorder:
            opened.record = self._recorder.record(self.number, opened.lease, self._has_dma)
        self.leases[number] = opened

    def pop_lease(self, number: int) -> Lease:
        opened = self.leases.pop(number)
        if self._recorder:
            self._recorder.erase(opened.record)
        return opened.lease

    def on_lane(self, direction: Direction, job: Job) -> Pause:
        """The task is resumed with the job's error, or None."""

        def ended(resume: Resume, error: Error | None) -> None:
            self.jobs -= 1
            resume(error)

        def submit(resume: Resume) -> None:
            self.jobs += 1
            then = functools.partial(ended, resume)
            self.lanes[direction].submit(job, lambda error: self._post(lambda: then(error)))

        return submit


class Sessions:
    def __init__(
        self,
        key: KeySegment,
        gid: int | None,
        cache: Cache,
        l1: L1,
        runtime: Runtime,
    ) -> None:
        self._key, self._gid, self._cache, self._l1 = key, gid, cache, l1
        self._runtime, self._clock = runtime, runtime.clock
        self.recorder: LeaseRecorder | None = None  # of a kept pool
        self._all: dict[int, ServerSession] = {}
        self._stopping = False

    def present(self) -> list[ServerSession]:
        return [
            session for session in self._all.values() if session.state is not SessionState.CLOSED
        ]

    def find(self, number: int) -> ServerSession:
        if session := self._all.get(number):
            return session
        raise Error(m.NO_SESSION)

    def check_open(self) -> None:
        if self._stopping:
            raise Error("the server is shutting down; start it again")
        if len(self._all) >= MAX_SESSIONS:
            raise Error(f"the server has {MAX_SESSIONS} clients, the limit; close some")

    def register(self, number: int, register: m.Register) -> Task:
        self.check_open()
        if number == SERVER or number in self._all or not self._key.is_alive(number):
            raise Error("a session registers once, and only while it holds its lock")
        session = self._all[number] = ServerSession(number, register, self._runtime, self.recorder)
        if session.lanes:
            opening = functools.partial(self._open_route, session, register)
            if error := (yield session.on_lane(Direction.LOAD, lambda: opening)):
                self.dismiss(session)
                raise Error(*error.args)
        if session.state is SessionState.OPENING:
            session.state = SessionState.ACTIVE
        yield m.Done()
        if session.route:
            log.info("%r rank %d registered on %s", session.label, session.rank, register.route)

    def unregister(self, number: int, _: m.Unregister) -> Task:
        if session := self._all.get(number):
            self.dismiss(session)
            if len(session.farewells) >= MAX_WAITING:
                raise Error("this session's copies have not ended yet; ask again")
            if session.state is not SessionState.CLOSED:
                yield session.farewells.append
        yield m.Done()

    def dismiss(self, session: ServerSession) -> None:
        if session.state in (SessionState.OPENING, SessionState.ACTIVE):
            session.state = SessionState.DRAINING
            advance(self._drain(session), None)

    def dismiss_all(self) -> None:
        self._stopping = True
        for session in self.present():
            self.dismiss(session)

    def dismiss_dead(self) -> None:
        for session in list(self._all.values()):
            if not self._key.is_alive(session.number):
                session.dead_since = min(session.dead_since, self._clock())
                self.dismiss(session)
            if session.state is SessionState.CLOSED:
                self._release_unused(session)

    def _open_route(self, session: ServerSession, register: m.Register) -> None:
        assert session.route and session.route.open_server
        l1 = self._l1.pool, self._l1.start_pinning
        resources = ServerResources(
            self._key.epoch, session.number, self._gid, *l1, session.check, session.on_close
        )
        session.end, session.echo = session.route.open_server(register, resources)

    def _drain(self, session: ServerSession) -> Task:
        if session.lanes:
            yield session.on_lane(Direction.STORE, lambda: lambda: None)  # behind its copies
            if error := (yield session.on_lane(Direction.LOAD, lambda: session.on_close.close)):
                log.warning("closing the route of %r failed: %s", session.label, error)
        # Which ends the threads. The end refers back to the session, and keeps the rings mapped.
        session.state, session.lanes, session.end, session.echo = (
            SessionState.CLOSED,
            {},
            None,
            None,
        )
        self._release_unused(session)
        while session.farewells:
            session.farewells.pop()()
        if session.route:
            log.info("%r rank %d left", session.label, session.rank)

    def _release_unused(self, session: ServerSession) -> None:
        for number, opened in list(session.leases.items()):
            grace_s = session.grace_s if opened.store else 0
            if opened.state is not LeaseState.LENT or self._clock() >= session.dead_since + grace_s:
                self._cache.release(session.pop_lease(number))
        if not session.leases and session.dead_since < math.inf:
            self._all.pop(session.number, None)
