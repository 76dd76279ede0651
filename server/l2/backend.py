"""What L2 needs of a place that keeps objects. tests/l2/test_contract.py checks each for it."""

import io
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from kvshm.server.l2.objects import Bytes


class BackendError(Exception):
    """Any failure of a back end. Its text has the cause and the remedy, and no secret."""


class NoSuchObject(Exception):
    """The object is not there, or went while it was read. That is a miss, and no failure."""


class Backend(Protocol):
    """Where objects are kept. Other servers may write and remove them at any time.

    The methods are called from several threads. All but `knows` may block, and all but `knows` and
    `discard` may raise `BackendError`.
    """

    location: str  # for the log and the status, so without credentials
    capacity_bytes: float  # within which it keeps by evicting; infinite if that is not its job

    @property
    def used_bytes(self) -> int | None:
        """The size of all objects, if it keeps count."""

    def knows(self, name: str) -> bool:
        """Whether the object was there when last seen. Does no I/O."""

    def has(self, name: str) -> bool: ...

    def open(self, name: str) -> AbstractContextManager[io.RawIOBase]:
        """Opening or reading may raise `NoSuchObject`. A read returns as soon as it has bytes."""

    def write(self, name: str, content: Bytes) -> None:
        """The object appears whole or not at all."""

    def discard(self, name: str) -> None:
        """Make way for another write of a damaged object, as far as this server may."""

    def names(self) -> Iterator[str]:
        """List all that is there and is named like an object."""

    def remove_if_ours(self, name: str) -> bool:
        """Remove an object unless somebody else's program wrote it. Return whether it did."""

    def refresh(self, names: Sequence[str]) -> None:
        """Count these as used. Where the order counts, the last one will be the last to go."""


def explain(error: BaseException) -> str:
    """Word a failure for the log. The text of an unforeseen one might hold a secret."""
    if isinstance(error, BackendError):
        return str(error)
    return f"kvshm itself failed with {type(error).__name__}; please report that"
