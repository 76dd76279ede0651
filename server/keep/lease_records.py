"""Space that another process may touch stays out of use, whichever server lent it.

A lease's hold is recorded before the reply that grants it, and erased when the lease ends. A server
that finds one leases what it covers, until the lock of the hold's session has gone.
"""

import logging
import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kvshm.server.cache.cache import Cache, Lease
from kvshm.server.cache.index import Entry, Index
from kvshm.server.keep.recovery import Legacy, runs
from kvshm.shm_layout import arena
from kvshm.shm_layout.errors import Error
from kvshm.shm_layout.kept import EVERY_SESSION, Files, Hold, encode
from kvshm.shm_layout.records import Records
from kvshm.transport.copy.plan import Direction
from kvshm.transport.protocol.leasing import DMA_GRACE_S

log = logging.getLogger(__name__)


class Holds:
    """This server's own."""

    def __init__(self, file: Records, epoch: int, cache: Cache) -> None:
        self._file, self._epoch, self._cache = file, epoch, cache
        self.erase = file.erase

    def record(self, session: int, lease: Lease, has_dma: bool) -> int:
        """A lease that cannot be recorded ends here."""
        dma = has_dma and lease.direction is Direction.STORE
        try:
            return self._file.write(encode(Hold(self._epoch, session, dma, lease.extents)))
        except OSError as error:
            self._cache.release(lease)
            raise Error(
                f"the kept pool cannot record a lease ({error.strerror}); make room in /dev/shm"
            ) from None


class _Holder(NamedTuple):
    epoch: int
    session: int
    dma: bool


@dataclass
class _Space:
    places: list[int] = field(default_factory=list)
    extents: list[bytes] = field(default_factory=list)
    leased: list[Entry] = field(default_factory=list)
    dead_since: float = math.inf


class OldHolds:
    """Those of earlier servers' clients."""

    def __init__(self, files: Files, legacy: Legacy, index: Index, entries: list[Entry]) -> None:
        """`entries` are the index's, in the order of their records."""
        self._files, self._index = files, index
        self._file, self._keys = legacy.opened.holds, legacy.opened.keys
        self._spaces: dict[_Holder, _Space] = {}
        if legacy.damaged_holds:
            self._hold_everything(legacy)
        for place, hold in legacy.holds.items():
            space = self._spaces.setdefault(_Holder(hold.epoch, hold.session, hold.dma), _Space())
            space.places.append(place)
            space.extents.append(hold.extents)
        self._share_out(legacy, entries)

    @property
    def clients(self) -> int:
        return len({holder[:2] for holder in self._spaces})

    def tick(self, now: float) -> None:
        for holder, space in list(self._spaces.items()):
            key, session = self._keys[holder.epoch], holder.session
            if key.has_sessions() if session == EVERY_SESSION else key.is_alive(session):
                continue
            space.dead_since = min(space.dead_since, now)
            if now >= space.dead_since + DMA_GRACE_S * holder.dma:
                for place in self._spaces.pop(holder).places:
                    self._file.erase(place)
                for entry in space.leased:
                    self._index.unlease(entry)
        for epoch in self._keys.keys() - {holder.epoch for holder in self._spaces}:
            self._keys.pop(epoch).close()
            self._files.key(epoch).unlink(missing_ok=True)

    def _hold_everything(self, legacy: Legacy) -> None:
        """A damaged hold may be anyone's, on anything. That is recorded before it is erased."""
        log.warning(
            "a record of who uses the kept pool is damaged, so none of its space is reused until "
            "every client of the earlier servers has let go; resume or kill any that is stopped"
        )
        for epoch in self._keys:
            hold = Hold(epoch, EVERY_SESSION, True, arena.EXTENT.pack(0, legacy.opened.ready_bytes))
            legacy.holds[self._file.write(encode(hold))] = hold
        for place in legacy.damaged_holds:
            self._file.erase(place)

    def _share_out(self, legacy: Legacy, entries: list[Entry]) -> None:
        """Cut the pool at every edge. A part is an entry's, or else held, or else free."""
        pool, ready_bytes = self._index.arena, legacy.opened.ready_bytes
        held = runs([hold.extents for hold in legacy.holds.values()])
        edges = np.sort(np.concatenate([[0, ready_bytes], legacy.starts, legacy.ends, *held]))
        edges = edges[np.diff(edges, prepend=-1) > 0]
        extent_of = legacy.ends.searchsorted(edges[:-1], "right")  # if it is in one at all
        is_unowned = legacy.starts.searchsorted(edges[:-1], "right") == extent_of
        parts = np.stack([edges[:-1], np.diff(edges)], 1).astype("<i8")
        # An entry without a key is a removed one, whose bytes go with its last lease.
        strays: dict[int, Entry] = {}
        for space in self._spaces.values():
            firsts, lasts = (edges.searchsorted(it).tolist() for it in runs(space.extents))
            for part in set().union(*map(range, firsts, lasts)):
                if is_unowned[part]:
                    entry = strays.setdefault(part, Entry(b"", parts[part].tobytes(), 0))
                else:
                    entry = entries[legacy.owners[extent_of[part]]]
                self._index.lease(entry)
                space.leased.append(entry)
        is_unowned[list(strays)] = False
        pool.size_bytes = ready_bytes
        for extent in parts[is_unowned]:
            pool.free(extent.tobytes())
