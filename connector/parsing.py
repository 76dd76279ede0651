"""Settings as people type them: in JSON, in a shell, or in Python."""

import contextlib
import math

from kvshm.shm_layout.errors import Error
from kvshm.transport.protocol.messages import MAX_RETAIN_S

_FLAGS = dict.fromkeys(("true", "1", "yes", "on"), True) | dict.fromkeys(
    ("false", "0", "no", "off"), False
)


def parse_flag(value: object, name: str) -> bool:
    try:
        return _FLAGS[str(value).strip().lower()]
    except KeyError:
        raise Error(f"{name} is {value!r}; set it to true or false") from None


def parse_seconds(value: object, name: str) -> float:
    with contextlib.suppress(ValueError):
        seconds = float(str(value))
        if 0 < seconds < math.inf:
            return seconds
    raise Error(f"{name} is {value!r}; set it to a number of seconds above 0")


def parse_retention(value: object, name: str) -> float:
    """Read the seconds for which a prompt is retained. 0 is allowed, and retains nothing."""
    with contextlib.suppress(ValueError):
        seconds = float(str(value))
        if 0 <= seconds <= MAX_RETAIN_S:
            return seconds
    raise Error(f"{name} is {value!r}; set it to a number of seconds, at most {MAX_RETAIN_S}")


def parse_count(value: object, name: str) -> int:
    with contextlib.suppress(ValueError):
        number = float(str(value))
        if number.is_integer() and number >= 0:
            return int(number)
    raise Error(f"{name} is {value!r}; set it to a whole number, 0 or more")
