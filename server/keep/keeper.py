"""Claims a kept pool's name, and adopts the pool, resizes it or begins anew.

The server may be killed between any two lines here, and the next one must still find right bytes or
none.
"""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from pathlib import Path

from kvshm.server.cache.cache import Cache
from kvshm.server.cache.index import Index
from kvshm.server.config import Config
from kvshm.server.keep import entry_records, lease_records, resizing
from kvshm.server.keep.annotation_records import AnnotationRecorder
from kvshm.server.keep.lease_records import InheritedLeases, LeaseRecorder
from kvshm.server.keep.recovery import Recovered
from kvshm.server.l1 import check_room, gib
from kvshm.server.optional.retentions import Retentions
from kvshm.server.sessions import Sessions
from kvshm.server.status.models import Models
from kvshm.shm_layout.errors import Error
from kvshm.shm_layout.kept import OwnedFiles
from kvshm.shm_layout.key import KeySegment
from kvshm.shm_layout.records import Unusable

log = logging.getLogger(__name__)


class Keeper:
    """Takes a kept pool through a server's start: `inspect`, `open_pool`, and then `adopt`.

    Only the last two change the pool, so whatever else can refuse the start goes before them.
    """

    _found: Recovered | Unusable
    _recovered: Recovered

    def __init__(self, config: Config) -> None:
        """Claim the name. From here on `config` is the one to use, as it knows the pool's size."""
        self._name = config.kept_name or ""
        with self._explained():
            self._files = OwnedFiles(self._name)
            self.config = dataclasses.replace(config, kept_bytes=self._files.size_bytes())

    def inspect(self, after_reclaim: bool) -> None:
        """Read the pool that is there, and raise unless the wanted size fits in its place."""
        with self._explained():
            check_room(self.config.pool_bytes, after_reclaim, self._files.taken_bytes())
            try:
                self._found = Recovered(self._files.open())
            except Unusable as reason:
                self._found = Unusable(*reason.args)  # without the frames, which hold its records

    def open_pool(self) -> Path:
        """Give the pool the wanted size, or replace it if it is unusable. Return its path."""
        found = self._found
        del self._found
        with self._explained():
            self._recovered = self._replaced(found) if isinstance(found, Unusable) else found
            lease_records.settle(self._recovered)
            if self._recovered.opened.size_bytes != self.config.pool_bytes:
                self._resize()
            self._unlink_unneeded_keys()
        return self._files.pool

    def adopt(
        self,
        key: KeySegment,
        cache: Cache,
        sessions: Sessions,
        models: Models,
        retentions: Retentions,
    ) -> InheritedLeases:
        """Fill the index from the records, and keep them from now on. Return the feature to plug
        in.
        """
        recovered, index = self._recovered, cache.index
        del self._recovered
        with self._explained():
            self._files.keep_key(key.epoch)
            for place in recovered.damaged_entries:
                recovered.opened.entries.erase(place)
            restored, orphans = entry_records.restore(index, recovered)
            inherited = InheritedLeases(self._files, recovered, index, restored)
            if not recovered.opened.ready_bytes:
                recovered.opened.leases.grow()  # while there is certainly room
        for orphan in orphans:
            index.drop(orphan)
        annotations = AnnotationRecorder(recovered.opened.entries)
        annotations.resume(recovered.annotations, index, models, retentions, self.config.chunk_size)
        sessions.recorder = LeaseRecorder(recovered.opened.leases, key.epoch, cache)
        inherited.tick()
        self._report(recovered, index, inherited.clients)
        return inherited

    def close(self) -> None:
        """Remove the files if the start failed before the pool had any pages."""
        if not self._files.taken_bytes() and self._files.is_own():
            self._files.discard()
            self._files.entries.unlink()

    def _replaced(self, reason: Unusable) -> Recovered:
        files, had_pages = self._files, self._files.taken_bytes() > 0
        if files.pool.exists():
            log.warning("unlinked the kept pool %r, as %s; starting empty", self._name, str(reason))
        files.discard()
        check_room(self.config.pool_bytes, after_reclaim=had_pages)  # clients may still map them
        files.create(self.config.pool_bytes)
        return Recovered(files.open())

    def _resize(self) -> None:
        opened, size_bytes = self._recovered.opened, self.config.pool_bytes
        had_chunks = len(self._recovered.stored)
        log.info(
            "resizing the kept pool %r from %s to %s",
            self._name,
            gib(opened.size_bytes),
            gib(size_bytes),
        )
        resizing.resize(self._files, self._recovered, size_bytes, self.config.retained_share)
        self._recovered = Recovered(opened)
        if dropped := had_chunks - len(self._recovered.stored):
            log.warning("dropped %d of its %d chunks, which no longer fit", dropped, had_chunks)

    def _unlink_unneeded_keys(self) -> None:
        """Free the key segments that no lease names, since the new one needs a page of /dev/shm."""
        recovered = self._recovered
        needed = {record.epoch for record in recovered.leases.values()}
        for epoch in recovered.opened.keys.keys() - needed:
            recovered.opened.keys.pop(epoch).close()
            self._files.key(epoch).unlink(missing_ok=True)

    def _report(self, recovered: Recovered, index: Index, clients: int) -> None:
        if not recovered.opened.ready_bytes:
            return log.info("L1 is kept as %r, and starts empty", self._name)
        chunks, used_bytes = index.whole_entries, index.arena.used_bytes
        log.info("adopted the kept pool %r: %d chunks, %s", self._name, chunks, gib(used_bytes))
        damaged = len(recovered.damaged_entries)
        if damaged:
            log.warning("%d of its records were damaged, and their chunks are lost", damaged)
        if clients:
            log.info("%d clients of earlier servers keep their space until they let go", clients)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Error(
                f"cannot use the kept pool {self._name!r} ({error}); run as the user who made it, "
                "with room in /dev/shm, or give --keep-l1 another name"
            ) from None
