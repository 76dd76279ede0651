"""`cuda_ipc`: the server opens the worker's KV memory and copies by DMA, to and from pinned L1."""

from msgspec.structs import replace

from kvshm.shm_layout.errors import Error
from kvshm.transport.copy.paged import PagedMemory
from kvshm.transport.copy.plan import Wait
from kvshm.transport.cuda import ipc, probe
from kvshm.transport.cuda.copier import open_copiers
from kvshm.transport.cuda.driver import Device, device_with
from kvshm.transport.protocol.messages import Probe, Register
from kvshm.transport.routes.route import ClientResources, Direct, RouteEnd, ServerResources


def open_client(
    resources: ClientResources, register: Register, memory: PagedMemory, device: Device | None
) -> None:
    """Send the server handles to the tensors. The client makes no copies, so it has no end."""
    assert device
    resources.call(replace(register, cuda=ipc.export_memory(memory, device)))
    remedy = "containers must share their IPC and PID namespaces for CUDA IPC"
    probe.check_echo(lambda: resources.call(Probe()), device, remedy)


def open_server(register: Register, resources: ServerResources) -> tuple[RouteEnd, Wait]:
    export = register.cuda
    if not export:
        raise Error("a cuda_ipc registration needs its handles")
    device = device_with(export.device_uuid)
    bases = [
        resources.on_close.enter_context(ipc.open_allocation(a, device)) for a in export.allocations
    ]
    memory = ipc.import_memory(export, bases)
    if memory.block_bytes != register.block_bytes:
        raise Error("the regions do not add up to the registered block sizes")

    def echo() -> None:
        if export.probe.size_bytes < 2 * probe.PROBE_BYTES:
            raise Error("the test allocation is too small; use one kvshm release on both sides")
        with ipc.open_allocation(export.probe, device) as address:
            probe.echo(address, device)

    copiers = open_copiers(device, resources.on_close)
    return Direct(memory, resources.pool, copiers, (resources.start_pinning(device), device)), echo
