"""What earlier servers left, read and checked before anything is done with it."""

from typing import Any

import msgspec
import numpy as np

from kvshm.shm_layout import arena
from kvshm.shm_layout.kept import Annotation, EntryRecord, LeaseRecord, Opened
from kvshm.shm_layout.records import Records, Unusable
from kvshm.transport.copy.plan import Ints


class Recovered:
    """The records of a kept pool, each by its place in its file.

    To make one raises `Unusable` if they cannot be trusted, as where two entries claim the same
    bytes.
    """

    def __init__(self, opened: Opened) -> None:
        self.opened = opened
        records, self.damaged_entries = _read(opened.entries, EntryRecord | Annotation)
        annotations = [
            place for place, record in records.items() if type(record) is not EntryRecord
        ]
        self.annotations: dict[int, Annotation] = {
            place: records.pop(place) for place in annotations
        }
        self.stored: dict[int, EntryRecord] = records
        self.leases: dict[int, LeaseRecord]
        self.leases, self.damaged_leases = _read(opened.leases, LeaseRecord)
        epochs = {record.epoch for record in self.leases.values()}
        if not epochs <= opened.keys.keys() or (self.damaged_leases and not opened.keys):
            raise Unusable("a key is missing, without which nobody can tell who still uses it")

        # Every extent of every entry, in the pool's order, and which of `stored` it belongs to.
        extents = [it.extents for it in self.stored.values()]
        starts, ends = runs(extents)
        counts = np.fromiter(map(len, extents), int) // arena.EXTENT.size
        order = starts.argsort()
        self.starts, self.ends = starts[order], ends[order]
        self.owners = np.arange(len(extents)).repeat(counts)[order]
        if (
            ends.max(initial=0) > opened.ready_bytes
            or self.leased_runs()[1].max(initial=0) > opened.leasable_bytes
            or (self.starts[1:] < self.ends[:-1]).any()
            or len({it.key for it in self.stored.values()}) < len(self.stored)
        ):
            raise Unusable("its records contradict each other")

    def leased_runs(self) -> tuple[Ints, Ints]:
        return runs([record.extents for record in self.leases.values()])


def runs(extents: list[bytes]) -> tuple[Ints, Ints]:
    """The start and the end of every extent. A lease's are widened to the arena's alignment."""
    starts, sizes = np.frombuffer(b"".join(extents), "<i8").reshape(-1, 2).T
    unit = arena.ALIGNMENT_BYTES
    return starts // unit * unit, (starts + sizes + unit - 1) // unit * unit


def gaps(starts: Ints, ends: Ints, low: int, high: int) -> tuple[Ints, Ints]:
    """The starts and ends of what some runs leave free from `low` to `high`. They may overlap."""
    order = starts.argsort()
    gap_starts = np.maximum.accumulate(np.append(low, ends[order]))
    gap_ends = np.append(starts[order], high).clip(max=high)
    is_gap = gap_starts < gap_ends
    return gap_starts[is_gap], gap_ends[is_gap]


def _read(file: Records, kinds: Any) -> tuple[dict[int, Any], list[int]]:
    """The file's records by place, and the places of those that are damaged or unknown."""
    decode = msgspec.msgpack.Decoder(kinds).decode
    records: dict[int, Any]
    records, damaged = file.scan()
    unknown = []
    for place, record in records.items():
        try:
            records[place] = decode(record)  # in place, or a large pool's would be there twice
        except msgspec.DecodeError:  # a later release's
            unknown.append(place)
    for place in unknown:
        del records[place]
    damaged += unknown
    return records, damaged
