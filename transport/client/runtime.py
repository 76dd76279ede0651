"""What a client runs on. The simulation brings its own."""

import time
from collections.abc import Callable
from typing import NamedTuple


class Runtime(NamedTuple):
    clock: Callable[[], float] = time.monotonic
    sleep: Callable[[float], None] = time.sleep
