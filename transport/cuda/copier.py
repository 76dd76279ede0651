"""The copier for GPU memory, which runs a plan by DMA, and the fences that it waits on."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from kvshm.shm_layout.errors import Error
from kvshm.transport.copy.plan import Copier, Direction, Plan, Wait
from kvshm.transport.cuda.driver import CudaError, Device, api, call, check

COPY_VARIABLE = "KVSHM_CUDA_COPY"
# The DMA of a batch starts only once the driver has read all of it, at about 1 µs a piece. So
# an idle stream gets a small batch first.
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


class Fences:
    """Makes fences: points in a CUDA stream that another thread can wait for.

    Each is a CUDA event, which is used again once it has been waited for.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self._idle: list[Any] = []

    def mark(self, stream: int) -> Wait:
        """Return a wait for the work that is queued on the stream so far.

        The device's context must be current. Call the wait once, on a thread of kvshm's own.
        """
        try:
            event = self._idle.pop()
        except IndexError:
            flags = api().CUevent_flags
            sleeping = int(flags.CU_EVENT_BLOCKING_SYNC) | int(flags.CU_EVENT_DISABLE_TIMING)
            event = call("cuEventCreate", sleeping)
        try:
            call("cuEventRecord", event, api().CUstream(stream or _LEGACY_STREAM))
        except CudaError:
            self._idle.append(event)
            raise
        return functools.partial(self._wait, event)

    def close(self) -> None:
        with self.device.current():
            while self._idle:
                call("cuEventDestroy", self._idle.pop())

    def _wait(self, event: Any) -> None:
        try:
            self.device.adopt()
            call("cuEventSynchronize", event)
        finally:
            self._idle.append(event)


class CudaCopier:
    """A `Copier` with a CUDA stream of its own, for one of kvshm's threads.

    It hands the driver a plan's pieces in batches, or one by one if the driver has no batch call.
    No piece may cross the edge of a pinned range.
    """

    def __init__(self, device: Device) -> None:
        self._device, self._fences = device, Fences(device)
        self._batch = _find_batch_call() if copy_mode() == "batch" else None
        self._in_flight = 0
        self._failure = ""  # it fails every plan in flight, since any of them may be its cause
        with device.current():
            flags = int(api().CUstream_flags.CU_STREAM_NON_BLOCKING)
            self._stream = call("cuStreamCreate", flags)

    def __call__(self, plan: Plan) -> Wait:
        self._device.adopt()
        if not self._in_flight:
            self._failure = ""
        try:
            self._submit(plan)
            ended = self._fences.mark(int(self._stream))
        except BaseException as error:
            self._drain(error)
            raise
        self._in_flight += 1
        return functools.partial(self._wait, ended)

    def close(self) -> None:
        with self._device.current():
            self._fences.close()
            call("cuStreamDestroy", self._stream)

    def _wait(self, ended: Wait) -> None:
        self._in_flight -= 1
        try:
            ended()
        except BaseException as error:
            self._drain(error)
            raise
        if self._failure:
            raise CudaError(self._failure)

    def _drain(self, error: BaseException) -> None:
        """Wait for the batches that still run after a failure: their memory will be freed."""
        self._failure = str(error) or repr(error)
        api().cuStreamSynchronize(self._stream)

    def _submit(self, plan: Plan) -> None:
        if self._batch is None:
            for piece in zip(*(column.tolist() for column in plan), strict=True):
                call("cuMemcpyAsync", *piece, self._stream)
            return
        attributes = _Attributes(_SOURCE_IN_STREAM_ORDER, flags=_PREFER_OVERLAP_WITH_COMPUTE)
        first, failed = _SIZE(0), _SIZE(0)
        rest = (ctypes.byref(attributes), ctypes.byref(first), 1, ctypes.byref(failed))
        columns, pieces = np.array(plan, np.int64), len(plan.sizes)
        address, stream = columns.ctypes.data, int(self._stream)
        column_bytes = columns.itemsize * pieces
        start, count = 0, BATCH_PIECES if self._in_flight else FIRST_BATCH_PIECES
        while start < pieces:
            destinations = address + columns.itemsize * start
            sources, sizes = destinations + column_bytes, destinations + 2 * column_bytes
            batch = destinations, sources, sizes, min(count, pieces - start)
            check("cuMemcpyBatchAsync", self._batch(*batch, *rest, stream), _BATCH_REMEDY)
            start, count = start + count, min(2 * count, BATCH_PIECES)


def open_copiers(device: Device, on_close: contextlib.ExitStack) -> dict[Direction, Copier]:
    return {d: on_close.enter_context(contextlib.closing(CudaCopier(device))) for d in Direction}


def copy_mode() -> str:
    mode = os.environ.get(COPY_VARIABLE, "").strip().lower() or "batch"
    if mode not in ("batch", "loop"):
        raise Error(f"{COPY_VARIABLE} is {mode!r}; set it to batch or loop")
    return mode


@functools.cache
def _find_batch_call() -> Callable[..., int] | None:
    """Find the driver's batch call, to call it with raw arrays.

    The binding's own wrapper takes lists of objects, which costs milliseconds for each plan.
    """
    status, address, _ = api().cuGetProcAddress(b"cuMemcpyBatchAsync", _BATCH_VERSION, 0)
    return _Batch(int(address)) if not status and address and int(address) else None
