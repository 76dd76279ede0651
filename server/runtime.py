"""The threads, time and routes that the service runs on. The simulation brings its own."""

import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from kvshm.server.tasks import Post
from kvshm.transport.lane import Lane
from kvshm.transport.routes import ROUTES
from kvshm.transport.routes.route import Route


class ServerRuntime(NamedTuple):
    """`post` hands work to the loop's thread, and `open_lane` starts a thread for copies."""

    post: Post
    clock: Callable[[], float] = time.monotonic
    open_lane: Callable[[str], Lane] = Lane
    routes: Mapping[str, Route] = ROUTES
