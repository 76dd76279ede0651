"""Run a plan on the CPU, through the C copier if it was built."""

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
    """They stay for the life of the process. Without them, the thread that waits does it all."""
    if _native:
        _native.start(_THREADS - 1)


def submit(plan: Plan, helped: bool = True) -> Wait:
    if _native:
        return functools.partial(_native.wait, _native.submit(*plan, helped))
    return functools.partial(_copy_plainly, plan)


def _copy_plainly(plan: Plan) -> None:
    for piece in zip(*(column.tolist() for column in plan), strict=True):
        ctypes.memmove(*piece)
