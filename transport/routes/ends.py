"""What the two ends of a route offer. Each copies for two threads, one per direction."""

from collections.abc import Sequence
from typing import Protocol

from kvshm.transport.plan import Direction, Ints, Pieces


class ClientEnd(Protocol):
    """Made from a fresh session, which it registers and tests, and which then owns it."""

    def copy(
        self, direction: Direction, lease: int, extents: bytes, block_ids: Sequence[Ints]
    ) -> None:
        """Move a lease's bytes. Nothing writes to the blocks once this has returned or raised.

        A load's lease ends here if all goes well; a store's waits for its commit.
        """


class ServerEnd(Protocol):
    def probe(self) -> None: ...

    def copy(self, direction: Direction, l1: Pieces, block_ids: Sequence[Ints]) -> None:
        """Nothing touches `l1` once this has returned or raised."""
