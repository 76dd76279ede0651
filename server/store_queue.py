"""Gets each store its space in L1, without holding up the loop.

Most stores get their space at once. One has to wait if the pool is still being made ready, since
room that is about to come is better than evicting. And one that adds or evicts many entries takes
several turns of the loop. Meanwhile the later stores of its session wait behind it, because a store
may continue the prompt of the one before it. Other sessions do not wait.
"""

import collections

from kvshm.server.cache.cache import Cache, Lease, entry_bytes
from kvshm.server.l1 import L1
from kvshm.server.sessions import MAX_WAITING, ServerSession
from kvshm.server.tasks import Post, Resume, Steps, in_steps
from kvshm.shm_layout.errors import Error
from kvshm.transport.protocol.messages import Store


class StoreQueue:
    """Keeps each session's stores in order while they wait for their space."""

    def __init__(self, cache: Cache, l1: L1, post: Post) -> None:
        self._cache, self._l1, self._post = cache, l1, post
        # For each session that has a store under way: the stores that wait behind that one.
        self._behind: dict[int, collections.deque[Resume]] = {}
        self._awaiting_growth: list[Resume] = []

    def reserve(self, session: ServerSession, store: Store) -> Steps[Lease]:
        yield from self._take_turn(session.number)
        try:
            while self._should_await_growth(store):
                yield self._awaiting_growth.append
            session.check_may_lease(store.namespace)
            lease = yield from in_steps(self._cache.reserve(store, session.rank), self._post)
        finally:
            self._pass_turn(session.number)
        if not session.is_active:  # it left between two steps
            self._cache.release(lease)
        session.check()
        return lease

    def pool_grew(self) -> None:
        waiting, self._awaiting_growth = self._awaiting_growth, []
        for resume in waiting:
            resume()

    def _take_turn(self, number: int) -> Steps[None]:
        if number not in self._behind:
            self._behind[number] = collections.deque()
        elif len(self._behind[number]) < MAX_WAITING:
            yield self._behind[number].append
        else:
            raise Error(f"this client has {MAX_WAITING} stores waiting, the limit; let some finish")

    def _pass_turn(self, number: int) -> None:
        if self._behind[number]:
            # Not at once: the store whose turn ends must be granted first, as a ring needs.
            self._post(self._behind[number].popleft())
        else:
            del self._behind[number]

    def _should_await_growth(self, store: Store) -> bool:
        arena = self._cache.index.arena
        if arena.size_bytes >= self._l1.capacity_bytes:
            return False
        offers = zip(store.namespace.groups, store.chunks, strict=False)
        return sum(entry_bytes(group) * len(chunks) for group, chunks in offers) > arena.free_bytes
