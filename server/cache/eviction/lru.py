"""The default policy, which evicts the entry that was used longest ago."""

from collections.abc import Iterator

from kvshm.server.cache.index import Entry, Policy, Use


class Lru(Policy):
    """Keeps the order as a circular list through the entries' own `older` and `newer`.

    An ordered dict would be simpler, but one of millions stops the server whenever it grows.
    """

    def __init__(self) -> None:
        self._end = Entry(b"", b"", 0)  # between the newest and the oldest
        self._end.older = self._end.newer = self._end

    @property
    def order(self) -> Iterator[Entry]:
        """Least recently used first."""
        entry = self._end
        while (entry := entry.newer) is not self._end:
            yield entry

    def used(self, entries: list[Entry], use: Use | None) -> None:
        end = self._end
        for entry in entries:
            if entry.newer:
                entry.newer.older, entry.older.newer = entry.older, entry.newer
            entry.older, entry.newer = end.older, end
            end.older.newer = entry
            end.older = entry

    def removed(self, entry: Entry) -> None:
        if entry.newer:
            entry.newer.older, entry.older.newer = entry.older, entry.newer
            entry.older = entry.newer = None

    def victim(self) -> Entry | None:
        newest = self._end.older
        while newest is not self._end:
            oldest: Entry = self._end.newer
            if not oldest.leases and not oldest.first_child:
                return oldest
            self.used([oldest], None)  # in use, so recently used
            if oldest is newest:
                break
        return None
