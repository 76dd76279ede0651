"""How an inference engine reaches the server: its scheduler to look up, its workers to transfer.

No call fails for want of a server. Each keeps trying in the background until it is closed.
"""

import functools
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass

from kvshm.connector import attach
from kvshm.connector.link import Link
from kvshm.connector.lookups import Lookups
from kvshm.connector.tensors import PagedTensors
from kvshm.connector.transfers import Transfers
from kvshm.shm_layout.errors import Error
from kvshm.transport.client.runtime import REAL, Runtime
from kvshm.transport.client.session import Session
from kvshm.transport.protocol.address import Address
from kvshm.transport.protocol.leasing import CopyingSide
from kvshm.transport.protocol.messages import (
    MAX_REASON_CHARS,
    EngineReport,
    EngineState,
    Origin,
    Register,
)

_FIRST_ATTEMPT_S = 5.0  # at start only, so that the first request can hit


@dataclass(frozen=True)
class Endpoint:
    """Where an engine's server is, how patient the engine is with it, and the engine's names."""

    address: Address
    timeout_s: float
    heartbeat_interval_s: float
    model: str
    engine: str
    runtime: Runtime = REAL
    ranks: int = 0  # of the whole engine, if they may be on several hosts
    served_name: str = ""

    def register(self, rank: int = 0, engine_report: EngineReport | None = None) -> Register:
        names = attach.label(self.model), attach.label(self.engine)
        host = attach.label(socket.gethostname())
        origin = Origin(attach.label(self.served_name), host, os.getpid())
        return Register(
            *names, rank=rank, engine_report=engine_report, origin=origin, engine_ranks=self.ranks
        )


def engine_report(
    state: EngineState, reason: str, ranks: int, settings: dict[str, str]
) -> EngineReport:
    """Make a report that the server accepts. A reason may quote any text, of any length."""
    text = reason.encode(errors="replace").decode()[:MAX_REASON_CHARS]
    return EngineReport(state, text, ranks, settings)


def open_lookups(endpoint: Endpoint) -> Lookups:
    return Lookups(*_lookup_link(endpoint))


def reopen_lookups(lookups: Lookups, endpoint: Endpoint) -> None:
    lookups.move_to(*_lookup_link(endpoint))


def _lookup_link(endpoint: Endpoint) -> tuple[Link, Register]:
    register = endpoint.register()
    link = _link(endpoint, attach.attach_for_lookups, register, quiet=False, name="lookup-link")
    link.connect_in_background(_FIRST_ATTEMPT_S)
    return link, register


def report_uncached(endpoint: Endpoint, reason: str) -> Link:
    """Keep the engine in the status of whichever server is there, until the link is closed."""
    register = endpoint.register(engine_report=engine_report("uncached", reason, 0, {}))
    link = _link(endpoint, attach.attach_for_lookups, register, quiet=True, name="report-link")
    link.connect_in_background(0)
    return link


def open_transfers(
    endpoint: Endpoint, rank: int, tensors: PagedTensors, transport: str, server_may_write: bool
) -> Transfers:
    """Connect a worker. This raises only for a transport that cannot be used.

    Without `server_may_write`, only this process writes to the tensors, so a load that is given
    up ends soon, whatever the server does.
    """
    routes = attach.routes_for(transport, tensors, endpoint.runtime.routes)
    routes = [
        route
        for route in routes
        if server_may_write or route.copying_side is not CopyingSide.SERVER
    ]
    if not routes:
        raise Error(
            "this engine may recompute a failed load in the same blocks, which a stalled server "
            f"could still write on {transport}; set kvshm.transport to auto"
        )
    opener = functools.partial(attach.attach, tensors=tensors, routes=routes)
    link = _link(endpoint, opener, endpoint.register(rank), quiet=True, name="link")
    transfers = Transfers(link, tensors, endpoint.timeout_s)
    link.connect_in_background(_FIRST_ATTEMPT_S)
    return transfers


def _link(
    endpoint: Endpoint, opener: Callable[..., Session], register: Register, quiet: bool, name: str
) -> Link:
    attempt = functools.partial(
        opener, endpoint.address, endpoint.timeout_s, register, runtime=endpoint.runtime
    )
    return Link(attempt, endpoint.heartbeat_interval_s, quiet, endpoint.runtime, name)
