"""One attempt to join the server: open a session, and register it.

A session for transfers takes the best route that passes its test copy. A `Link` calls these
functions, and calls them again whenever it needs a new session.
"""

import logging
import math
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from kvshm.connector.tensors import PagedTensors
from kvshm.shm_layout.errors import Error
from kvshm.transport.client.channel import Refused
from kvshm.transport.client.runtime import REAL, Runtime
from kvshm.transport.client.session import Session
from kvshm.transport.copy import host_copy
from kvshm.transport.copy.paged import PagedMemory
from kvshm.transport.cuda.driver import Device
from kvshm.transport.protocol.address import Address
from kvshm.transport.protocol.leasing import CopyingSide
from kvshm.transport.protocol.messages import MAX_LABEL_CHARS, Done, Register
from kvshm.transport.routes import ROUTES
from kvshm.transport.routes.route import Route

log = logging.getLogger(__name__)

TRANSPORTS = ("auto", *ROUTES)
_REGISTER_TIMEOUT_S = 30.0  # the server may have to start a CUDA context
_FAILED = "the registration failed"


def parse_transport(text: object) -> str:
    name = str(text).strip().lower().replace("-", "_")
    if name not in TRANSPORTS:
        raise Error(f"{text!r} is not a transport; choose one of {', '.join(TRANSPORTS)}")
    return name


def label(name: str) -> str:
    """Return a name in the form that the server accepts for its log and its status."""
    return name.encode(errors="replace").decode()[-MAX_LABEL_CHARS:]


def check_chunk_size(chunk_tokens: int, block_tokens: int) -> None:
    if chunk_tokens % block_tokens:
        fitting = math.ceil(chunk_tokens / block_tokens) * block_tokens
        raise Error(
            f"the block size {block_tokens} does not divide the server's chunk size "
            f"{chunk_tokens}; start the server with --chunk-size {fitting}, or use other blocks"
        )


def routes_for(
    transport: str, tensors: PagedTensors, routes: Mapping[str, Route] = ROUTES
) -> list[Route]:
    """Return the routes to try, fastest first. One that the user has named never falls back."""
    possible = [route for route in routes.values() if tensors.memory.on_gpu or not route.needs_gpu]
    chosen = [route for route in possible if transport in ("auto", route.name)]
    if chosen:
        return chosen
    raise Error(
        f"the {transport} transport cannot reach tensors on {tensors.torch_device}; "
        f"use auto, {' or '.join(route.name for route in possible)}"
    )


def attach_for_lookups(
    address: Address, timeout_s: float, register: Register, runtime: Runtime = REAL
) -> Session:
    """Open a session without a route, which can look up but cannot transfer."""
    session = Session(address, timeout_s, runtime)
    try:
        session.call(register, Done, min(timeout_s, 3.0))
    except BaseException:
        session.end(Error(_FAILED))
        raise
    return session


def attach(
    address: Address,
    timeout_s: float,
    register: Register,
    tensors: PagedTensors,
    routes: Sequence[Route],
    runtime: Runtime = REAL,
) -> Session:
    """Try each route in turn, in a fresh session, and return the first session that works."""
    failures: list[str] = []
    for route in routes:
        session = Session(address, timeout_s, runtime)
        try:
            device = tensors.cuda_device()
            take_route(session, route, register, tensors.memory, device, _REGISTER_TIMEOUT_S)
        except Error as error:
            server_failed = session.ended is not None and not isinstance(error, Refused)
            session.end(error)
            if server_failed:  # no fault of the route, so no reason to settle for a slower one
                raise
            failures.append(f"{route.name} failed: {error}")
            continue
        except BaseException:
            session.end(Error(_FAILED))  # or the server would keep a client for each attempt
            raise
        why = "; ".join(failures) or ("the fastest route" if len(routes) > 1 else "as set")
        level = (
            logging.WARNING if failures and route.copying_side is CopyingSide.BOTH else logging.INFO
        )
        log.log(level, "kvshm: connected to %s on %s (%s)", address.url, route.name, why)
        if host_copy.FALLBACK_NOTICE and not tensors.memory.on_gpu:
            log.warning("kvshm: %s", host_copy.FALLBACK_NOTICE)
        return session
    raise Error("; ".join(failures))


def take_route(
    session: Session,
    route: Route,
    register: Register,
    memory: PagedMemory,
    device: Device | None,
    timeout_s: float | None = None,
) -> None:
    """Complete the registration with the route and the memory, and have the session send it."""
    runs_dma = memory.on_gpu and route.copying_side is not CopyingSide.SERVER
    register = replace(
        register, route=route.name, block_bytes=memory.block_bytes, runs_dma=runs_dma
    )
    session.take_route(route, register, memory, device, timeout_s)
