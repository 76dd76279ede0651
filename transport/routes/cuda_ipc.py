"""`cuda_ipc`: the server opens the worker's KV memory and copies by DMA, to and from pinned L1."""

import contextlib
import secrets
import threading
import time
from collections.abc import Sequence

from msgspec.structs import replace

from kvshm.shm_layout.errors import Error
from kvshm.shm_layout.mapping import Mapping
from kvshm.transport.cuda import ipc
from kvshm.transport.cuda.copier import CudaCopier
from kvshm.transport.cuda.driver import CudaError, Device, device_with
from kvshm.transport.cuda.pinning import Pinner
from kvshm.transport.messages import Copy, CudaExport, Done, Probe, Register
from kvshm.transport.paged import PagedMemory
from kvshm.transport.plan import Direction, Ints, Pieces, pair, plan_transfer
from kvshm.transport.session import Refused, Session

DMA_GRACE_S = 2.0  # how long a dead server's DMA is assumed to be able to outlive it

_PROBE_BYTES = 4096
_probe_lock = threading.Lock()


class CudaIpcClient:
    def __init__(
        self, session: Session, memory: PagedMemory, register: Register, device: Device
    ) -> None:
        self._session = session
        with _probe_lock:
            export = ipc.export_memory(memory, device)
            session.call(replace(register, route="cuda_ipc", cuda=export), Done)
            self._probe(ipc.probe_memory(device), device)

    def copy(
        self, direction: Direction, lease: int, extents: bytes, block_ids: Sequence[Ints]
    ) -> None:
        try:
            self._session.call(Copy(lease, direction, [ids.tobytes() for ids in block_ids]), Done)
        except Refused:
            raise
        except Exception:
            # No answer: the server may yet write these blocks, however long it has been stopped.
            if direction is Direction.LOAD and not self._session.await_release(lease):
                time.sleep(DMA_GRACE_S)
            raise

    def _probe(self, probe: int, device: Device) -> None:
        """The server moves a pattern from the first half of the probe to the second."""
        pattern = secrets.token_bytes(_PROBE_BYTES)
        with _Scratch(device) as scratch:
            scratch.mapping.array[:] = memoryview(pattern)
            scratch.write(probe)
            self._session.call(Probe(), Done)
            scratch.read(probe + _PROBE_BYTES)
            if scratch.mapping.array.tobytes() != pattern:
                raise CudaError(
                    "the test copy came back changed; containers must share their IPC and PID "
                    "namespaces for CUDA IPC"
                )


class CudaIpcServer:
    def __init__(self, export: CudaExport, pinner: Pinner, on_close: contextlib.ExitStack) -> None:
        self.device = device_with(export.device_uuid)
        self._pinner, self._probe = pinner, export.probe
        bases = [
            on_close.enter_context(ipc.open_allocation(allocation, self.device))
            for allocation in export.allocations
        ]
        self.memory = ipc.import_memory(export, bases)
        self._copiers = {
            direction: on_close.enter_context(contextlib.closing(CudaCopier(self.device)))
            for direction in Direction
        }

    def probe(self) -> None:
        if self._probe.size_bytes < 2 * _PROBE_BYTES:
            raise Error("the test allocation is too small; use one kvshm release on both sides")
        with (
            ipc.open_allocation(self._probe, self.device) as probe,
            _Scratch(self.device) as scratch,
        ):
            scratch.read(probe)
            scratch.write(probe + _PROBE_BYTES)

    def copy(self, direction: Direction, l1: Pieces, block_ids: Sequence[Ints]) -> None:
        blocks = self.memory.pieces(block_ids)
        plan = plan_transfer(direction, blocks, self._pinner.prepare(l1, self.device))
        self._copiers[direction].copy(plan)


class _Scratch(contextlib.ExitStack):
    """A pinned page for the test copy, which takes the same calls as real copies do."""

    def __init__(self, device: Device) -> None:
        super().__init__()
        self.mapping = Mapping(_PROBE_BYTES)
        self._copier = self.enter_context(contextlib.closing(CudaCopier(device)))
        pinner = Pinner(self.mapping.address, _PROBE_BYTES, "the test page")
        self.callback(pinner.close)
        self._page = pinner.prepare(Pieces.single(self.mapping.address, _PROBE_BYTES), device)

    def read(self, address: int) -> None:
        self._copier.copy(pair(self._page, Pieces.single(address, _PROBE_BYTES)))

    def write(self, address: int) -> None:
        self._copier.copy(pair(Pieces.single(address, _PROBE_BYTES), self._page))
