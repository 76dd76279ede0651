"""A kept pool's record of each whole entry.

A record is sealed before the entry's commit is answered, and erased before its space is used again.
"""

import functools
import logging

import numpy as np

from kvshm.server.cache.index import Entry, Index, Listener, Use
from kvshm.server.keep.recovery import Recovered
from kvshm.shm_layout.kept import EntryRecord, encode
from kvshm.shm_layout.records import Records

log = logging.getLogger(__name__)

_REPLAY_ENTRIES = 1024  # a policy may treat the entries of one use as one


class EntryRecorder(Listener):
    """Listens to the index, and keeps the records in step with it.

    Each use also stamps a record with a rising number, so the order of eviction survives even a
    kill.
    """

    def __init__(self, file: Records) -> None:
        self._file = file
        self._uses = 0

    def reserved(self, entries: list[Entry]) -> None:
        for entry in entries:
            if entry.key and not entry.record:
                stored = EntryRecord(
                    entry.key, entry.parent.key if entry.parent else b"", entry.extents
                )
                try:
                    entry.record, entry.seal = self._file.draft(encode(stored), entry.used_at)
                except OSError as error:
                    return _warn_once(error.strerror)

    def published(self, entry: Entry) -> None:
        if not entry.record:
            self.reserved([entry])
        if entry.record:
            self._file.words[entry.record], entry.seal = entry.seal, 0

    def used(self, entries: list[Entry], use: Use | None) -> None:
        words, now = self._file.words, self._uses
        for entry in entries:
            now += 1
            if entry.record:
                words[entry.record + 1] = now
            else:
                entry.used_at = now
        self._uses = now

    def removed(self, entry: Entry) -> None:
        if entry.record:
            self._file.erase(entry.record)
            entry.record = 0


def restore(index: Index, recovered: Recovered) -> tuple[list[Entry], list[Entry]]:
    """Put the recorded entries in the index, in their order of use, and record from here on.

    Returns them in the order of their records, and also those whose parent's record is lost.
    """
    file, records = recovered.opened.entries, recovered.stored
    entries, parent_keys, orphans = [], [], []
    while records:  # emptied on the way, so that the entries take the records' memory
        place, record = records.popitem()
        entry = Entry(record.key, record.extents, 1)
        entry.record = place
        entries.append(entry)
        parent_keys.append(record.parent_key)
    records.clear()  # a dict keeps its table until then
    entries.reverse()
    for entry in entries:
        index.entries.add(entry)
    for entry in entries:
        parent_key = parent_keys.pop()
        parent = index.entries.find(parent_key) if parent_key else None
        if parent:
            entry.hang_from(parent)
        elif parent_key:
            orphans.append(entry)
        index.fill(entry, 1)
    index.listeners.append(EntryRecorder(file))
    stamps = np.fromiter((file.words[entry.record + 1] for entry in entries), np.uint64)
    order = stamps.argsort()
    for start in range(0, len(order), _REPLAY_ENTRIES):
        index.use([entries[number] for number in order[start : start + _REPLAY_ENTRIES].tolist()])
    return entries, orphans


@functools.cache
def _warn_once(cause: str) -> None:
    log.warning("some new chunks will not outlive this server (%s); make room in /dev/shm", cause)
