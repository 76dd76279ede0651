"""`mapped`: the client maps L1 and copies straight to or from leased space. The server idles.

From a GPU, the client pins its own mapping and runs the DMA itself.
"""

import functools
from collections.abc import Callable

from kvshm.shm_layout.errors import Error
from kvshm.shm_layout.pool import Pool
from kvshm.transport.copy import host_copy
from kvshm.transport.copy.paged import PagedMemory
from kvshm.transport.copy.plan import Direction, Span
from kvshm.transport.cuda import probe
from kvshm.transport.cuda.copier import open_copiers
from kvshm.transport.cuda.driver import Device
from kvshm.transport.cuda.pinning import Pinner
from kvshm.transport.lane import start_thread
from kvshm.transport.latch import Latch
from kvshm.transport.protocol.messages import Register
from kvshm.transport.routes.route import ClientResources, Direct, RouteEnd

SLICE_BYTES = 8 << 20  # pinning one holds up the engine's own CUDA calls
_POLL_S = 0.05


def open_client(
    resources: ClientResources, register: Register, memory: PagedMemory, device: Device | None
) -> RouteEnd:
    pool = Pool.open(resources.epoch)  # on the CPU, reading its header is the test
    if device:
        end = _open_for_dma(resources, memory, pool, device)
    else:
        host_copy.start_helpers()
        end = Direct(memory, pool, dict.fromkeys(Direction, host_copy.submit))
        start_thread("fault-in", _prepare_pool, pool, resources.over, lambda offset: None)
    resources.call(register)
    return end


def _open_for_dma(
    resources: ClientResources, memory: PagedMemory, pool: Pool, device: Device
) -> RouteEnd:
    pinner = Pinner(Span(pool.address, pool.size_bytes, SLICE_BYTES), "L1", rests=True)
    # The callback holds the pool, which must stay mapped until it is unpinned.
    resources.on_close.callback(lambda pool: pinner.close(), pool)
    pinner.pin(0, device)
    if pinner.failure:
        raise Error(f"{pinner.failure}; free some memory, or raise the memory limit")
    probe.check_echo(
        lambda: probe.echo(probe.probe_memory(device), device), device, "check the GPU's driver"
    )
    copiers = open_copiers(device, resources.on_close)
    pin = functools.partial(pinner.pin, device=device)
    pinning_thread = start_thread("pin", _prepare_pool, pool, resources.over, pin)
    resources.on_close.callback(pinning_thread.join)
    return Direct(memory, pool, copiers, (pinner, device))


def _prepare_pool(pool: Pool, over: Latch, prepare: Callable[[int], None]) -> None:
    """Map each slice's pages as soon as the server has made it ready, and `prepare` its offset.

    A copy that had to take those page faults itself would be far slower.
    """
    for offset in range(0, pool.size_bytes, SLICE_BYTES):
        while offset >= pool.ready_bytes and not over.is_set():
            over.wait(_POLL_S)
        if over.is_set():
            return
        pool.fault_in(offset, min(SLICE_BYTES, pool.size_bytes - offset))
        prepare(offset)
