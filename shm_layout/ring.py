"""A ring with one producer and one consumer.

    64       96      4096
    | leases | ...   | slot 0 | slot 1 | slot 2 | slot 3 |

Two POSIX semaphores count the free and the filled slots, and order memory between the two sides.
Both sides know a transfer's length from the control channel, and each transfer starts in a fresh
slot, so nothing that a peer writes here is ever used as an offset. `leases` says whose bytes each
slot holds, so that two sides that have fallen out of step find out.
"""

import contextlib
import os

import posix_ipc

from kvshm.shm_layout import segment
from kvshm.shm_layout.errors import Error
from kvshm.shm_layout.mapping import Mapping

SLOTS = 4
SLOT_BYTES = 2 << 20
PAYLOAD_BYTES = SLOTS * SLOT_BYTES


class Ring:
    """One side's mapping of a ring, and its two semaphores."""

    def __init__(self, name: str, fd: int) -> None:
        self.name = name
        self.next_slot = 0
        self._mapping = Mapping(segment.HEADER_BYTES + PAYLOAD_BYTES, fd)
        self._mapping.fault_in(segment.HEADER_BYTES, PAYLOAD_BYTES)
        self.address = self._mapping.address + segment.HEADER_BYTES
        self.leases = self._mapping.array[segment.FIELDS_OFFSET :][: 8 * SLOTS].data.cast("Q")
        self.free = posix_ipc.Semaphore(f"{name}-free")
        self.filled = posix_ipc.Semaphore(f"{name}-filled")

    @classmethod
    def create(cls, name: str, epoch: int, gid: int | None = None) -> "Ring":
        fd = segment.create(name, segment.Kind.RING, epoch, PAYLOAD_BYTES, gid)
        try:
            segment.reserve(fd, 0, PAYLOAD_BYTES)
            for part, count in (("free", SLOTS), ("filled", 0)):
                posix_ipc.Semaphore(f"{name}-{part}", posix_ipc.O_CREX, 0o600, count).close()
                segment.share(segment.DIRECTORY / f"sem.{name}-{part}", gid)
            return cls(name, fd)
        except BaseException:
            _unlink(name)
            raise
        finally:
            os.close(fd)

    @classmethod
    def open(cls, name: str, epoch: int) -> "Ring":
        fd, payload_bytes = segment.open_checked(name, segment.Kind.RING, epoch)
        try:
            if payload_bytes != PAYLOAD_BYTES:
                raise Error(f"ring {name} has another size; use one kvshm release on both sides")
            return cls(name, fd)
        except posix_ipc.Error as error:
            raise Error(f"cannot open ring {name} ({error}); check that the server runs") from error
        finally:
            os.close(fd)

    def unlink(self) -> None:
        _unlink(self.name)

    def close(self) -> None:
        self.free.close()
        self.filled.close()


def _unlink(name: str) -> None:
    segment.unlink(name)
    for part in ("free", "filled"):
        with contextlib.suppress(posix_ipc.ExistentialError):
            posix_ipc.unlink_semaphore(f"{name}-{part}")
