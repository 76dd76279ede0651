"""A numbered feed of the entries that have left L1, for engines that tell routers. No I/O."""

import collections
import itertools
from collections.abc import Mapping

from kvshm.server.cache.cache import Cache, is_whole
from kvshm.server.cache.index import Entry, Listener
from kvshm.server.cache.keys import key_prefixes
from kvshm.server.feature import Feature, Handler
from kvshm.server.sessions import Sessions
from kvshm.server.tasks import Task
from kvshm.shm_layout.errors import Error
from kvshm.transport.protocol.messages import KEY_BYTES, MAX_FOLLOWED, Changes, Follow

MAX_REMOVALS = 1 << 15


class Removals(Feature, Listener):
    """Answers `Follow`. It remembers the keys of the latest removals, and counts them all."""

    def __init__(self, cache: Cache, sessions: Sessions) -> None:
        self._index, self._sessions = cache.index, sessions
        self._keys: collections.deque[bytes] = collections.deque(maxlen=MAX_REMOVALS)
        self._position = 0

    def handlers(self) -> Mapping[type, Handler]:
        return {Follow: self._on_follow}

    def removed(self, entry: Entry) -> None:
        if not entry.missing_shards:
            self._keys.append(entry.key)
            self._position += 1

    def changes(self, follow: Follow) -> Changes:
        """What has left since the follower's position, and which doubted chunks are there."""
        if self not in self._index.listeners:  # until someone follows, it costs nothing
            self._index.listeners.append(self)
        if sum(len(keys) for _, keys in follow.doubted) > MAX_FOLLOWED * KEY_BYTES:
            raise Error(f"ask about at most {MAX_FOLLOWED} chunks at a time")
        present = [
            entry.key
            for namespace, keys in follow.doubted
            for prefix in key_prefixes(namespace)[follow.group : follow.group + 1]
            for entry in self._index.entries.row(prefix, keys)
            if entry and not entry.missing_shards
        ]
        count = 0 if follow.position is None else self._position - follow.position
        if not 0 <= count <= len(self._keys):
            return Changes(self._position, None, present)
        newest = itertools.islice(reversed(self._keys), count)
        gone = [key for key in newest if not is_whole(self._index.entries.find(key))]
        return Changes(self._position, gone, present)

    def _on_follow(self, number: int, follow: Follow) -> Task:
        self._sessions.active(number)
        yield self.changes(follow)
