"""`ring`: the bytes pass through a small ring of slots in shared memory, one for each direction.

For a store the client fills slots from its blocks while the server empties them into L1, and a load
goes the other way. That is two copies, but they overlap, and the client never maps L1. Two
semaphores count a ring's free and filled slots. Both sides must pass every slot of every transfer
in the same order, so each slot is tagged with its lease, and a wrong tag ends the session.
"""

import collections
import contextlib
import functools
import itertools
import secrets
from collections.abc import Callable, Sequence

import numpy as np
import posix_ipc

from kvshm.shm_layout import arena, segment
from kvshm.shm_layout.errors import Error, bare
from kvshm.shm_layout.mapping import Mapping
from kvshm.shm_layout.ring import PAYLOAD_BYTES, SLOT_BYTES, SLOTS, Ring
from kvshm.transport import lane
from kvshm.transport.copy import host_copy
from kvshm.transport.copy.paged import PagedMemory
from kvshm.transport.copy.plan import Copier, Direction, Ints, Pieces, Plan, Span, Wait, pair
from kvshm.transport.cuda.copier import CudaCopier
from kvshm.transport.cuda.driver import Device
from kvshm.transport.cuda.pinning import Pinner
from kvshm.transport.protocol.messages import Probe, Register
from kvshm.transport.routes.route import ClientResources, RouteEnd, ServerResources

_PROBE_BYTES = 4096
_WAIT_S = 0.05
_OUT_OF_STEP = "the two sides of a ring are out of step, as after a lost message; try again"


class _Pump:
    """One side of one ring, which either fills its slots or empties them.

    While it waits for the other side it calls `check`, which raises once the session has ended. If
    it has to stop in the middle of a transfer, it calls `quit` to end the session.
    """

    def __init__(
        self, ring: Ring, fills: bool, check: Callable[[], None], quit: Callable[[Exception], None]
    ) -> None:
        self.ring, self._fills, self._check, self._quit = ring, fills, check, quit
        self._take, self._give = (ring.free, ring.filled) if fills else (ring.filled, ring.free)
        # Between two CPUs, helpers would only take the other side's core.
        self.copier: Copier = functools.partial(host_copy.submit, helped=False)
        self._in_step = True

    def run(self, lease: int, stream: Callable[[], Pieces]) -> None:
        """Move one transfer's bytes between the ring and `stream`, slot by slot.

        After a copy has failed, the remaining slots go round without a copy. That keeps the two
        sides in step, and the failure is raised at the end.
        """
        in_flight: collections.deque[Wait | Error] = collections.deque()
        failures: list[Error] = []

        def end_oldest() -> None:
            if failure := lane.end(in_flight.popleft()):
                failures.append(failure)

        try:
            self._check()
            if not self._in_step:
                raise Error(_OUT_OF_STEP)
            for slot, part in self._parts(stream()):
                # While no slot is to be had, finish the copies under way and pass their slots on.
                while not _acquire(self._take, 0 if in_flight else _WAIT_S):
                    if in_flight:
                        end_oldest()
                        self._give.release()
                    else:
                        self._check()
                self._claim(slot, lease)
                job = functools.partial(self.copier, part)
                in_flight.append(failures[0] if failures else lane.begin(job))
            while in_flight:
                end_oldest()
                self._give.release()
        except Exception as error:
            self._in_step = False
            while in_flight:
                end_oldest()
            self._quit(error)
            raise
        if failures:
            raise bare(failures[0])

    def _parts(self, stream: Pieces) -> list[tuple[int, Plan]]:
        """Return the slots that the stream will take, each with the plan of its copy.

        They are all planned first, since each copy pushes the interpreter out of the CPU's cache.
        """
        size_bytes = stream.size_bytes
        starts = np.arange(0, size_bytes, SLOT_BYTES)
        slots = (self.ring.next_slot + np.arange(len(starts))) % SLOTS
        self.ring.next_slot = (self.ring.next_slot + len(starts)) % SLOTS
        sizes = np.minimum(SLOT_BYTES, size_bytes - starts)
        in_ring = Pieces(self.ring.address + slots * SLOT_BYTES, sizes)
        plan = pair(in_ring, stream) if self._fills else pair(stream, in_ring)
        offsets = plan.sizes.cumsum() - plan.sizes
        firsts = np.flatnonzero(offsets % SLOT_BYTES == 0).tolist()  # the pieces that begin a slot
        parts = [plan.part(*span) for span in itertools.pairwise([*firsts, len(plan.sizes)])]
        return list(zip(slots.tolist(), parts, strict=True))

    def _claim(self, slot: int, lease: int) -> None:
        if self._fills:
            self.ring.leases[slot] = lease
        elif self.ring.leases[slot] != lease:
            raise Error(_OUT_OF_STEP)


class _RingEnd:
    """Either side's end. `stream` says where that side's bytes lie: in the blocks, or in L1."""

    def __init__(
        self, pumps: dict[Direction, _Pump], stream: Callable[[bytes, Sequence[Ints]], Pieces]
    ) -> None:
        self._pumps, self._stream = pumps, stream

    def begin(
        self, direction: Direction, lease: int, extents: bytes, block_ids: Sequence[Ints]
    ) -> Wait:
        stream = functools.partial(self._stream, extents, block_ids)
        return functools.partial(self._pumps[direction].run, lease, stream)


def open_client(
    resources: ClientResources, register: Register, memory: PagedMemory, device: Device | None
) -> RouteEnd:
    """Open the rings that the server makes, and send a page there and back as the test copy."""

    def check() -> None:
        resources.check()
        if probed.done():  # the server may have refused its part in the test copy
            probed.result()

    def blocks(extents: bytes, block_ids: Sequence[Ints]) -> Pieces:
        pieces, leased_bytes = memory.pieces(block_ids), arena.total_bytes(extents)
        if pieces.size_bytes != leased_bytes:
            raise Error(f"{pieces.size_bytes} bytes of blocks do not fit a lease of {leased_bytes}")
        return pieces

    resources.call(register)
    pumps = {}
    for direction in Direction:
        ring = Ring.open(_name(resources.epoch, resources.session, direction), resources.epoch)
        resources.on_close.callback(ring.close)
        pumps[direction] = _Pump(ring, direction is Direction.STORE, check, resources.end)

    probed = resources.ask(Probe())
    pattern, page = secrets.token_bytes(_PROBE_BYTES), Mapping(_PROBE_BYTES)
    page.array[:] = memoryview(pattern)
    _pass_page(pumps[Direction.STORE], page)
    page.array[:] = 0
    _pass_page(pumps[Direction.LOAD], page)
    probed.result()
    if page.array.tobytes() != pattern:
        raise Error("the ring's test copy came back changed; restart the server")

    if not device:
        return _RingEnd(pumps, blocks)
    for direction, pump in pumps.items():
        span = Span(pump.ring.address, PAYLOAD_BYTES, PAYLOAD_BYTES)
        pinner = Pinner(span, f"the {direction} ring")
        resources.on_close.enter_context(contextlib.closing(pinner)).pin(0, device)
        pump.copier = resources.on_close.enter_context(contextlib.closing(CudaCopier(device)))
    return _RingEnd(pumps, blocks)


def open_server(register: Register, resources: ServerResources) -> tuple[RouteEnd, Wait]:
    """Make the two rings. The server's part in the test copy is to send the page back."""
    pumps = {}
    for direction in Direction:
        ring = Ring.create(
            _name(resources.epoch, resources.session, direction), resources.epoch, resources.gid
        )
        resources.on_close.callback(ring.close)
        resources.on_close.callback(ring.unlink)
        pumps[direction] = _Pump(ring, direction is Direction.LOAD, resources.check, lambda _: None)
        if register.runs_dma:  # one thread cannot keep up with DMA, so it gets helpers
            pumps[direction].copier = host_copy.submit

    def echo() -> None:
        page = Mapping(_PROBE_BYTES)
        for pump in pumps.values():
            pump.ring.unlink()  # both sides hold it now
        for pump in pumps.values():
            _pass_page(pump, page)

    l1 = Span(resources.pool.address, resources.pool.size_bytes)
    return _RingEnd(pumps, lambda extents, _: Pieces.from_extents(extents, l1)), echo


def _pass_page(pump: _Pump, page: Mapping) -> None:
    pump.run(0, lambda: Pieces.single(page.address, _PROBE_BYTES))


def _acquire(semaphore: posix_ipc.Semaphore, timeout_s: float) -> bool:
    try:
        semaphore.acquire(timeout_s)
    except (posix_ipc.BusyError, posix_ipc.SignalError):
        return False
    return True


def _name(epoch: int, session: int, direction: Direction) -> str:
    return segment.name_of(epoch, f"{session:016x}-{direction}")
