"""Keeps space that another process may touch out of use, whichever server lent it.

A lease is recorded before the reply that grants it, and erased when it ends. A server that finds an
earlier one's record leases what that covers, until the lock of the client's session has gone. Where
the pool has shrunk, such a lease may lie past its end, and then keeps those pages from being freed.
"""

import logging
import math
import time
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kvshm.server.cache.cache import Cache, Lease
from kvshm.server.cache.index import Entry, Index
from kvshm.server.feature import Feature
from kvshm.server.keep.recovery import Recovered, gaps, runs
from kvshm.shm_layout import arena
from kvshm.shm_layout.errors import Error
from kvshm.shm_layout.kept import EVERY_SESSION, LeaseRecord, OwnedFiles, encode
from kvshm.shm_layout.key import KeySegment
from kvshm.shm_layout.records import Records
from kvshm.transport.copy.plan import Direction
from kvshm.transport.lane import start_thread
from kvshm.transport.protocol.leasing import DMA_GRACE_S

log = logging.getLogger(__name__)


class LeaseRecorder:
    """Writes down the leases that this server grants."""

    def __init__(self, file: Records, epoch: int, cache: Cache) -> None:
        self._file, self._epoch, self._cache = file, epoch, cache

    def erase(self, record: int) -> None:
        self._file.erase(record)

    def record(self, session: int, lease: Lease, has_dma: bool) -> int:
        """Return the record's place. If there is no room for it, release the lease and raise."""
        dma = has_dma and lease.direction is Direction.STORE
        try:
            return self._file.write(encode(LeaseRecord(self._epoch, session, dma, lease.extents)))
        except OSError as error:
            self._cache.release(lease)
            raise Error(
                f"the kept pool cannot record a lease ({error.strerror}); make room in /dev/shm"
            ) from None


def settle(recovered: Recovered) -> None:
    """Make the records of earlier servers' leases say what must still be honoured."""
    opened = recovered.opened
    if recovered.damaged_leases:
        _lease_everything(recovered)
    for place, record in list(recovered.leases.items()):
        if not (record.dma or _is_alive(opened.keys[record.epoch], record.session)):
            opened.leases.erase(place)
            del recovered.leases[place]


def _lease_everything(recovered: Recovered) -> None:
    """Lease the whole pool to all old sessions, as a damaged record could have been any lease.

    The new records are written before the damaged ones are erased.
    """
    log.warning(
        "a record of who uses the kept pool is damaged, so none of its space is reused until "
        "every client of the earlier servers has let go; resume or kill any that is stopped"
    )
    opened = recovered.opened
    for epoch in opened.keys:
        everything = arena.EXTENT.pack(0, opened.leasable_bytes)
        record = LeaseRecord(epoch, EVERY_SESSION, True, everything)
        recovered.leases[opened.leases.write(encode(record))] = record
    for place in recovered.damaged_leases:
        opened.leases.erase(place)


def _is_alive(key: KeySegment, session: int) -> bool:
    return key.has_sessions() if session == EVERY_SESSION else key.is_alive(session)


def _free_pages(files: OwnedFiles, starts: list[int], ends: list[int]) -> None:
    try:
        files.free_pages(starts, ends)
    except OSError as error:
        log.warning(
            "the kept pool has shrunk, but still takes its old memory (%s); to get that back, "
            "free the pool as `kvshm doctor` says",
            error.strerror,
        )


class _Borrower(NamedTuple):
    """A session of an earlier server, and whether DMA may write to what it has leased."""

    epoch: int
    session: int
    dma: bool


@dataclass
class _Space:
    """All that one borrower has leased, and the places of the records that say so."""

    places: list[int] = field(default_factory=list)
    extents: list[bytes] = field(default_factory=list)
    leased: list[Entry] = field(default_factory=list)
    dead_since: float = math.inf


class InheritedLeases(Feature):
    """The leases that earlier servers granted. Each ends when its client has let go or died."""

    def __init__(
        self, files: OwnedFiles, recovered: Recovered, index: Index, entries: list[Entry]
    ) -> None:
        """`entries` are the index's, in the order of their records."""
        self._files, self._opened, self._index = files, recovered.opened, index
        self._file, self._keys = recovered.opened.leases, recovered.opened.keys
        self._spaces: dict[_Borrower, _Space] = {}
        for place, record in recovered.leases.items():
            space = self._spaces.setdefault(
                _Borrower(record.epoch, record.session, record.dma), _Space()
            )
            space.places.append(place)
            space.extents.append(record.extents)
        self._share_out(recovered, entries)
        self._free_tail()

    @property
    def clients(self) -> int:
        return len({(borrower.epoch, borrower.session) for borrower in self._spaces})

    def tick(self) -> None:
        now, borrowers = time.monotonic(), len(self._spaces)
        for borrower, space in list(self._spaces.items()):
            if _is_alive(self._keys[borrower.epoch], borrower.session):
                continue
            space.dead_since = min(space.dead_since, now)
            if now >= space.dead_since + (DMA_GRACE_S if borrower.dma else 0):
                for place in self._spaces.pop(borrower).places:
                    self._file.erase(place)
                for entry in space.leased:
                    self._index.unlease(entry)
        if len(self._spaces) < borrowers:
            self._free_tail()
        for epoch in self._keys.keys() - {borrower.epoch for borrower in self._spaces}:
            self._keys.pop(epoch).close()
            self._files.key(epoch).unlink(missing_ok=True)

    def _free_tail(self) -> None:
        """Free the pages past the end of a pool that has shrunk, but for the leased ones."""
        leased = runs([it for space in self._spaces.values() for it in space.extents])
        starts, ends = gaps(*leased, self._opened.size_bytes, self._opened.file_bytes)
        if len(starts):
            # It can take seconds. Nothing in the tail is ever lent again while this process lives.
            start_thread("free", _free_pages, self._files, starts.tolist(), ends.tolist())

    def _share_out(self, recovered: Recovered, entries: list[Entry]) -> None:
        """Lease what the old leases cover, and give the arena what belongs to nobody.

        The pool is cut at the start and the end of every entry's and every lease's extents. Each
        part then lies wholly inside or outside of any of them.
        """
        pool, ready_bytes = self._index.arena, recovered.opened.ready_bytes
        leased = np.minimum(recovered.leased_runs(), ready_bytes)
        edges = np.sort(
            np.concatenate([[0, ready_bytes], recovered.starts, recovered.ends, *leased])
        )
        edges = edges[np.diff(edges, prepend=-1) > 0]
        extent_of = recovered.ends.searchsorted(edges[:-1], "right")  # if it is in one at all
        is_unowned = recovered.starts.searchsorted(edges[:-1], "right") == extent_of
        parts = np.stack([edges[:-1], np.diff(edges)], 1).astype("<i8")
        # An entry without a key is a removed one, whose bytes go with its last lease.
        strays: dict[int, Entry] = {}
        for space in self._spaces.values():
            inside = np.minimum(runs(space.extents), ready_bytes)
            firsts, lasts = edges.searchsorted(inside).tolist()
            for part in set().union(*map(range, firsts, lasts)):
                if is_unowned[part]:
                    entry = strays.setdefault(part, Entry(b"", parts[part].tobytes(), 0))
                else:
                    entry = entries[recovered.owners[extent_of[part]]]
                self._index.lease(entry)
                space.leased.append(entry)
        is_unowned[list(strays)] = False
        pool.size_bytes = ready_bytes
        for extent in parts[is_unowned]:
            pool.free(extent.tobytes())
