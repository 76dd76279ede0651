"""The copier for host memory. It runs a plan in C, or in a plain loop if that was not built."""

import ctypes
import functools
import os

from kvshm.transport.copy.plan import Plan, Wait

try:
    import kvshm.transport.copy._copier as _native
except ImportError:
    _native = None

FALLBACK_NOTICE = (
    None
    if _native
    else "the C copier is not built, so host copies take the slower fallback; "
    "install a C compiler and the Python headers, then reinstall kvshm"
)

_THREADS = min(4, len(os.sched_getaffinity(0)))  # more only take memory bandwidth from inference


def start_helpers() -> None:
    """Start the threads that share each copy, and stay for the life of the process.

    Without them, the thread that waits for a copy does all of it.
    """
    if _native:
        _native.start(_THREADS - 1)


def submit(plan: Plan, helped: bool = True) -> Wait:
    """Start a plan. If it is not `helped`, the thread that calls the wait copies alone."""
    if _native:
        return functools.partial(_native.wait, _native.submit(*plan, helped))
    return functools.partial(_copy_plainly, plan)


def _copy_plainly(plan: Plan) -> None:
    for piece in zip(*(column.tolist() for column in plan), strict=True):
        ctypes.memmove(*piece)
