"""Places past which the KV in vLLM's own cache may not be what its hashes say.

That cache hands such blocks to later requests, which must not store them. Hashes are chained, so
the first doubtful one stands for all that follow it.
"""

from collections import OrderedDict
from typing import Any

_MAX_HASHES = 1 << 16


class Doubts:
    def __init__(self, hash_tokens: int) -> None:
        self._hash_tokens = hash_tokens
        self._unhashed: dict[Any, int] = {}  # by request: the number of its first doubtful hash
        self._hashes: OrderedDict[bytes, None] = OrderedDict()

    def add(self, request: Any, from_token: int) -> None:
        self._unhashed.setdefault(request, from_token // self._hash_tokens)

    def first_in(self, request: Any, tokens: int) -> int | None:
        """Where the doubt starts, within a hit of vLLM's own."""
        self.learn_hashes()
        hashes = request.block_hashes[: tokens // self._hash_tokens] if self._hashes else ()
        return next(
            (n * self._hash_tokens for n, h in enumerate(hashes) if h in self._hashes), None
        )

    def learn_hashes(self) -> None:
        for request, number in list(self._unhashed.items()):
            if number < len(request.block_hashes):
                self._hashes[request.block_hashes[number]] = None
                if len(self._hashes) > _MAX_HASHES:
                    self._hashes.popitem(last=False)
            elif not request.is_finished():
                continue
            del self._unhashed[request]
