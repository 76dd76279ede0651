"""A kept pool's records of the chunk size, the models' labels and the retentions."""

import contextlib
import logging
import time
from collections.abc import Hashable, Iterable

from kvshm.server.cache.index import Entry, Index
from kvshm.server.optional.retentions import Retentions
from kvshm.server.status.models import Models
from kvshm.shm_layout.kept import Annotation, LabelRecord, RetentionRecord, SettingsRecord, encode
from kvshm.shm_layout.records import Records
from kvshm.transport.protocol.messages import MAX_RETAIN_S

log = logging.getLogger(__name__)


class AnnotationRecorder:
    """Keeps one record for each label and each retention, and replaces it when that changes."""

    def __init__(self, file: Records) -> None:
        self._file = file
        self._places: dict[Hashable, int] = {}  # by subject

    def resume(
        self,
        found: dict[int, Annotation],
        index: Index,
        models: Models,
        retentions: Retentions,
        chunk_tokens: int,
    ) -> None:
        """Restore what earlier servers recorded. Each that still counts is thereby written anew."""
        models.on_label = self._labelled
        retentions.on_change = self._retained
        entries, now = index.entries, time.time()
        for place, annotation in found.items():
            match annotation:
                case LabelRecord(namespace, label):
                    models.name(namespace, label)
                case RetentionRecord(name, ends_at, keys) if ends_at > now:
                    present = _with_ancestors(filter(None, map(entries.find, keys)))
                    retentions.retain(present, min(ends_at - now, MAX_RETAIN_S), name)
                case SettingsRecord(earlier) if earlier != chunk_tokens:
                    log.warning(
                        "the kept pool was filled with --chunk-size %d; chunks of another size "
                        "are not hit, and go as room is needed",
                        earlier,
                    )
            self._file.erase(place)
        self._replace(SettingsRecord, SettingsRecord(chunk_tokens))

    def _labelled(self, namespace: bytes, label: str | None) -> None:
        self._replace(namespace, None if label is None else LabelRecord(namespace, label))

    def _retained(self, name: str, seconds: float, entries: list[Entry]) -> None:
        keys = [entry.key for entry in _landmarks(entries)]
        self._replace(
            name, RetentionRecord(name, time.time() + seconds, keys) if seconds > 0 else None
        )

    def _replace(self, subject: Hashable, annotation: Annotation | None) -> None:
        place = self._places.pop(subject, 0)
        if place:
            self._file.erase(place)
        if annotation:
            with contextlib.suppress(OSError):  # the entries' records will say that room is short
                self._places[subject] = self._file.write(encode(annotation))


def _landmarks(entries: list[Entry]) -> list[Entry]:
    """The few of a retention's entries, given tails first, from which the rest can be found.

    A leaf stands for all of its ancestors. But it may be evicted, so the 1st, 2nd, 4th, 8th and so
    on from the tail are named too. To name all would take room by the square of a prompt's length,
    as each turn of a conversation is retained.
    """
    parents = {entry.parent for entry in entries}
    return [
        entry
        for number, entry in enumerate(entries, 1)
        if entry not in parents or number.bit_count() == 1
    ]


def _with_ancestors(landmarks: Iterable[Entry]) -> list[Entry]:
    """All the entries that `landmarks` stand for, tails first."""
    heads_first: dict[Entry, None] = {}
    for landmark in reversed(list(landmarks)):
        chain = []
        entry: Entry | None = landmark
        while entry and entry not in heads_first:
            chain.append(entry)
            entry = entry.parent
        heads_first.update(dict.fromkeys(reversed(chain)))
    return list(reversed(heads_first))
