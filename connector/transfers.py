"""Takes a client's stores and loads, and hands each to the session once its compute has ended."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import Future
from typing import Any

from kvshm.connector.link import CLOSED, Link
from kvshm.connector.tensors import PagedTensors
from kvshm.shm_layout.errors import Error
from kvshm.transport.client import connection
from kvshm.transport.client.connection import Headless as Headless
from kvshm.transport.client.session import INHERITED, TICK_S, Session
from kvshm.transport.copy.plan import Direction, Ints
from kvshm.transport.cuda.copier import Events
from kvshm.transport.lane import Lane
from kvshm.transport.protocol import messages as m
from kvshm.transport.protocol.leasing import DMA_GRACE_S

MAX_QUEUED = 4096  # for each direction


class Transfer(connection.Transfer):
    started_at: float
    lane: Lane

    def add_done_callback(self, callback: Callable[[Future[int]], object]) -> None:
        """Away from the session's thread, so that a callback may wait and may use the client."""
        if self.done():
            return super().add_done_callback(callback)
        super().add_done_callback(functools.partial(_call_back, self.lane, callback))

    def on_done(self, callback: Callable[[Any], object]) -> None:
        super().add_done_callback(callback)


class Transfers:
    """Owns its link."""

    def __init__(self, link: Link, tensors: PagedTensors, timeout_s: float) -> None:
        self._link, self._tensors, self._timeout_s = link, tensors, timeout_s
        self._lanes = {direction: Lane(f"{direction}-fence") for direction in Direction}
        self._open: dict[Direction, set[Transfer]] = {d: set() for d in Direction}
        self._fences: Events | None = None
        self._closed = False
        self._lock = threading.Lock()

    def store(self, store: m.Store, block_ids: Sequence[Ints]) -> Transfer:
        """`block_ids` has, for each group, the blocks of each chunk on offer."""
        return self._submit(Transfer(store, block_ids))

    def load(self, retrieve: m.Retrieve, block_ids: Sequence[Ints], whole: bool) -> Transfer:
        """Load the cached prefix; with `whole`, all of the keys or else nothing."""
        return self._submit(Transfer(retrieve, block_ids, whole))

    @property
    def healthy(self) -> bool:
        """Whether the server seems well. Never waits."""
        return self._link.peek() is not None

    def is_overdue(self, transfer: Transfer) -> bool:
        """Whether an engine should stop waiting for it."""
        is_late = time.monotonic() >= transfer.started_at + self._timeout_s
        return is_late or transfer.cut_off or not self.healthy

    @staticmethod
    def abandon(transfer: Transfer) -> None:
        """A store is then committed only if its copy had ended before this call.

        A transfer that is `done` touches its blocks no more. Where this process does the writing,
        an abandoned one is done within a second, whatever the server does.
        """
        transfer.abandoned = True
        transfer.cancel()

    def close(self) -> None:
        """Finish what is queued, which takes no time if the server is down, and leave."""
        if self._link.inherited:
            return
        with self._lock:
            self._closed = True
            # A callback that closes must not wait for its own thread.
            lanes = {d: x for d, x in self._lanes.items() if x.thread != threading.current_thread()}
            left = [transfer for direction in lanes for transfer in self._open[direction].copy()]
        for transfer in left:
            while not transfer.done() and self.healthy and not transfer.cut_off:
                futures.wait([transfer], TICK_S)
        futures.wait([transfer for transfer in left if not transfer.done()], 2 * DMA_GRACE_S)
        self._link.close()
        for lane in self._lanes.values():
            lane.close()
        for lane in lanes.values():
            lane.thread.join(DMA_GRACE_S)
        if self._fences:
            with contextlib.suppress(Error):  # a driver that has failed has said so already
                self._fences.close()

    def _submit(self, transfer: Transfer) -> Transfer:
        direction, open_ = transfer.direction, self._open[transfer.direction]
        transfer.started_at, transfer.lane = time.monotonic(), self._lanes[direction]
        try:
            if self._link.inherited:
                raise Error(INHERITED)
            with self._lock:
                if self._closed:
                    raise Error(CLOSED)
                if len(open_) >= MAX_QUEUED:
                    raise Error(f"{MAX_QUEUED} {direction}s are waiting; let some finish first")
                transfer.on_done(open_.discard)
                open_.add(transfer)
                self._after_compute(transfer)
        except Error as error:
            transfer.resolve(error)
        except BaseException:
            transfer.cancel()  # unless the session has it, nobody would ever end it
            raise
        return transfer

    def _after_compute(self, transfer: Transfer) -> None:
        """Loads wait too: zeroing that was queued earlier would wipe what they bring."""
        if not (device := self._tensors.cuda_device()):
            return self._hand_over(transfer, None)
        self._fences = self._fences or Events(device)
        with device.current():
            fence = self._fences.mark(self._tensors.current_stream())
        transfer.lane.submit(lambda: fence, functools.partial(self._hand_over, transfer))

    def _hand_over(self, transfer: Transfer, error: Error | None) -> None:
        if error:
            return transfer.resolve(error)
        self._link.reach(functools.partial(_submit_to, transfer))


def _call_back(lane: Lane, callback: Callable[[Future[int]], object], done: Future[int]) -> None:
    if lane.is_open:
        lane.flush(lambda _: callback(done))
    else:
        callback(done)


def _submit_to(transfer: Transfer, session: Session | Error) -> None:
    if isinstance(session, Error):
        return transfer.resolve(session)
    try:
        session.submit(transfer)
    except Error as error:
        transfer.resolve(error)
