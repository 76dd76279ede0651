"""Device memory for tests: torch's own on a GPU, and a likeness of it on the stand-in."""

import ctypes
import weakref
from types import SimpleNamespace

import numpy as np
import torch

from tests.cuda import stand_in

_CYCLES_PER_S = 2e9  # about a GPU's clock


def device_buffer(size_bytes, **options):
    return (StandInBuffer if stand_in.active() else TorchBuffer)(size_bytes, **options)


class TorchBuffer:
    def __init__(self, size_bytes, device=0):
        self._bytes = torch.zeros(size_bytes, dtype=torch.uint8, device=f"cuda:{device}")

    def read(self):
        return self._bytes.cpu().numpy()

    def write(self, values):
        self._bytes.copy_(torch.from_numpy(values.copy()))
        torch.cuda.synchronize(self._bytes.device)

    def compute(self, values, seconds):
        """Queue work on the current stream that ends, after a while, by writing `values`."""
        result = torch.from_numpy(values.copy()).to(self._bytes.device)
        with torch.cuda.device(self._bytes.device):
            torch.cuda._sleep(int(seconds * _CYCLES_PER_S))
            self._bytes.copy_(result)

    def tensor(self, dtype, shape, strides, offset):
        return self._bytes.view(dtype).as_strided(shape, strides, offset)


class StandInBuffer:
    def __init__(self, size_bytes, device=0, vmm=False):
        self._driver, self._size_bytes = stand_in.library(), size_bytes
        self._address, self._device = ctypes.c_uint64(), torch.device("cuda", device)
        size = ctypes.c_size_t(size_bytes)
        assert not self._driver.stand_in_allocate(ctypes.byref(self._address), size, device, vmm)
        weakref.finalize(self, self._driver.stand_in_free, self._address).atexit = False
        # For good, in this process: without a GPU, torch's own can only raise.
        torch.cuda.current_stream = lambda device=None: SimpleNamespace(cuda_stream=0)

    def read(self):
        return self._bytes().copy()

    def write(self, values):
        self._bytes()[:] = values

    def compute(self, values, seconds):
        delay_us = ctypes.c_int64(round(seconds * 1e6))
        assert not self._driver.stand_in_compute(self._address, values.tobytes(), delay_us)

    def tensor(self, dtype, shape, strides, offset):
        return SimpleNamespace(
            device=self._device,
            dtype=dtype,
            shape=tuple(shape),
            stride=lambda: tuple(strides),
            element_size=lambda: dtype.itemsize,
            data_ptr=lambda: self.data_ptr() + offset * dtype.itemsize,
            untyped_storage=lambda: self,
        )

    def data_ptr(self):
        return self._address.value

    def _bytes(self):
        pointer = ctypes.POINTER(ctypes.c_uint8)()
        assert not self._driver.stand_in_bytes(self._address, ctypes.byref(pointer))
        return np.ctypeslib.as_array(pointer, (self._size_bytes,))
