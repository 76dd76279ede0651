"""What the server keeps for one session: its leases, its end of the route, and its threads."""

import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from kvshm.server.cache import Lease
from kvshm.server.l1 import L1
from kvshm.shm_layout.errors import Error
from kvshm.transport.messages import Answer, Namespace, Register, Store
from kvshm.transport.plan import Direction
from kvshm.transport.routes.cuda_ipc import CudaIpcServer
from kvshm.transport.routes.ends import ServerEnd
from kvshm.transport.routes.ring import RingServer

MAX_CLIENTS = 1024
MAX_LEASES = 1024  # for each client
MAX_QUEUED = 16  # copies and farewells, for each client

Respond = Callable[[Answer], None]


@dataclass(slots=True)
class Held:
    lease: Lease
    since: float
    store: Store | None
    copying: bool = False
    copied: bool = False


class Client:
    def __init__(self, session: int, register: Register) -> None:
        self.session = session
        self.label, self.engine = register.label, register.engine
        self.route, self.rank = register.route, register.rank
        self.copies_here = register.route not in (None, "mapped")
        self.block_bytes = register.block_bytes
        self.held: dict[int, Held] = {}
        self.lookup_tokens = 0
        self.hit_tokens = 0
        self.end: ServerEnd | None = None
        self.on_close = contextlib.ExitStack()
        # A thread per direction and client: a load never queues behind a store or a stopped peer.
        self.lanes = {d: ThreadPoolExecutor(1, f"kvshm-{d}") for d in Direction}
        self.running_jobs = 0
        self.leaving = False
        self.farewells: list[Respond] = []

    def start_lanes(self) -> None:
        """Now, since an executor that fails to start its thread later still keeps the job."""
        try:
            for lane in self.lanes.values():
                lane.submit(int)
        except RuntimeError as error:
            raise Error(f"cannot start a thread ({error}); raise ulimit -u") from None

    def open_route(self, register: Register, epoch: int, gid: int | None, l1: L1) -> None:
        if register.route == "ring":
            self.end = RingServer(epoch, self.session, gid, self._give_up_if_leaving, self.on_close)
            return
        if not register.cuda:
            raise Error("a cuda_ipc registration needs its handles")
        end = CudaIpcServer(register.cuda, l1.pinner, self.on_close)
        if end.memory.block_bytes != self.block_bytes:
            raise Error("the regions do not add up to the registered block sizes")
        l1.start_pinning(end.device)
        self.end = end

    def check_fits(self, namespace: Namespace) -> None:
        """May this client lease entries of the namespace?"""
        expected = tuple(group.block_bytes[self.rank : self.rank + 1] for group in namespace.groups)
        if not self.route or expected != tuple((size,) for size in self.block_bytes):
            raise Error(
                f"rank {self.rank} registered blocks of {self.block_bytes} bytes, which is not "
                "the namespace's geometry; register the tensors that the namespace describes"
            )
        if len(self.held) >= MAX_LEASES:
            raise Error(f"this client holds {MAX_LEASES} leases, the limit; close some views")

    def idle_lease(self, number: int) -> Held:
        held = self.held.get(number)
        if not held or held.copying:
            raise Error(f"lease {number} is unknown or in the middle of a copy")
        return held

    def _give_up_if_leaving(self) -> None:
        if self.leaving:
            raise Error("the session has ended")
