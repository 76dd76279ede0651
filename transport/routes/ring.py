"""`ring`: the client streams through a ring per direction while the server works the other side."""

import contextlib
import ctypes
import functools
import itertools
import secrets
from collections.abc import Callable, Sequence

import numpy as np
import posix_ipc
from msgspec.structs import replace

from kvshm.shm_layout import arena, segment
from kvshm.shm_layout.errors import Error
from kvshm.shm_layout.mapping import Mapping
from kvshm.shm_layout.ring import PAYLOAD_BYTES, SLOT_BYTES, SLOTS, Ring
from kvshm.transport import host_copy
from kvshm.transport.cuda.copier import CudaCopier
from kvshm.transport.cuda.driver import CudaError, Device
from kvshm.transport.cuda.pinning import Pinner
from kvshm.transport.messages import Copy, Done, Probe, Register
from kvshm.transport.paged import PagedMemory
from kvshm.transport.plan import Direction, Ints, Pieces, Plan, pair
from kvshm.transport.session import TICK_S, Session

Idle = Callable[[], None]  # called for each tick spent waiting; it raises to give up

_PROBE_BYTES = 4096


class RingClient:
    def __init__(
        self, session: Session, memory: PagedMemory, register: Register, device: Device | None
    ) -> None:
        self._session, self._memory = session, memory
        session.call(replace(register, route="ring"), Done)
        self._rings: dict[Direction, Ring] = {}
        self._copiers: dict[Direction, Callable[[Plan], None]]
        self._copiers = dict.fromkeys(Direction, host_copy.copy)
        for direction in Direction:
            ring = Ring.open(_name(session.epoch, session.id, direction), session.epoch)
            self._rings[direction] = ring
            session.on_close.callback(ring.close)
            if device:
                pinner = Pinner(ring.address, PAYLOAD_BYTES, f"the {direction} ring")
                session.on_close.callback(pinner.close)
                pinner.pin(0, device)
                copier = session.on_close.enter_context(contextlib.closing(CudaCopier(device)))
                self._copiers[direction] = copier.copy
        session.call(Probe(), Done, meanwhile=self._probe)

    def copy(
        self, direction: Direction, lease: int, extents: bytes, block_ids: Sequence[Ints]
    ) -> None:
        blocks = self._memory.pieces(block_ids)
        leased_bytes = arena.total_bytes(extents)
        if blocks.size_bytes != leased_bytes:
            raise Error(f"{blocks.size_bytes} bytes of blocks do not fit a lease of {leased_bytes}")
        failures: list[CudaError] = []

        def copy_slot(plan: Plan) -> None:
            # After a failure the slots go round empty, which keeps the two sides in step.
            try:
                if not failures:
                    self._copiers[direction](plan)
            except CudaError as error:
                failures.append(error)

        stream = _produce if direction is Direction.STORE else _consume
        meanwhile = functools.partial(stream, self._rings[direction], blocks, copy_slot)
        self._session.call(Copy(lease, direction), Done, meanwhile=meanwhile)
        if failures:
            raise failures[0]

    def _probe(self, idle: Idle) -> None:
        pattern, scratch = secrets.token_bytes(_PROBE_BYTES), Mapping(_PROBE_BYTES)
        pieces = Pieces.single(scratch.address, _PROBE_BYTES)
        ctypes.memmove(scratch.address, pattern, _PROBE_BYTES)
        _produce(self._rings[Direction.STORE], pieces, host_copy.copy, idle)
        scratch.array[:] = 0
        _consume(self._rings[Direction.LOAD], pieces, host_copy.copy, idle)
        if scratch.array.tobytes() != pattern:
            raise Error("the ring's test copy came back changed; restart the server")


class RingServer:
    def __init__(
        self, epoch: int, session: int, gid: int | None, idle: Idle, on_close: contextlib.ExitStack
    ) -> None:
        self._idle = idle
        self._rings: dict[Direction, Ring] = {}
        for direction in Direction:
            ring = self._rings[direction] = Ring.create(
                _name(epoch, session, direction), epoch, gid
            )
            on_close.callback(ring.close)
            on_close.callback(ring.unlink)

    def probe(self) -> None:
        for ring in self._rings.values():
            ring.unlink()  # both sides hold it now
        scratch = Mapping(_PROBE_BYTES)
        for direction in (Direction.STORE, Direction.LOAD):
            self.copy(direction, Pieces.single(scratch.address, _PROBE_BYTES), ())

    def copy(self, direction: Direction, l1: Pieces, block_ids: Sequence[Ints]) -> None:
        stream = _consume if direction is Direction.STORE else _produce
        stream(self._rings[direction], l1, host_copy.copy, self._idle)


def _produce(ring: Ring, source: Pieces, copy: Callable[[Plan], None], idle: Idle) -> None:
    plan = pair(_next_slots(ring, source.size_bytes), source)
    _pass_slots(plan, ring.free, ring.filled, copy, idle)


def _consume(ring: Ring, destination: Pieces, copy: Callable[[Plan], None], idle: Idle) -> None:
    plan = pair(destination, _next_slots(ring, destination.size_bytes))
    _pass_slots(plan, ring.filled, ring.free, copy, idle)


def _next_slots(ring: Ring, size_bytes: int) -> Pieces:
    starts = np.arange(0, size_bytes, SLOT_BYTES)
    slots = (ring.next_slot + np.arange(len(starts))) % SLOTS
    ring.next_slot = (ring.next_slot + len(starts)) % SLOTS
    return Pieces(ring.address + slots * SLOT_BYTES, np.minimum(SLOT_BYTES, size_bytes - starts))


def _pass_slots(
    plan: Plan,
    take: posix_ipc.Semaphore,
    give: posix_ipc.Semaphore,
    copy: Callable[[Plan], None],
    idle: Idle,
) -> None:
    starts = np.flatnonzero((plan.sizes.cumsum() - plan.sizes) % SLOT_BYTES == 0).tolist()
    # Cut ahead of time: each slot's copy pushes the interpreter out of the processor's cache.
    for part in [plan.part(*span) for span in itertools.pairwise([*starts, len(plan.sizes)])]:
        while not _acquire(take):
            idle()
        copy(part)
        give.release()


def _acquire(semaphore: posix_ipc.Semaphore) -> bool:
    try:
        semaphore.acquire(TICK_S)
    except (posix_ipc.BusyError, posix_ipc.SignalError):
        return False
    return True


def _name(epoch: int, session: int, direction: Direction) -> str:
    return segment.name_of(epoch, f"{session:016x}-{direction}")
