"""The driver's binding, its errors, and one shared context per device."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Iterator
from typing import Any

from kvshm.shm_layout.errors import Error


class CudaError(Error):
    """The CUDA driver is missing, or one of its calls has failed."""


@functools.cache
def api() -> Any:
    """cuda-python's driver module. It is imported late, as most of its cost is in the import."""
    try:
        from cuda.bindings import driver

        check("cuInit", driver.cuInit(0)[0])
    except Exception as error:  # without a driver, each release of the binding raises its own kind
        raise CudaError(
            f"no usable CUDA driver ({error}); make the GPU visible (Docker: --gpus all)"
        ) from None
    return driver


def call(name: str, *arguments: object) -> Any:
    """Call the driver, and return its one output, or a tuple of them."""
    status, *outputs = getattr(api(), name)(*arguments)
    check(name, status)
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def check(name: str, status: int, remedy: str = "") -> None:
    if status:
        from cuda.bindings.driver import CUresult

        known = {int(result): result.name for result in CUresult}
        cause = f"{name} failed with {known.get(status, f'CUDA error {status}')}"
        raise CudaError(f"{cause}; {remedy}" if remedy else cause)


def struct_bytes(value: Any, size_bytes: int) -> bytes:
    """Read a struct by its address, since its fields differ between releases of the binding."""
    return ctypes.string_at(value.getPtr(), size_bytes)


class Device:
    """A GPU's primary context, which torch uses too. It is kept for the life of the process."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.uuid = _uuid(ordinal)
        try:
            self._context = call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", ordinal))
        except CudaError as error:
            raise CudaError(
                f"{error}; a context needs about 600 MiB free on the GPU (lower vLLM's "
                "--gpu-memory-utilization) and a compute mode that is not exclusive"
            ) from None

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Make the context current, and leave the thread as it was found."""
        if (before := _thread.device) is self:
            yield
            return
        mode = _relax_capture()
        try:
            call("cuCtxPushCurrent", self._context)
            try:
                _thread.device = self
                yield
            finally:
                _thread.device = before
                call("cuCtxPopCurrent")
        finally:
            call("cuThreadExchangeStreamCaptureMode", mode)

    def adopt(self) -> None:
        """Make the context current for good, on a thread of kvshm's own."""
        if _thread.device is not self:
            _relax_capture()
            call("cuCtxPushCurrent", self._context)
            _thread.device = self


class _ThreadState(threading.local):
    """The device whose context kvshm has made current on each thread."""

    device: Device | None = None


_thread = _ThreadState()
_devices: dict[int, Device] = {}
_devices_lock = threading.Lock()


def device_at(ordinal: int) -> Device:
    if known := _devices.get(ordinal):  # so that a transfer's caller takes no lock
        return known
    with _devices_lock:
        if ordinal not in _devices:
            _devices[ordinal] = Device(ordinal)
        return _devices[ordinal]


def device_with(uuid: bytes) -> Device:
    """Find another process's GPU by its UUID, since ordinals differ with CUDA_VISIBLE_DEVICES."""
    for ordinal in range(call("cuDeviceGetCount")):
        if _uuid(ordinal) == uuid:
            return device_at(ordinal)
    raise CudaError(
        f"the server does not see GPU {uuid.hex()}; add it to the server's CUDA_VISIBLE_DEVICES"
    )


def _uuid(ordinal: int) -> bytes:
    # Under MIG, the plain name in cuda-python 12 gives every instance its parent's UUID.
    name = "cuDeviceGetUuid_v2" if hasattr(api(), "cuDeviceGetUuid_v2") else "cuDeviceGetUuid"
    return struct_bytes(call(name, call("cuDeviceGet", ordinal)), 16)


def _relax_capture() -> Any:
    """Keep this thread's calls from breaking a graph that another is capturing.

    Return the mode that the thread had before.
    """
    relaxed = api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    return call("cuThreadExchangeStreamCaptureMode", relaxed)
