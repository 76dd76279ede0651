"""What the back ends across a network have in common."""

import io
import threading
import time
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any, Generic, TypeVar

import numpy as np

REMEMBER_COUNT = 1 << 16
_REMEMBER_S = 600  # after which the store may have removed an object

T = TypeVar("T")


class Seen(Generic[T]):
    """The objects that were there lately, each with a note. It saves requests."""

    def __init__(self) -> None:
        self._notes: OrderedDict[str, tuple[T, float]] = OrderedDict()  # and until when
        self._lock = threading.Lock()

    def get(self, name: str) -> T | None:
        note, until = self._notes.get(name, (None, 0.0))
        return note if time.monotonic() < until else None

    def remember(self, name: str, note: T) -> None:
        with self._lock:
            self._notes[name] = note, time.monotonic() + _REMEMBER_S
            self._notes.move_to_end(name)
            if len(self._notes) > REMEMBER_COUNT:
                self._notes.popitem(last=False)

    def forget(self, name: str) -> None:
        with self._lock:
            self._notes.pop(name, None)


class Download(io.RawIOBase):
    """A file over buffers that arrive one after another. It copies them without the GIL."""

    def __init__(self, buffers: Iterable[Any]) -> None:
        self._buffers = (np.frombuffer(buffer, np.uint8) for buffer in buffers if len(buffer))
        self._rest = np.empty(0, np.uint8)

    def readinto(self, buffer: Any) -> int:
        if not len(self._rest):
            self._rest = next(self._buffers, self._rest)
        part, self._rest = self._rest[: len(buffer)], self._rest[len(buffer) :]
        np.frombuffer(buffer, np.uint8)[: len(part)] = part
        return len(part)
