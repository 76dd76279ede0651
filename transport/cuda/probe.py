"""The GPU routes' test copy, which takes the same calls as real copies do."""

import contextlib
import functools
import secrets
import threading
from collections.abc import Callable, Iterator

from kvshm.shm_layout.mapping import Mapping
from kvshm.transport.copy.plan import Direction, Pieces, Span, pair
from kvshm.transport.cuda.copier import CudaCopier
from kvshm.transport.cuda.driver import CudaError, Device, call
from kvshm.transport.cuda.pinning import Pinner

PROBE_BYTES = 4096

_lock = threading.Lock()


@functools.cache
def probe_memory(device: Device) -> int:
    """Return GPU memory for test copies, which must not touch KV that may be in use.

    It is never freed, since a stopped server may still have it open.
    """
    with device.current():
        return int(call("cuMemAlloc", 2 << 20))  # smaller ones would share their mapping


def echo(address: int, device: Device) -> None:
    """Move the first page at an address on the GPU to the second, by way of the host."""
    with _pinned_page(device) as (_, copy):
        copy(Direction.STORE, address)
        copy(Direction.LOAD, address + PROBE_BYTES)


def check_echo(echoer: Callable[[], object], device: Device, remedy: str) -> None:
    """Send a pattern through `echoer`, which must `echo` this process's probe memory."""
    pattern = secrets.token_bytes(PROBE_BYTES)
    with _lock, _pinned_page(device) as (page, copy):
        page.array[:] = memoryview(pattern)
        copy(Direction.LOAD, probe_memory(device))
        page.array[:] = 0
        echoer()
        copy(Direction.STORE, probe_memory(device) + PROBE_BYTES)
        if page.array.tobytes() != pattern:
            raise CudaError(f"the test copy came back changed; {remedy}")


@contextlib.contextmanager
def _pinned_page(device: Device) -> Iterator[tuple[Mapping, Callable[[Direction, int], None]]]:
    def copy(direction: Direction, address: int) -> None:
        ends = (Pieces.single(at, PROBE_BYTES) for at in (address, page.address))
        copier(pair(*ends).toward(direction))()

    page = Mapping(PROBE_BYTES)
    pinner = Pinner(Span(page.address, PROBE_BYTES, PROBE_BYTES), "the test page")
    with (
        device.current(),
        contextlib.closing(CudaCopier(device)) as copier,
        contextlib.closing(pinner),
    ):
        pinner.pin(0, device)
        yield page, copy
