"""What earlier servers left, read and checked before anything is done with it."""

from typing import Any, NamedTuple

import msgspec
import numpy as np

from kvshm.shm_layout import arena
from kvshm.shm_layout.kept import Hold, Opened, Settings, Stored
from kvshm.shm_layout.records import Records, Unusable
from kvshm.transport.plan import Ints


class Contents(NamedTuple):
    records: dict[int, Any]  # by place
    unreadable: list[int]


class Legacy:
    def __init__(self, opened: Opened) -> None:
        self.opened = opened
        self.entries = _read(opened.entries, Stored | Settings)
        self.holds = _read(opened.holds, Hold)
        self.stored = {at: it for at, it in self.entries.records.items() if type(it) is Stored}
        holds: list[Hold] = list(self.holds.records.values())
        if any(hold.epoch not in opened.keys for hold in holds) or (
            self.holds.unreadable and not opened.keys
        ):
            raise Unusable("a key is missing, without which nobody can tell who still uses it")
        starts, ends = runs([it.extents for it in self.stored.values()])
        _, held_ends = runs([hold.extents for hold in holds])
        if (
            max(ends.max(initial=0), held_ends.max(initial=0)) > opened.ready_bytes
            or (np.sort(starts)[1:] < np.sort(ends)[:-1]).any()
            or len({it.key for it in self.stored.values()}) < len(self.stored)
        ):
            raise Unusable("its records contradict each other")


def runs(extents: list[bytes]) -> tuple[Ints, Ints]:
    """The start and the end of every extent. A lease's are widened to the arena's alignment."""
    starts, sizes = np.frombuffer(b"".join(extents), "<i8").reshape(-1, 2).T
    return starts & -arena.ALIGNMENT_BYTES, -(-(starts + sizes) & -arena.ALIGNMENT_BYTES)


def packed(start: int, end: int) -> bytes:
    return arena.EXTENT.pack(start, end - start)


def _read(file: Records, kinds: Any) -> Contents:
    found, decode = file.scan(), msgspec.msgpack.Decoder(kinds).decode
    contents = Contents({}, found.damaged)
    for place, record in found.records.items():
        try:
            contents.records[place] = decode(record)
        except msgspec.DecodeError:  # a later release's
            contents.unreadable.append(place)
    return contents
