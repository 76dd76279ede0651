"""Run a plan on the CPU, through the C copier if it was built."""

import ctypes
import os

from kvshm.transport.plan import Plan

try:
    from kvshm.transport._copier import copy as _native_copy
except ImportError:
    _native_copy = None

FALLBACK_NOTICE = (
    None
    if _native_copy
    else "the C copier is not built, so host copies take the slower fallback; "
    "install a C compiler and the Python headers, then reinstall kvshm"
)

_THREADS = min(4, len(os.sched_getaffinity(0)))  # more only take memory bandwidth from inference


def copy(plan: Plan) -> None:
    if _native_copy:
        _native_copy(*plan, _THREADS)
    else:
        for piece in zip(*(column.tolist() for column in plan), strict=True):
            ctypes.memmove(*piece)
