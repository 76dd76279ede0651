"""The vLLM releases that kvshm supports. Free of vLLM's slow import, for `kvshm doctor`."""

import contextlib
import os
import re

from kvshm.connector.parsing import parse_flag
from kvshm.shm_layout.errors import Error

OLDEST, NEWEST = (0, 26), (0, 36)
UNTESTED_VARIABLE = "KVSHM_UNTESTED_VLLM"
UNTESTED_REMEDY = f"check your model with `kvshm verify`, and then set {UNTESTED_VARIABLE}=1"
_FOLLOWING = 2  # so many minor releases after the newest cache unasked: see model/untested.py


def may_cache(version: str) -> bool:
    try:
        check_version(version)
    except Error:
        return False
    return True


def check_version(version: str) -> None:
    """Raises unless kvshm may cache on this release."""
    if not (is_tested(version) or _untested_setting(default=_follows_newest(version))):
        span = " to ".join(f"{major}.{minor}" for major, minor in (OLDEST, NEWEST))
        raise Error(
            f"kvshm supports vLLM {span}, and this is {version}; install one of those, or "
            f"{UNTESTED_REMEDY}"
        )


def is_tested(version: str) -> bool:
    return OLDEST <= number(version) <= NEWEST


def is_limited(version: str) -> bool:
    """Whether only a narrow class of engines may cache on this release."""
    with contextlib.suppress(Error):  # a value that is neither on nor off lifts nothing
        if allows_untested():
            return False
    return _follows_newest(version)


def allows_untested() -> bool:
    return _untested_setting(default=False)


def number(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version)[:2])


def _untested_setting(default: bool) -> bool:
    return parse_flag(os.environ.get(UNTESTED_VARIABLE, "").strip() or default, UNTESTED_VARIABLE)


def _follows_newest(version: str) -> bool:
    major, minor = NEWEST
    return NEWEST < number(version) <= (major, minor + _FOLLOWING)
