"""Speculative decoding: what a drafter's KV depends on, and the steps for which it wrote none."""

from collections import OrderedDict
from typing import Any

from kvshm.connector.vllm import compat
from kvshm.connector.vllm.identity import METHODS_WITHOUT_KV
from kvshm.shm_layout.errors import Error

_READ_AHEAD = "eagle", "eagle3", "mtp"
_MAX_GAPS = 1 << 16


def has_draft_kv(config: Any) -> bool:
    draft = config.speculative_config
    return bool(draft and draft.method not in METHODS_WITHOUT_KV)


def lookahead_tokens(config: Any) -> int:
    """How many later tokens the KV of a position depends on. Raises unless hashes cover them."""
    if not has_draft_kv(config) or (method := config.speculative_config.method) == "draft_model":
        return 0
    if method not in _READ_AHEAD:
        raise Error(f"kvshm does not know what the KV of its drafter ({method}) depends on")
    if (tokens := compat.hashed_lookahead(config)) is None:
        raise Error(
            f"the KV of its drafter ({method}) depends on later tokens, which vLLM's hashes leave "
            "out; use vLLM 0.34 or later, with lookahead block hashes left on"
        )
    return tokens


class DraftGaps:
    """Where the drafter wrote no KV, since vLLM skipped it for a batch with one long sequence.

    vLLM's own cache hands such blocks to later requests, so a gap is remembered by its hash.
    """

    def __init__(self, config: Any, hash_tokens: int) -> None:
        self._longest_tokens = compat.longest_drafted(config) if has_draft_kv(config) else None
        self._hash_tokens = hash_tokens
        self._unhashed: dict[Any, int] = {}  # by request: the number of its first gap's hash
        self._hashes: OrderedDict[bytes, None] = OrderedDict()

    def in_step(self, scheduled_tokens: dict[str, int], scheduler: Any) -> list[Any]:
        """The requests of this step, if the drafter will be skipped."""
        if self._longest_tokens is None:
            return []
        batch = {scheduler.requests[name]: tokens for name, tokens in scheduled_tokens.items()}
        if all(r.num_computed_tokens + n <= self._longest_tokens for r, n in batch.items()):
            batch = {}
        for request in batch:
            self._unhashed.setdefault(request, request.num_computed_tokens // self._hash_tokens)
        self._learn_hashes()
        return list(batch)

    def first_in(self, request: Any, tokens: int) -> int | None:
        """The start of the first gap within a hit of vLLM's own."""
        self._learn_hashes()
        hashes = request.block_hashes[: tokens // self._hash_tokens] if self._hashes else ()
        return next(
            (n * self._hash_tokens for n, h in enumerate(hashes) if h in self._hashes), None
        )

    def forget(self) -> None:
        self._unhashed.clear()
        self._hashes.clear()

    def _learn_hashes(self) -> None:
        for request, number in list(self._unhashed.items()):
            if number < len(request.block_hashes):
                self._hashes[request.block_hashes[number]] = None
                if len(self._hashes) > _MAX_GAPS:
                    self._hashes.popitem(last=False)
            elif not request.is_finished():
                continue
            del self._unhashed[request]
