"""The vLLM releases that kvshm supports. Free of vLLM's slow import, for `kvshm doctor`."""

import re

from kvshm.shm_layout.errors import Error

OLDEST, NEWEST = (0, 32), (0, 35)


def check_version(version: str) -> None:
    found = tuple(int(number) for number in re.findall(r"\d+", version)[:2])
    if not OLDEST <= found <= NEWEST:
        span = " to ".join(f"{major}.{minor}" for major, minor in (OLDEST, NEWEST))
        raise Error(f"kvshm supports vLLM {span}, and this is {version}; install one of those")
