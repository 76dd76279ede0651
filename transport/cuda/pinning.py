"""Page-lock host memory for DMA, a slice at a time."""

import logging
import threading
import time

import numpy as np

from kvshm.transport.copy.plan import Ints, Span
from kvshm.transport.cuda.driver import CudaError, Device, api, call

log = logging.getLogger(__name__)


class Pinner:
    """Pins the slices of one span, each once. After a failure it pins no more, and copies go on.

    Slices are small, because pinning one blocks all of the process's other CUDA calls, and so
    does unpinning one. In an engine's process it `rests` after each for as long as that took, which
    leaves the driver to the engine half of the time.
    """

    def __init__(self, span: Span, name: str, rests: bool = False) -> None:
        self.span, self._name, self._rests = span, name, rests
        self._rested_at = 0.0
        self.pinned_bytes = 0
        self.failure: str | None = None
        self._pinned: dict[int, Device] = {}  # by offset
        self._lock = threading.Lock()

    def cover(self, addresses: Ints, device: Device) -> None:
        """Pin the slices that a copy is about to touch."""
        if self.pinned_bytes < self.span.size_bytes:
            address, _, slice_bytes = self.span
            for index in np.unique((addresses - address) // slice_bytes).tolist():
                self.pin(index * slice_bytes, device)

    def pin(self, offset: int, device: Device) -> None:
        if offset in self._pinned:
            return
        size_bytes = min(self.span.slice_bytes, self.span.size_bytes - offset)
        with self._lock:
            if offset in self._pinned or self.failure:
                return
            try:
                with device.current():
                    portable = api().CU_MEMHOSTREGISTER_PORTABLE
                    self._call(
                        "cuMemHostRegister", self.span.address + offset, size_bytes, portable
                    )
            except CudaError as error:
                self.failure = str(error)
                log.warning(
                    "cannot pin all of %s (%s), so GPU copies go on, slower; "
                    "free some memory or raise the memory limit, and restart",
                    self._name,
                    error,
                )
                return
            self._pinned[offset] = device
            self.pinned_bytes += size_bytes

    def close(self) -> None:
        while self._pinned:
            offset, device = self._pinned.popitem()
            with device.current():
                self._call("cuMemHostUnregister", self.span.address + offset)

    def _call(self, name: str, *arguments: int) -> None:
        if self._rests:
            time.sleep(max(0.0, self._rested_at - time.monotonic()))
        started_at = time.monotonic()
        call(name, *arguments)
        self._rested_at = 2 * time.monotonic() - started_at
