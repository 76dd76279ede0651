"""What L2 needs of a place that keeps objects."""

import io
from collections.abc import Iterator, Sequence
from typing import Protocol

from kvshm.server.l2.objects import Bytes


class Backend(Protocol):
    """Where objects are kept. Its methods may block, and are called from several threads."""

    capacity_bytes: float

    def knows(self, name: str) -> bool:
        """Whether the object was there when last seen. Does no I/O."""

    def has(self, name: str) -> bool: ...

    def open(self, name: str) -> io.RawIOBase:
        """Raises FileNotFoundError for an object that is not there."""

    def write(self, name: str, content: Bytes) -> None:
        """The object appears whole or not at all."""

    def remove(self, name: str) -> None: ...

    def names(self) -> Iterator[str]:
        """List all that is there and is named like an object."""

    def remove_if_ours(self, name: str) -> bool:
        """Remove an object if its header is kvshm's. Unlike `remove`, this raises if it may not."""

    def refresh(self, names: Sequence[str]) -> None:
        """Count these as used. The last one given will be the last to go."""

    def explain(self, error: BaseException) -> str:
        """A failure's cause and remedy, fit for the log."""
