"""Page-lock host memory for DMA, a slice at a time."""

import logging
import threading

from kvshm.shm_layout.pool import SLICE_BYTES
from kvshm.transport.cuda.driver import CudaError, Device, api, call
from kvshm.transport.plan import Pieces

log = logging.getLogger(__name__)


class Pinner:
    """Slices are small because a registration blocks the process's other CUDA calls."""

    def __init__(self, address: int, size_bytes: int, name: str) -> None:
        self.pinned_bytes = 0
        self.failure: str | None = None
        self._address, self._size_bytes, self._name = address, size_bytes, name
        self._locks = [threading.Lock() for _ in range(0, size_bytes, SLICE_BYTES)]
        self._pinned: dict[int, Device] = {}
        self._count_lock = threading.Lock()

    def prepare(self, pieces: Pieces, device: Device) -> Pieces:
        """Pin the slices that a copy touches, and cut it at their edges, which it may not cross."""
        pieces = pieces.split(self._address, SLICE_BYTES)
        if self.pinned_bytes < self._size_bytes:
            for index in set(((pieces.addresses - self._address) // SLICE_BYTES).tolist()):
                self.pin(index, device)
        return pieces

    def pin(self, index: int, device: Device) -> None:
        offset = index * SLICE_BYTES
        size_bytes = min(SLICE_BYTES, self._size_bytes - offset)
        with self._locks[index]:
            if index in self._pinned or self.failure:
                return
            try:
                with device.current():
                    portable = api().CU_MEMHOSTREGISTER_PORTABLE
                    call("cuMemHostRegister", self._address + offset, size_bytes, portable)
            except CudaError as error:
                self.failure = str(error)
                log.warning(
                    "cannot pin all of %s (%s), so GPU copies go on, slower; "
                    "free some memory or raise the memory limit, and restart",
                    self._name,
                    error,
                )
                return
            self._pinned[index] = device
        with self._count_lock:
            self.pinned_bytes += size_bytes

    def close(self) -> None:
        while self._pinned:
            index, device = self._pinned.popitem()
            with device.current():
                call("cuMemHostUnregister", self._address + index * SLICE_BYTES)
