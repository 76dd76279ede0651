"""Run a plan by DMA, and wait for work that is already queued on a stream."""

import ctypes
import functools
import os
from collections.abc import Callable

import numpy as np

from kvshm.shm_layout.errors import Error
from kvshm.transport.cuda.driver import CudaError, Device, api, call, check
from kvshm.transport.plan import Plan

COPY_VARIABLE = "KVSHM_CUDA_COPY"
# The DMA of a batch starts only once the driver has read all of it, at about 1 µs a piece.
FIRST_BATCH_PIECES, BATCH_PIECES = 16, 256

_BATCH_REMEDY = f"if it recurs, set {COPY_VARIABLE}=loop"
_BATCH_VERSION = 12080  # asking for this form fixes the signature, which 13.0 changed
_LEGACY_STREAM = 1  # what torch means by 0, which the binding can be set to read as per-thread
_SOURCE_IN_STREAM_ORDER = 1
_PREFER_OVERLAP_WITH_COMPUTE = 1  # copy engines, not SMs


class _Attributes(ctypes.Structure):
    _fields_ = (
        ("source_order", ctypes.c_int),
        ("location_hints", ctypes.c_int * 4),
        ("flags", ctypes.c_uint),
    )


_POINTER, _SIZE = ctypes.c_void_p, ctypes.c_size_t
# destinations, sources, sizes, count, attributes, their indexes, their count, failed index, stream
_Batch = ctypes.CFUNCTYPE(
    ctypes.c_int, *[_POINTER] * 3, _SIZE, _POINTER, _POINTER, _SIZE, _POINTER, _POINTER
)


class Fence:
    """Marks the work queued on a stream so far, for another thread to wait on, once."""

    def __init__(self, device: Device, stream: int) -> None:
        self._device = device
        flags = api().CUevent_flags
        with device.current():
            sleeping = int(flags.CU_EVENT_BLOCKING_SYNC) | int(flags.CU_EVENT_DISABLE_TIMING)
            self._event = call("cuEventCreate", sleeping)
            try:
                call("cuEventRecord", self._event, api().CUstream(stream or _LEGACY_STREAM))
            except CudaError:
                api().cuEventDestroy(self._event)
                raise

    def wait(self) -> None:
        with self._device.current():
            try:
                call("cuEventSynchronize", self._event)
            finally:
                call("cuEventDestroy", self._event)


class CudaCopier:
    """One stream, for one thread. No piece may cross the edge of a pinned range."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._batch = _find_batch_call() if copy_mode() == "batch" else None
        with device.current():
            flags = int(api().CUstream_flags.CU_STREAM_NON_BLOCKING)
            self._stream = call("cuStreamCreate", flags)

    def copy(self, plan: Plan) -> None:
        """Return, or raise, only when the copies have ended."""
        with self._device.current():
            try:
                self._submit(plan)
                Fence(self._device, int(self._stream)).wait()
            except BaseException:
                # Earlier batches may still run, and the caller is about to free their memory.
                api().cuStreamSynchronize(self._stream)
                raise

    def _submit(self, plan: Plan) -> None:
        if self._batch is None:
            for piece in zip(*(column.tolist() for column in plan), strict=True):
                call("cuMemcpyAsync", *piece, self._stream)
            return
        attributes = _Attributes(_SOURCE_IN_STREAM_ORDER, flags=_PREFER_OVERLAP_WITH_COMPUTE)
        first, failed = _SIZE(0), _SIZE(0)
        rest = (ctypes.byref(attributes), ctypes.byref(first), 1, ctypes.byref(failed))
        columns, pieces = [np.ascontiguousarray(c, np.int64) for c in plan], len(plan.sizes)
        destinations, sources, sizes = (column.ctypes.data for column in columns)
        start, stream = 0, int(self._stream)
        while start < pieces:
            # All earlier batches and one more of the first size: twice the last batch.
            count = min(start + FIRST_BATCH_PIECES, BATCH_PIECES, pieces - start)
            skip = 8 * start
            arrays = destinations + skip, sources + skip, sizes + skip
            check("cuMemcpyBatchAsync", self._batch(*arrays, count, *rest, stream), _BATCH_REMEDY)
            start += count

    def close(self) -> None:
        with self._device.current():
            call("cuStreamDestroy", self._stream)


def copy_mode() -> str:
    mode = os.environ.get(COPY_VARIABLE, "").strip().lower() or "batch"
    if mode not in ("batch", "loop"):
        raise Error(f"{COPY_VARIABLE} is {mode!r}; set it to batch or loop")
    return mode


@functools.cache
def _find_batch_call() -> Callable[..., int] | None:
    """The binding's own wrapper takes lists of objects, which costs milliseconds a plan."""
    status, address, _ = api().cuGetProcAddress(b"cuMemcpyBatchAsync", _BATCH_VERSION, 0)
    return _Batch(int(address)) if not status and address and int(address) else None
