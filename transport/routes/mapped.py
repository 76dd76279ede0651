"""`mapped`: the client maps L1 and copies straight to or from leased space. The server idles."""

import threading
import time
from collections.abc import Sequence

from msgspec.structs import replace

from kvshm.shm_layout.pool import SLICE_BYTES, Pool
from kvshm.transport import host_copy
from kvshm.transport.messages import Done, Register, Release
from kvshm.transport.paged import PagedMemory
from kvshm.transport.plan import Direction, Ints, Pieces, plan_transfer
from kvshm.transport.session import TICK_S, Session


class MappedClient:
    def __init__(self, session: Session, memory: PagedMemory, register: Register) -> None:
        self._session, self._memory = session, memory
        self.pool = Pool.open(session.epoch)  # reading its header is the test
        session.call(replace(register, route="mapped"), Done)
        threading.Thread(target=self._fault_in, name="kvshm-fault-in", daemon=True).start()

    def copy(
        self, direction: Direction, lease: int, extents: bytes, block_ids: Sequence[Ints]
    ) -> None:
        l1 = Pieces.from_extents(extents, self.pool.address, self.pool.ready_bytes)
        host_copy.copy(plan_transfer(direction, self._memory.pieces(block_ids), l1))
        if direction is Direction.LOAD:
            self._session.call(Release(lease, used=True), Done)

    def _fault_in(self) -> None:
        """Follow the server through the pool: a copy that takes page faults is far slower."""
        done_bytes = 0
        while done_bytes < self.pool.size_bytes and not self._session.ended:
            if size_bytes := min(SLICE_BYTES, self.pool.ready_bytes - done_bytes):
                self.pool.fault_in(done_bytes, size_bytes)
                done_bytes += size_bytes
            else:
                time.sleep(TICK_S)
