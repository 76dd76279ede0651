"""Speculative decoding: what a drafter's KV depends on, and the steps for which it wrote none."""

from collections.abc import Mapping
from typing import Any

from kvshm.connector.vllm.compat import probes
from kvshm.connector.vllm.keys.identity import METHODS_WITHOUT_KV
from kvshm.shm_layout.errors import Error

_READ_AHEAD = "eagle", "eagle3", "mtp"


def has_draft_kv(config: Any) -> bool:
    draft = config.speculative_config
    return bool(draft and draft.method not in METHODS_WITHOUT_KV)


def lookahead_tokens(config: Any) -> int:
    """How many later tokens the KV of a position depends on. Raises unless hashes cover them."""
    if not has_draft_kv(config) or (method := config.speculative_config.method) == "draft_model":
        return 0
    if method not in _READ_AHEAD:
        raise Error(f"kvshm does not know what the KV of its drafter ({method}) depends on")
    if (tokens := probes.hashed_lookahead(config)) is None:
        raise Error(
            f"the KV of its drafter ({method}) depends on later tokens, which vLLM's hashes leave "
            "out; use vLLM 0.34 or later, with lookahead block hashes left on"
        )
    return tokens


def longest_drafted(config: Any) -> int | None:
    """The length above which vLLM skips the drafter for a whole step, if it ever does."""
    return probes.longest_drafted(config) if has_draft_kv(config) else None


def is_skipped(longest: int | None, scheduled: dict[str, int], states: Mapping[str, Any]) -> bool:
    """Whether vLLM will skip the drafter for a whole step, as one sequence is too long for it."""
    return longest is not None and any(
        states[request_id].request.num_computed_tokens + tokens > longest
        for request_id, tokens in scheduled.items()
    )
