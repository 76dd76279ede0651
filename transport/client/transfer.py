"""One store or one load, from the call that asks for it until its blocks are free again.

QUEUED -> ASKED -> COPYING -> CLOSING -> DONE
"""

import enum
import math
from collections.abc import Sequence

from kvshm.shm_layout.errors import Error
from kvshm.transport.client.future import LockFreeFuture
from kvshm.transport.copy.plan import Direction, Ints
from kvshm.transport.lane import Lane
from kvshm.transport.protocol import messages as m


class Phase(enum.Enum):
    QUEUED = enum.auto()  # the server has not heard of it
    ASKED = enum.auto()  # it waits for a grant, which comes after the copy if the server makes that
    COPYING = enum.auto()  # one of this client's lanes has it
    CLOSING = enum.auto()  # it waits for the answer to its commit or its release
    DONE = enum.auto()


class Headless(Error):
    """A store wrote nothing, as the server lacks the chunks before those that it offered."""


class Transfer(LockFreeFuture[int]):
    """The future of a number of tokens. Until it is done, its blocks belong to kvshm.

    `block_ids` lists, for each group, the blocks of each chunk in the request. A load with `whole`
    brings all of its keys or else fails.
    """

    # Only its connection writes these four.
    phase = Phase.QUEUED
    grant: m.Reserved | m.Found  # the space that the server has leased for it
    outcome: int | Error = 0  # what it will resolve to if nothing else goes wrong
    deadline = math.inf  # on the connection's clock

    def __init__(
        self,
        request: m.Store | m.Retrieve,
        block_ids: Sequence[Ints],
        whole: bool = False,
        callback_lane: Lane | None = None,
    ) -> None:
        super().__init__(callback_lane)
        self.request, self.block_ids, self.whole = request, block_ids, whole
        self.direction = Direction.STORE if isinstance(request, m.Store) else Direction.LOAD
        groups = zip(request.namespace.groups, block_ids, strict=False)
        self.size_bytes = sum(len(ids) * sum(group.block_bytes) for group, ids in groups)
        self.abandoned = False

    def abandon(self) -> None:
        """Give it up, from any thread. A transfer that is still queued ends at once, as cancelled.

        A store is then committed only if its copy had ended before this call, so its blocks may be
        reused at once. A load's may not until it is done. Where this process does the writing, that
        takes under a second, whatever the server does.
        """
        self.abandoned = True
        self.cancel()
