"""What a route is: who copies a transfer's bytes, and how each side opens its end.

A route knows nothing of sessions or of the server's service. Each side hands it the few things that
it needs, as `ClientResources` or `ServerResources`, and gets back a `RouteEnd` that can copy.
"""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple, Protocol

from kvshm.shm_layout.pool import Pool
from kvshm.transport.copy.paged import PagedMemory
from kvshm.transport.copy.plan import Copier, Direction, Ints, Span, Wait
from kvshm.transport.cuda.driver import Device
from kvshm.transport.cuda.pinning import Pinner
from kvshm.transport.latch import Latch
from kvshm.transport.protocol import messages as m
from kvshm.transport.protocol.leasing import CopyingSide


class RouteEnd(Protocol):
    """One side's part in a route's copies. Two lanes call it, one for each direction."""

    def begin(
        self, direction: Direction, lease: int, extents: bytes, block_ids: Sequence[Ints]
    ) -> Wait:
        """Start a copy between the blocks and the leased extents of L1, and return its wait.

        Nothing touches the extents or the blocks once this has raised, or that wait is over.
        """


class ClientResources(NamedTuple):
    """What a session offers to the client's end of a route."""

    epoch: int
    session: int
    ask: Callable[[m.Body], Future[m.Done]]
    call: Callable[[m.Body], m.Done]  # asks, and waits for the answer
    check: Callable[[], None]  # raises once the session has ended
    end: Callable[[Exception], None]  # ends the session
    over: Latch  # is set once the session has ended
    on_close: contextlib.ExitStack  # unwinds once no copy is left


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
    """All that the rest of kvshm knows of a route. The others go by these fields, not its name.

    `open_client` registers a fresh session and runs the route's test copy. It returns the client's
    end, or None if only the server copies. `open_server` is there if the server copies at all. It
    returns the server's end, and the server's part in the test copy.
    """

    name: m.Route
    copying_side: CopyingSide
    open_client: Callable[
        [ClientResources, m.Register, PagedMemory, Device | None], RouteEnd | None
    ]
    open_server: Callable[[m.Register, ServerResources], tuple[RouteEnd, Wait]] | None = None
    needs_gpu: bool = False
    may_map_l1: bool = True  # whether its clients may, as `view` needs


class Direct:
    """An end that makes the whole copy itself, straight between the blocks and L1.

    It is the client's end of `mapped` and the server's end of `cuda_ipc`. With `pinning`, the
    copiers use DMA, so the slices of L1 that a copy touches are pinned first.
    """

    def __init__(
        self,
        memory: PagedMemory,
        pool: Pool,
        copiers: dict[Direction, Copier],
        pinning: tuple[Pinner, Device] | None = None,
    ) -> None:
        self._memory, self.pool, self._copiers, self._pinning = memory, pool, copiers, pinning
        self._slice_bytes = pinning[0].span.slice_bytes if pinning else 0

    def begin(
        self, direction: Direction, lease: int, extents: bytes, block_ids: Sequence[Ints]
    ) -> Wait:
        l1 = Span(self.pool.address, self.pool.ready_bytes, self._slice_bytes)
        plan = self._memory.plan(direction, block_ids, extents, l1)
        if self._pinning:
            pinner, device = self._pinning
            in_l1 = plan.sources if direction is Direction.LOAD else plan.destinations
            pinner.cover(in_l1, device)
        return self._copiers[direction](plan)
