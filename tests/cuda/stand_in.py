"""Build, load and steer the stand-in driver of libcuda.c."""

import ctypes
import functools
import mmap
import os
import subprocess
from pathlib import Path

DIRECTORY_VARIABLE = "STAND_IN_CUDA_DIR"
INVALID_VALUE, OUT_OF_MEMORY, DEVICE_UNAVAILABLE, ECC_UNCORRECTABLE = 1, 2, 46, 214

_SETTINGS = (
    "copy_delay_us",  # before each batch, or each single copy
    "hold_copies",  # queued copies wait while this is set
    "lose_copies",  # they succeed, and move nothing
    "skip_batches",  # the call returns at once, for timing its caller
    "pace_bytes_per_s",  # batches move nothing, and take as long as at this rate
    "allow_pageable",  # as NVIDIA's driver does
    "fail_after",
    "fail_times",
    "fail_code",
)
_COUNTERS = (
    "open_handles",
    "registered_bytes",
    "contexts",  # a bit for each GPU
    "streams",
    "events",
    "batches",
    "batched_copies",
    "largest_batch",
    "single_copies",
    "queued_copies",
    "misuses",
    "largest_registration",
    "strict_registrations",  # made in a mode that would break another thread's graph capture
    "context_pushes",
)


class Panel(ctypes.Structure):
    """One process's driver, live. It can be set before that process first calls the driver."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in _SETTINGS + _COUNTERS),
        ("fail_call", ctypes.c_char * 48),
    )

    def fail(self, call, code, after=0, times=1):
        """`call` is a driver function, or "dma" for a piece that fails once it is running."""
        self.fail_call, self.fail_code, self.fail_after = call.encode(), code, after
        self.fail_times = times

    def reset(self):
        for name in _SETTINGS:
            setattr(self, name, 0)


def active():
    return DIRECTORY_VARIABLE in os.environ


def handover():
    """What `adopt` needs, in a child that does not inherit the test's environment."""
    return os.environ.get(DIRECTORY_VARIABLE)


def adopt(handed_over):
    if handed_over:
        os.environ[DIRECTORY_VARIABLE] = handed_over
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        library()


def panel(pid=None):
    path = Path(os.environ[DIRECTORY_VARIABLE], str(pid or os.getpid()))
    with open(path, "a+b") as file:
        file.truncate(ctypes.sizeof(Panel))
        return Panel.from_buffer(mmap.mmap(file.fileno(), 0))


def build(directory):
    """Return the environment in which a new process finds the stand-in as its driver."""
    flags = ["-O1", "-shared", "-fPIC", "-pthread", "-Wl,-soname,libcuda.so.1,-Bsymbolic"]
    source = Path(__file__).with_name("libcuda.c")
    command = [os.environ.get("CC", "cc"), *flags, source, "-o", directory / "libcuda.so.1"]
    subprocess.run(command, check=True, timeout=100)
    path = os.pathsep.join(filter(None, [str(directory), os.environ.get("LD_LIBRARY_PATH")]))
    return {"LD_LIBRARY_PATH": path, DIRECTORY_VARIABLE: str(directory)}


@functools.cache
def library():
    """A process that is already running has read LD_LIBRARY_PATH, so it loads the file by name."""
    loaded = ctypes.CDLL(str(Path(os.environ[DIRECTORY_VARIABLE], "libcuda.so.1")))
    assert loaded.cuInit(0) == 0
    return loaded
