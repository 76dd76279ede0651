"""The vLLM releases that kvshm supports. Free of vLLM's slow import, for `kvshm doctor`."""

import os
import re

from kvshm.connector.parsing import parse_flag
from kvshm.shm_layout.errors import Error

OLDEST, NEWEST = (0, 26), (0, 36)
UNTESTED_VARIABLE = "KVSHM_UNTESTED_VLLM"


def may_cache(version: str) -> bool:
    try:
        check_version(version)
    except Error:
        return False
    return True


def check_version(version: str) -> None:
    """Raises unless kvshm may cache on this release."""
    if OLDEST <= tuple(int(number) for number in re.findall(r"\d+", version)[:2]) <= NEWEST:
        return
    if not allows_untested():
        span = " to ".join(f"{major}.{minor}" for major, minor in (OLDEST, NEWEST))
        raise Error(
            f"kvshm supports vLLM {span}, and this is {version}; install one of those, or set "
            f"{UNTESTED_VARIABLE}=1 to cache on this one at your own risk"
        )


def allows_untested() -> bool:
    return parse_flag(os.environ.get(UNTESTED_VARIABLE, "").strip() or False, UNTESTED_VARIABLE)
