"""The machine's limit: one contiguous copy, with no pages to gather and no server to ask."""

import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from kvshm.shm_layout.errors import Error
from kvshm.transport.copy import host_copy
from kvshm.transport.copy.plan import Pieces, pair

# Less would copy more slowly, through the cache, and flatter every ratio.
THREAD_BYTES = 256 << 20


class FlatCopy:
    """The C library's `memmove`, between buffers that are already faulted in."""

    def __init__(self, max_threads: int, thread_bytes: int = THREAD_BYTES) -> None:
        self._sources = np.ones((max_threads, thread_bytes // 8), np.int64)
        self._destinations = np.ones_like(self._sources)
        self._helpers = ThreadPoolExecutor(max_threads)

    def bytes_per_s(self, threads: int) -> float:
        def copy() -> None:
            others = [self._helpers.submit(self._copy, row) for row in range(1, threads)]
            self._copy(0)
            for other in others:
                other.result()

        return self._timed(copy, threads)

    def own_bytes_per_s(self) -> float:
        """By kvshm's host copier, which may be the faster."""
        host_copy.start_helpers()
        ends = (Pieces.single(a.ctypes.data, a.nbytes) for a in (self._destinations, self._sources))
        plan = pair(*ends)
        return self._timed(lambda: host_copy.submit(plan)(), len(self._sources))

    def _timed(self, copy: Callable[[], None], rows: int) -> float:
        # Marks throughout, since reading it all back would take longer than the copy.
        marks = np.s_[:rows, ::512]
        self._sources[marks] += 1
        start = time.perf_counter()
        copy()
        seconds = time.perf_counter() - start
        if not np.array_equal(self._sources[marks], self._destinations[marks]):
            raise Error("the flat copy gave wrong bytes; test this machine's memory")
        return self._sources[:rows].nbytes / seconds

    def _copy(self, row: int) -> None:
        source, destination = self._sources[row], self._destinations[row]
        ctypes.memmove(destination.ctypes.data, source.ctypes.data, source.nbytes)


class FlatDma:
    """One transfer each way between the GPU and pinned host memory."""

    def __init__(self, size_bytes: int = THREAD_BYTES) -> None:
        self._device = torch.ones(size_bytes, dtype=torch.uint8, device="cuda")
        self._host = torch.ones(size_bytes, dtype=torch.uint8, pin_memory=True)

    def bytes_per_s(self) -> tuple[float, float]:
        """To the host, as a store goes, and from it."""
        return self._copy(self._host, self._device), self._copy(self._device, self._host)

    def _copy(self, destination: torch.Tensor, source: torch.Tensor) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        destination.copy_(source, non_blocking=True)
        torch.cuda.synchronize()
        return source.nbytes / (time.perf_counter() - start)
