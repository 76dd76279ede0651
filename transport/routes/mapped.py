"""`mapped`: the client maps L1 and copies straight to or from leased space. The server idles.

From a GPU, the client pins its own mapping and runs the DMA itself.
"""

import threading
import time
from collections.abc import Callable

from kvshm.shm_layout.errors import Error
from kvshm.shm_layout.pool import Pool
from kvshm.transport.client.session import TICK_S, Session
from kvshm.transport.copy import host_copy
from kvshm.transport.copy.paged import PagedMemory
from kvshm.transport.copy.plan import Direction, Span
from kvshm.transport.cuda import probe
from kvshm.transport.cuda.copier import open_copiers
from kvshm.transport.cuda.driver import Device
from kvshm.transport.cuda.pinning import Pinner
from kvshm.transport.lane import start_thread
from kvshm.transport.protocol.messages import Done, Register
from kvshm.transport.routes.route import Direct, RouteEnd

SLICE_BYTES = 8 << 20  # pinning one holds up the engine's own CUDA calls


def open_client(
    session: Session, register: Register, memory: PagedMemory, device: Device | None
) -> RouteEnd:
    pool = Pool.open(session.epoch)  # on the CPU, reading its header is the test
    if device:
        end = _open_for_dma(session, memory, pool, device)
    else:
        host_copy.start_helpers()
        end = Direct(memory, pool, dict.fromkeys(Direction, host_copy.submit))
        start_thread("fault-in", _follow, pool, session.over, lambda offset: None)
    session.call(register, Done)
    return end


def _open_for_dma(session: Session, memory: PagedMemory, pool: Pool, device: Device) -> RouteEnd:
    def pin(offset: int) -> None:
        started_at = time.monotonic()
        pinner.pin(offset, device)
        session.over.wait(time.monotonic() - started_at)  # the driver is the engine's half the time

    pinner = Pinner(Span(pool.address, pool.size_bytes, SLICE_BYTES), "L1")
    session.on_close.callback(lambda pool: pinner.close(), pool)  # which stays mapped until then
    pinner.pin(0, device)
    if pinner.failure:
        raise Error(f"{pinner.failure}; free some memory, or raise the memory limit")
    probe.check_echo(
        lambda: probe.echo(probe.probe_memory(device), device), device, "check the GPU's driver"
    )
    copiers = open_copiers(device, session.on_close)
    session.on_close.callback(start_thread("pin", _follow, pool, session.over, pin).join)
    return Direct(memory, pool, copiers, (pinner, device))


def _follow(pool: Pool, over: threading.Event, prepare: Callable[[int], None]) -> None:
    """Go through the pool behind the server: a copy that takes page faults is far slower."""
    for offset in range(0, pool.size_bytes, SLICE_BYTES):
        while offset >= pool.ready_bytes and not over.is_set():
            over.wait(TICK_S / 2)
        if over.is_set():
            return
        pool.fault_in(offset, min(SLICE_BYTES, pool.size_bytes - offset))
        prepare(offset)
