"""What a route is: who copies, and how each side opens its end."""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from kvshm.shm_layout.pool import Pool
from kvshm.transport.client.session import Session
from kvshm.transport.copy.paged import PagedMemory
from kvshm.transport.copy.plan import Copier, Direction, Ints, Span, Wait
from kvshm.transport.cuda.driver import Device
from kvshm.transport.cuda.pinning import Pinner
from kvshm.transport.protocol import messages as m
from kvshm.transport.protocol.leasing import CopyingSide


class RouteEnd(Protocol):
    """It copies for two threads, one for each direction."""

    instant_bytes: int  # a copy this small never waits, and is not worth a hand-over

    def begin(
        self, direction: Direction, lease: int, extents: bytes, block_ids: Sequence[Ints]
    ) -> Wait:
        """Nothing touches the extents or the blocks once this has raised, or its wait is over."""


class ServerResources(NamedTuple):
    """What the server offers to its end of a route."""

    epoch: int
    session: int
    gid: int | None
    pool: Pool
    start_pinning: Callable[[Device], Pinner]
    check: Callable[[], None]  # raises once the session has ended
    on_close: contextlib.ExitStack


class Route(NamedTuple):
    name: m.Route
    copier: CopyingSide
    # Registers a fresh session, which then owns the end, and runs the test copy.
    open_client: Callable[[Session, m.Register, PagedMemory, Device | None], RouteEnd | None]
    # Also gives the server's part in the test copy.
    open_server: Callable[[m.Register, ServerResources], tuple[RouteEnd, Wait]] | None = None
    needs_gpu: bool = False
    may_map_l1: bool = True


class Direct:
    """The end that does it all: one copy, between the blocks and L1."""

    def __init__(
        self,
        memory: PagedMemory,
        pool: Pool,
        copiers: dict[Direction, Copier],
        pinning: tuple[Pinner, Device] | None = None,
    ) -> None:
        self._memory, self.pool, self._copiers, self._pinning = memory, pool, copiers, pinning
        self._slice_bytes = pinning[0].span.slice_bytes if pinning else 0
        self.instant_bytes = 0 if pinning else 256 << 10

    def begin(
        self, direction: Direction, lease: int, extents: bytes, block_ids: Sequence[Ints]
    ) -> Wait:
        l1 = Span(self.pool.address, self.pool.ready_bytes, self._slice_bytes)
        plan = self._memory.plan(direction, block_ids, extents, l1)
        if self._pinning:
            pinner, device = self._pinning
            pinner.cover(plan.toward(direction).sources, device)
        return self._copiers[direction](plan)
