"""LMCache's server with a client of its own, kept warm and clear of its eviction."""

from benchmarks.support.remote import Remote
from benchmarks.support.servers import LMCACHE_PYTHON, LMCacheServer

_MAX_FILL = 0.75  # at 0.8 it starts to evict, and to drop stores


class Peer:
    def __init__(self, stack, geometry, max_tokens):
        self._token_bytes = geometry.token_bytes
        pool_bytes = max(1 << 30, 2 * max_tokens * geometry.token_bytes)
        self.server = stack.enter_context(LMCacheServer(pool_bytes))
        self.client = stack.enter_context(
            Remote(
                "benchmarks.support.lmcache_carrier:LMCache",
                *(geometry, max_tokens, self.server.url, self.server.pid),
                python=LMCACHE_PYTHON,
            )
        )
        self._used_bytes = 0

    def warm(self, tokens):
        """Touch all the pages that later stores can get: its allocator takes the lowest first."""
        for _ in range(int(_MAX_FILL * self.server.pool_bytes / (tokens * self._token_bytes))):
            self.round_trip(tokens)
        self._clear()

    def round_trip(self, tokens):
        size_bytes = tokens * self._token_bytes
        if self._used_bytes + size_bytes > _MAX_FILL * self.server.pool_bytes:
            self._clear()
        self._used_bytes += size_bytes
        return self.client.call("round_trip", tokens)

    def _clear(self):
        self.server.clear()
        self._used_bytes = 0
