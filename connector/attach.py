"""Open a session and register it, on the best route that passes its test copy."""

import logging
from dataclasses import dataclass

from msgspec.structs import replace

from kvshm.connector.tensors import PagedTensors
from kvshm.shm_layout.errors import Error
from kvshm.transport import host_copy
from kvshm.transport.address import Address
from kvshm.transport.messages import MAX_LABEL_CHARS, Done, Register
from kvshm.transport.routes.cuda_ipc import CudaIpcClient
from kvshm.transport.routes.ends import ClientEnd
from kvshm.transport.routes.mapped import MappedClient
from kvshm.transport.routes.ring import RingClient
from kvshm.transport.session import Refused, Session

log = logging.getLogger(__name__)

TRANSPORTS = ("auto", "cuda_ipc", "mapped", "ring")
_REGISTER_TIMEOUT_S = 30.0  # the server may have to start a CUDA context
_FAILED = "the registration failed"


@dataclass(frozen=True)
class Attachment:
    session: Session
    route: str | None = None
    end: ClientEnd | None = None


def parse_transport(text: object) -> str:
    name = str(text).strip().lower().replace("-", "_")
    if name not in TRANSPORTS:
        raise Error(f"{text!r} is not a transport; choose one of {', '.join(TRANSPORTS)}")
    return name


def label(name: str) -> str:
    """A name as the server will accept it for its log and its status."""
    return name.encode(errors="replace").decode()[-MAX_LABEL_CHARS:]


def check_chunk_size(chunk_tokens: int, block_tokens: int) -> None:
    if chunk_tokens % block_tokens:
        fitting = -(-chunk_tokens // block_tokens) * block_tokens
        raise Error(
            f"the block size {block_tokens} does not divide the server's chunk size "
            f"{chunk_tokens}; start the server with --chunk-size {fitting}, or use other blocks"
        )


def routes_for(transport: str, tensors: PagedTensors) -> tuple[str, ...]:
    possible = ("cuda_ipc", "ring") if tensors.memory.on_gpu else ("mapped", "ring")
    if transport == "auto":
        return possible
    if transport not in possible:
        raise Error(
            f"the {transport} transport cannot reach tensors on {tensors.torch_device}; "
            f"use auto, {' or '.join(possible)}"
        )
    return (transport,)


def attach_for_lookups(address: Address, timeout_s: float, register: Register) -> Attachment:
    session = Session(address, timeout_s)
    try:
        session.call(register, Done, min(timeout_s, 3.0))
    except BaseException:
        session.end(Error(_FAILED))
        raise
    return Attachment(session)


def attach(
    address: Address, timeout_s: float, register: Register, tensors: PagedTensors, transport: str
) -> Attachment:
    register = replace(register, block_bytes=tensors.memory.block_bytes)
    *better, last = routes_for(transport, tensors)
    failures = []
    for route in (*better, last):
        session = Session(address, _REGISTER_TIMEOUT_S)
        try:
            with session:
                end = _open(route, session, register, tensors)
        except Error as error:
            server_failed = session.ended is not None and not isinstance(error, Refused)
            session.end(error)
            if server_failed:  # no fault of the route, so no reason to settle for a slower one
                raise
            failures.append(f"{route} failed: {error}")
            continue
        except BaseException:
            session.end(Error(_FAILED))  # or the server would keep a client for each attempt
            raise
        session.timeout_s = timeout_s
        why = "; ".join(failures) or ("the fastest route" if transport == "auto" else "as set")
        level = logging.WARNING if failures else logging.INFO
        log.log(level, "kvshm: connected to %s on %s (%s)", address.url, route, why)
        if host_copy.FALLBACK_NOTICE and not tensors.memory.on_gpu:
            log.warning("kvshm: %s", host_copy.FALLBACK_NOTICE)
        return Attachment(session, route, end)
    raise Error("; ".join(failures))


def _open(route: str, session: Session, register: Register, tensors: PagedTensors) -> ClientEnd:
    if route == "mapped":
        return MappedClient(session, tensors.memory, register)
    device = tensors.cuda_device()
    if device and route == "cuda_ipc":
        return CudaIpcClient(session, tensors.memory, register, device)
    return RingClient(session, tensors.memory, register, device)
