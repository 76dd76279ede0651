"""What a client runs on: its clock, its sockets, its threads and its routes."""

import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from kvshm.transport.client.channel import Channel, Contact
from kvshm.transport.client.drivers import LinkDriver, SessionDriver
from kvshm.transport.lane import Lane
from kvshm.transport.latch import Latch
from kvshm.transport.protocol.address import Address
from kvshm.transport.routes import ROUTES
from kvshm.transport.routes.route import Route


class Runtime(NamedTuple):
    """The defaults are the real ones. The simulation passes its own, which follow a seed."""

    clock: Callable[[], float] = time.monotonic
    sleep: Callable[[float], None] = time.sleep
    wait: Callable[[Latch, float | None], bool] = Latch.wait
    contact: Callable[[Address], Contact] = Contact
    open_lane: Callable[[str], Lane] = Lane
    session_driver: Callable[[Channel], SessionDriver] = SessionDriver
    link_driver: Callable[[str], LinkDriver] = LinkDriver
    routes: Mapping[str, Route] = ROUTES
    slack_s: float = 0.0  # added to the time that a transfer is allowed for its size


REAL = Runtime()
