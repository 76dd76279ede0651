"""A memory mapping that lasts exactly as long as something refers to it.

The standard `mmap` would keep a copy of the descriptor, and holds the GIL while it faults pages in.
"""

import ctypes
import errno
import mmap
import os
import weakref

import numpy as np

from kvshm.shm_layout.errors import Error

HUGE_PAGE_BYTES = 2 << 20
_MADV_POPULATE_WRITE = 23  # Linux 5.14
_MADV_COLLAPSE = 25  # Linux 6.1
_MAP_FIXED = 0x10

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class Mapping:
    """Addresses are valid while this object, or any array over `array`, is alive."""

    def __init__(self, size_bytes: int, fd: int = -1) -> None:
        # A huge page can be mapped only at a multiple of its size, so there is room to shift.
        span_bytes, private = size_bytes + HUGE_PAGE_BYTES, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        span = _map(0, span_bytes, 0, private, -1)
        self.address = span + -span % HUGE_PAGE_BYTES
        owner = _Pages(self.address, size_bytes)
        weakref.finalize(owner, _unmap, span, span_bytes, os.getpid()).atexit = False
        flags = _MAP_FIXED | (mmap.MAP_SHARED if fd >= 0 else private)
        _map(self.address, size_bytes, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd)
        # A forked child must not keep a dead server's pool in memory.
        _libc.madvise(self.address, size_bytes, mmap.MADV_DONTFORK)
        self.array = np.asarray(owner)

    def make_huge(self, offset: int) -> None:
        """Grow the one small page here into a huge one, if the kernel will."""
        _libc.madvise(self.address + offset, HUGE_PAGE_BYTES, _MADV_COLLAPSE)

    def fault_in(self, offset: int, size_bytes: int) -> None:
        """Build the page tables ahead of use. The pages must be reserved already."""
        start, end = offset - offset % mmap.PAGESIZE, offset + size_bytes
        failed = _libc.madvise(self.address + start, end - start, _MADV_POPULATE_WRITE)
        if failed and ctypes.get_errno() == errno.EINVAL:
            self.array[start : end : mmap.PAGESIZE].max()


class _Pages:
    """Shows NumPy a range of addresses. Every array over the range keeps this object alive."""

    def __init__(self, address: int, size_bytes: int) -> None:
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size_bytes,),
            "data": (address, False),  # not read-only
        }


def _map(address: int, size_bytes: int, access: int, flags: int, fd: int) -> int:
    mapped: int = _libc.mmap(address, size_bytes, access, flags, fd, 0)
    if mapped == -1:
        raise Error(
            f"cannot map {size_bytes} bytes ({os.strerror(ctypes.get_errno())}); "
            "raise this process's address-space limit (ulimit -v)"
        )
    return mapped


def _unmap(address: int, size_bytes: int, pid: int) -> None:
    if os.getpid() == pid:  # in a forked child the range may belong to something else
        _libc.munmap(address, size_bytes)
