"""Export a worker's paged memory by CUDA IPC handle, and open it in the server."""

import collections
import contextlib
import ctypes
import threading
from collections.abc import Iterator

import numpy as np

from kvshm.shm_layout.errors import Error
from kvshm.transport.copy.paged import PagedMemory, Regions
from kvshm.transport.cuda.driver import CudaError, Device, api, call, check, struct_bytes
from kvshm.transport.cuda.probe import probe_memory
from kvshm.transport.protocol.messages import MAX_REGIONS, Allocation, CudaExport

_HANDLE_BYTES = 64

# A reconnecting worker sends the same handles while its old session may still hold them.
_opened: dict[bytes, int] = {}
_users: collections.Counter[bytes] = collections.Counter()
_opened_lock = threading.Lock()


def export_allocation(address: int) -> tuple[int, Allocation]:
    """Return the base and the handle of the allocation around an address, in a current context."""
    capable = api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE
    # The query itself fails on VMM addresses that are reserved but have no memory yet.
    status, exportable = api().cuPointerGetAttribute(capable, address)
    if status == api().CUresult.CUDA_ERROR_INVALID_VALUE or not (status or exportable):
        raise CudaError(
            "CUDA IPC cannot export this memory, which is mapped through VMM; take the mapped "
            "transport, or turn off vLLM's sleep mode and extensible KV cache "
            "(--no-enable-extensible-kv-cache) and PyTorch's expandable_segments and "
            "cudaMallocAsync"
        )
    check("cuPointerGetAttribute", status)
    base, size_bytes = call("cuMemGetAddressRange", address)
    handle = struct_bytes(call("cuIpcGetMemHandle", base), _HANDLE_BYTES)
    return int(base), Allocation(handle, size_bytes)


def export_memory(memory: PagedMemory, device: Device) -> CudaExport:
    """Describe the memory to another process: its allocations, and each region's place in one."""
    addresses = np.concatenate([group.addresses for group in memory.groups])
    bases, allocations = [], []
    with device.current():
        while len(addresses):
            base, allocation = export_allocation(int(addresses.min()))
            bases.append(base)
            allocations.append(allocation)
            addresses = addresses[addresses >= base + allocation.size_bytes]
        _, probe = export_allocation(probe_memory(device))
    tables = []
    for group in memory.groups:
        holder = np.searchsorted(bases, group.addresses, "right") - 1
        offsets = group.addresses - np.array(bases)[holder]
        tables.append(np.stack([holder, offsets, group.block_strides, group.lengths], 1).tobytes())
    return CudaExport(device.uuid, allocations, probe, memory.num_blocks, tables)


@contextlib.contextmanager
def open_allocation(allocation: Allocation, device: Device) -> Iterator[int]:
    """Yield the allocation's address in this process, where it has at least the stated size."""
    name = allocation.handle
    with _opened_lock, device.current():
        if name not in _opened:
            handle = api().CUipcMemHandle()
            ctypes.memmove(handle.getPtr(), name, _HANDLE_BYTES)
            flags = int(api().CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
            try:
                _opened[name] = int(call("cuIpcOpenMemHandle", handle, flags))
            except CudaError as error:
                raise CudaError(
                    f"{error}; containers must share their IPC and PID namespaces for CUDA IPC"
                ) from None
        _users[name] += 1
        address = _opened[name]
    try:
        with device.current():
            base, size_bytes = call("cuMemGetAddressRange", address)
        if address + allocation.size_bytes > int(base) + size_bytes:
            raise Error("an allocation is smaller than its client says; register it again")
        yield address
    finally:
        with _opened_lock, device.current():
            _users[name] -= 1
            if not _users[name]:
                del _users[name]
                call("cuIpcCloseMemHandle", _opened.pop(name))


def import_memory(export: CudaExport, bases: list[int]) -> PagedMemory:
    """Describe the opened allocations, having checked that every block lies inside its own."""
    if sum(map(len, export.regions)) > 32 * MAX_REGIONS or any(len(t) % 32 for t in export.regions):
        raise Error(f"a region table is malformed or has over {MAX_REGIONS} rows")
    groups = []
    for table in export.regions:
        rows = np.frombuffer(table, "<i8").reshape(-1, 4)
        # In Python's integers, which cannot wrap around.
        for holder, offset, stride, length in rows.tolist():
            end = offset + (export.num_blocks - 1) * stride + length
            known = 0 <= holder < len(bases) and min(offset, stride, length - 1) >= 0
            if not known or end > export.allocations[holder].size_bytes:
                raise Error("a region lies outside its allocation; register whole tensors")
        holders, offsets, strides, lengths = rows.T.copy()
        groups.append(Regions(np.array(bases, np.int64)[holders] + offsets, strides, lengths))
    return PagedMemory(tuple(groups), export.num_blocks, on_gpu=True)
