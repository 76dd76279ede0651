"""How an inference engine reaches the server: its scheduler to look up, its workers to transfer.

Neither call fails for want of a server. Each keeps trying in the background until it is closed.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from kvshm.connector import attach
from kvshm.connector.link import Link
from kvshm.connector.lookups import Lookups
from kvshm.connector.tensors import PagedTensors
from kvshm.connector.transfers import Transfers
from kvshm.shm_layout.errors import Error
from kvshm.transport.address import Address
from kvshm.transport.connection import Side
from kvshm.transport.messages import Register
from kvshm.transport.session import Session

_FIRST_ATTEMPT_S = 5.0  # at start only, so that the first request can hit


@dataclass(frozen=True)
class Endpoint:
    address: Address
    timeout_s: float
    heartbeat_interval_s: float
    model: str
    engine: str


def open_lookups(endpoint: Endpoint) -> Lookups:
    return Lookups(_link(endpoint, attach.attach_for_lookups, rank=0, quiet=False))


def open_transfers(
    endpoint: Endpoint, rank: int, tensors: PagedTensors, transport: str, server_may_write: bool
) -> Transfers:
    """Raises for a transport that cannot be used.

    Without `server_may_write`, only this process writes to the tensors, so a load that is given
    up ends soon, whatever the server does.
    """
    routes = attach.routes_for(transport, tensors)
    routes = [route for route in routes if server_may_write or route.copier is not Side.SERVER]
    if not routes:
        raise Error(
            "this engine recomputes a failed load in the same blocks, which a stalled server "
            f"could still write on {transport}; set kvshm.transport to auto"
        )
    opener = functools.partial(attach.attach, tensors=tensors, routes=routes)
    return Transfers(_link(endpoint, opener, rank, quiet=True), tensors, endpoint.timeout_s)


def _link(endpoint: Endpoint, opener: Callable[..., Session], rank: int, quiet: bool) -> Link:
    register = Register(attach.label(endpoint.model), attach.label(endpoint.engine), rank=rank)
    attempt = functools.partial(opener, endpoint.address, endpoint.timeout_s, register)
    link = Link(attempt, endpoint.heartbeat_interval_s, quiet)
    link.connect_in_background(_FIRST_ATTEMPT_S)
    return link
