"""How a figure is reported: a median, its spread, and the hardware that gave it."""

import os
import platform
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kvshm.transport.copy import host_copy
from kvshm.transport.protocol.messages import RELEASE

Summary = dict[str, float]


def summarize(samples: Sequence[float]) -> Summary:
    names = "min", "p25", "median", "p75", "p99", "max"
    values = np.percentile(samples, (0, 25, 50, 75, 99, 100)).tolist()
    return dict(zip(names, values, strict=True)) | {"samples": len(samples)}


def digits(value: float) -> str:
    """Three significant digits, and never an exponent."""
    return np.format_float_positional(value, precision=3, fractional=False, trim="-")


def spread(summary: Summary, scale: float = 1.0) -> str:
    median, low, high = (digits(summary[name] * scale) for name in ("median", "p25", "p75"))
    return f"{median} ({low} to {high})"


def cores() -> int:
    return len(os.sched_getaffinity(0))


def hardware() -> dict[str, Any]:
    model = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return {
        "cpu": model[1] if model else platform.machine(),
        "cores": cores(),
        "memory_bytes": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        "load_average": round(os.getloadavg()[0], 2),
        "kernel": platform.release(),
        "python": platform.python_version(),
        "kvshm": RELEASE,
        "c_copier": not host_copy.FALLBACK_NOTICE,
    }
