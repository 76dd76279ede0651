"""A record for each whole entry: written before its commit is answered, erased before its reuse."""

import functools
import logging

import msgspec

from kvshm.server.index import Entry, Index, Listener, Use
from kvshm.shm_layout.kept import Stored
from kvshm.shm_layout.records import Records

log = logging.getLogger(__name__)

_REPLAY_ENTRIES = 1024  # a policy may treat the entries of one use as one

encode = msgspec.msgpack.Encoder().encode


class Recorder(Listener):
    """A record's stamp counts the uses, so their order needs no saving at a stop."""

    def __init__(self, file: Records) -> None:
        self._file = file
        self._uses = 0

    def published(self, entry: Entry) -> None:
        parent, file = entry.parent, self._file
        try:
            place = file.write(
                encode(Stored(entry.key, parent.key if parent else b"", entry.extents))
            )
        except OSError as error:
            return _warn_once(error.strerror)
        entry.record, file.words[place + 1] = place, entry.used_at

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


def restore(index: Index, file: Records, stored: dict[int, Stored]) -> list[Entry]:
    """Publish the entries anew, and record from here on. Returns those whose parent is lost."""
    entries, orphans, words = {}, [], file.words
    for place in sorted(stored, key=lambda place: words[place + 1]):
        record = stored[place]
        entry = entries[record.key] = Entry(record.key, record.extents, ranks=1)
        entry.record = place
    for entry in (in_order := list(entries.values())):
        index.entries.add(entry)
        if parent := entries.get(parent_key := stored[entry.record].parent_key):
            entry.hang_from(parent)
        elif parent_key:
            orphans.append(entry)
        index.fill(entry, ranks=1)
    index.listeners.append(Recorder(file))
    for start in range(0, len(entries), _REPLAY_ENTRIES):
        index.use(in_order[start : start + _REPLAY_ENTRIES])
    return orphans


@functools.cache
def _warn_once(cause: str) -> None:
    log.warning("some new chunks will not outlive this server (%s); make room in /dev/shm", cause)
