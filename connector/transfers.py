"""Where a client's stores and loads come in, from the library and from an engine's worker alike.

Each becomes a `Transfer`, which the caller gets back at once. With tensors on a GPU it first waits,
on a lane, for the compute that the caller has queued. Then it goes to the link's session, which
sees it through. Nothing here blocks the caller or takes a lock, until `close`.
"""

import contextlib
import functools
from collections.abc import Sequence

from kvshm.connector.link import CLOSED, Link
from kvshm.connector.tensors import PagedTensors
from kvshm.shm_layout.errors import Error
from kvshm.transport.client.session import INHERITED, Session
from kvshm.transport.client.transfer import Transfer
from kvshm.transport.copy.plan import Direction, Ints
from kvshm.transport.cuda.copier import Fences
from kvshm.transport.cuda.driver import Device
from kvshm.transport.lane import Lane
from kvshm.transport.latch import Latch
from kvshm.transport.protocol import messages as m
from kvshm.transport.protocol.leasing import DMA_GRACE_S

MAX_QUEUED = 4096  # for each direction


class Transfers:
    """All the transfers of one set of tensors. It owns its link, and closes it."""

    def __init__(self, link: Link, tensors: PagedTensors, timeout_s: float) -> None:
        self.timeout_s = timeout_s  # after which an engine abandons a transfer
        self._link, self._tensors, self._runtime = link, tensors, link.runtime
        self._callback_lane = self._runtime.open_lane("callbacks")
        self._fence_lanes: dict[Direction, Lane] = {}
        if tensors.memory.on_gpu:
            self._fence_lanes = {d: self._runtime.open_lane(f"{d}-fence") for d in Direction}
        self._fences: dict[Device, Fences] = {}  # one entry, from the first transfer on
        self._unfinished: dict[Direction, set[Transfer]] = {d: set() for d in Direction}
        self._closed = False

    def store(self, store: m.Store, block_ids: Sequence[Ints]) -> Transfer:
        """`block_ids` has, for each group, the blocks of each chunk on offer."""
        return self._submit(Transfer(store, block_ids, False, self._callback_lane))

    def load(self, retrieve: m.Retrieve, block_ids: Sequence[Ints], whole: bool) -> Transfer:
        """Load the cached prefix; with `whole`, all of the keys or else nothing."""
        return self._submit(Transfer(retrieve, block_ids, whole, self._callback_lane))

    @property
    def healthy(self) -> bool:
        """Whether the server seems well. This never waits."""
        return self._link.peek() is not None

    @property
    def server_epoch(self) -> int | None:
        """Which run of which server this client has, or None unless it seems well."""
        session = self._link.peek()
        return session.epoch if session else None

    def close(self) -> None:
        """Finish what is queued, which takes no time if the server is gone, and leave.

        A callback or a signal handler may call this. If it is interrupted, call it again.
        """
        if self._link.inherited:
            return
        self._closed = True
        unfinished = [each for d in Direction for each in self._unfinished[d].copy()]
        self._wait_for(unfinished)
        self._link.close()
        lanes = [*self._fence_lanes.values(), self._callback_lane]
        for lane in lanes:
            lane.close()
            lane.join(DMA_GRACE_S)
        for fences in self._fences.copy().values():
            with contextlib.suppress(Error):  # a driver that has failed has said so already
                fences.close()

    def _wait_for(self, transfers: list[Transfer]) -> None:
        """Wait for as long as the session lasts, and then for a dead server's DMA to land."""
        wait, clock = self._runtime.wait, self._runtime.clock
        for transfer in transfers:
            session = self._link.peek()
            if session and not transfer.abandoned:
                wait(Latch.first_of(transfer.finished, session.over), None)
        deadline = clock() + 2 * DMA_GRACE_S
        for transfer in transfers:
            wait(transfer.finished, deadline - clock())

    def _submit(self, transfer: Transfer) -> Transfer:
        unfinished = self._unfinished[transfer.direction]
        try:
            self._check_may_queue(transfer.direction)
            self._hand_over_after_compute(transfer)
            # Only now may `close` wait for it: a signal handler that closes has stopped this call.
            unfinished.add(transfer)
            transfer.finished.listen(functools.partial(unfinished.discard, transfer))
            if self._closed:  # meanwhile, so its lane may have gone
                transfer.refuse(Error(CLOSED))
        except Error as error:
            transfer.refuse(error)
        except BaseException:
            # The caller never gets the future, and so cannot know when its blocks are free.
            transfer.abandon()
            transfer.finished.listen(functools.partial(unfinished.discard, transfer))
            raise
        return transfer

    def _check_may_queue(self, direction: Direction) -> None:
        if self._link.inherited:
            raise Error(INHERITED)
        if self._closed:
            raise Error(CLOSED)
        if len(self._unfinished[direction]) >= MAX_QUEUED:
            raise Error(f"{MAX_QUEUED} {direction}s are waiting; let some finish first")

    def _hand_over_after_compute(self, transfer: Transfer) -> None:
        """A store needs the KV that is being computed. A load waits too, since zeroing that was
        queued earlier would wipe what it brings.
        """
        device = self._tensors.cuda_device()
        if not device:
            return self._hand_over(transfer, None)
        fences = self._fences.get(device) or self._fences.setdefault(device, Fences(device))
        with device.current():
            fence = fences.mark(self._tensors.current_stream())
        hand_over = functools.partial(self._hand_over, transfer)
        self._fence_lanes[transfer.direction].submit(lambda: fence, hand_over)

    def _hand_over(self, transfer: Transfer, fence_error: Error | None) -> None:
        if fence_error:
            transfer.refuse(fence_error)
        else:
            self._link.reach(functools.partial(_submit_to, transfer))


def _submit_to(transfer: Transfer, session: Session | Error) -> None:
    if isinstance(session, Error):
        transfer.refuse(session)
    else:
        session.submit(transfer)
