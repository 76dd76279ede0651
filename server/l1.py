"""Brings the pool of shared memory up: checks for room, then reserves and pins it."""

import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path

from kvshm.shm_layout import room
from kvshm.shm_layout.errors import Error
from kvshm.shm_layout.pool import SLICE_BYTES, OwnedPool
from kvshm.transport.copy.plan import Span
from kvshm.transport.cuda.driver import Device
from kvshm.transport.cuda.pinning import Pinner
from kvshm.transport.lane import start_thread

log = logging.getLogger(__name__)

_RECLAIM_WAIT_S = 10.0
_RESTART_WAIT_S = 1.0
_HEADROOM_BYTES = 256 << 10  # the headers, and a kept pool's first records
_PROGRESS_INTERVAL_S = 5.0


def check_room(size_bytes: int, after_reclaim: bool, had_bytes: int = 0) -> None:
    """Raise unless a pool of this size fits, of which a kept pool has `had_bytes` already.

    It waits a while first, since an earlier server's pool is freed only when its last client has
    unmapped it. It waits longer if this start has just removed a dead server's files.
    """
    deadline = time.monotonic() + (_RECLAIM_WAIT_S if after_reclaim else _RESTART_WAIT_S)
    while had_bytes < size_bytes:
        tightest = min(limit.with_kept(had_bytes) for limit in room.limits())
        room_bytes = tightest.room_bytes
        if room_bytes >= size_bytes + _HEADROOM_BYTES:
            return
        if time.monotonic() >= deadline:
            raise Error(
                f"an L1 of {gib(size_bytes)} does not fit: {tightest.name} has room for "
                f"{gib(room_bytes)}; lower --l1-size-gb, or {tightest.remedy}"
            )
        time.sleep(0.1)


def gib(size_bytes: int) -> str:
    return f"{size_bytes / (1 << 30):.4g} GiB"


class L1:
    """The pool, and the two threads that prepare it in the background.

    One reserves its pages a slice at a time, so that the server can serve before all are there. The
    other page-locks them for DMA.
    """

    def __init__(
        self, epoch: int, size_bytes: int, gid: int | None, kept: Path | None = None
    ) -> None:
        self.pool = OwnedPool(epoch, size_bytes, gid, kept)
        self.pinner = Pinner(Span(self.pool.address, size_bytes, SLICE_BYTES), "L1")
        self.capacity_bytes = size_bytes
        self._stop = threading.Event()
        self._threads: list[threading.Thread] = []
        self._pinning_started = False

    def start_reserving(self, on_progress: Callable[[], None]) -> None:
        """Make the first slice ready now. `on_progress` is called after each later one."""
        adopted_bytes = self.pool.ready_bytes
        if not adopted_bytes:
            self.pool.prepare_slice()
        self._threads.append(start_thread("reserve", self._reserve, adopted_bytes, on_progress))

    def start_pinning(self, device: Device) -> Pinner:
        """Begin to pin, once a worker has brought a GPU. Earlier, it would take a GPU's memory."""
        if not self._pinning_started:
            self._threads.append(start_thread("pin", self._pin, device))
            self._pinning_started = True
        return self.pinner

    def close(self) -> None:
        self._stop.set()
        for thread in self._threads:
            thread.join()
        self.pool.close()

    def _reserve(self, adopted_bytes: int, on_progress: Callable[[], None]) -> None:
        for offset in range(0, adopted_bytes, SLICE_BYTES):
            if not self._stop.is_set():
                self.pool.fault_in(offset, min(SLICE_BYTES, adopted_bytes - offset))
        progress = self._progress("reserved")
        while self.pool.ready_bytes < self.capacity_bytes and not self._stop.is_set():
            try:
                self.pool.prepare_slice()
                progress(self.pool.ready_bytes)
            except Error as error:  # something else took the room since it was checked
                self.capacity_bytes = self.pool.ready_bytes
                log.warning("L1 stays at %s: %s", gib(self.capacity_bytes), error)
            on_progress()

    def _pin(self, device: Device) -> None:
        progress, offset = self._progress("pinned"), 0
        while offset < self.capacity_bytes and not (self._stop.is_set() or self.pinner.failure):
            if offset < self.pool.ready_bytes:
                self.pinner.pin(offset, device)
                offset += SLICE_BYTES
                if not self.pinner.failure:
                    progress(min(offset, self.capacity_bytes))
            else:
                self._stop.wait(0.05)

    def _progress(self, verb: str) -> Callable[[int], None]:
        """Return a function that logs how far the work has got, now and then and at its end."""
        logged_at = time.monotonic()

        def report(done_bytes: int) -> None:
            nonlocal logged_at
            now = time.monotonic()
            if done_bytes == self.capacity_bytes or now > logged_at + _PROGRESS_INTERVAL_S:
                logged_at = now
                log.info("%s %s of L1's %s", verb, gib(done_bytes), gib(self.capacity_bytes))

        return report
