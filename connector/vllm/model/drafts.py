"""Speculative decoding: what a drafter's KV depends on, and the steps for which it wrote none."""

from collections.abc import Mapping
from typing import Any

import vllm

from kvshm.connector.vllm.compat import manifest, probes, releases
from kvshm.connector.vllm.keys.identity import METHODS_WITHOUT_KV
from kvshm.shm_layout.errors import Error

# For releases whose drafters do not declare it.
_READS_AHEAD = {"draft_model": False, "eagle": True, "eagle3": True, "mtp": True}


def has_draft_kv(config: manifest.Config) -> bool:
    draft = config.speculative_config
    return bool(draft and draft.method not in METHODS_WITHOUT_KV)


def lookahead_tokens(config: manifest.Config) -> int:
    """How many later tokens the KV of a position depends on. Raises unless hashes cover them."""
    if not has_draft_kv(config):
        return 0
    method = config.speculative_config.method
    if (reads_ahead := probes.drafter_reads_ahead(config)) is None:
        reads_ahead = _READS_AHEAD.get(method)
    if reads_ahead is None:
        raise Error(f"its drafter ({method}) declares what its KV depends on only from vLLM 0.35")
    if not reads_ahead:
        return 0
    if not (tokens := probes.hashed_lookahead(config)):
        remedy = "leave lookahead block hashes on, and use no other connector that refuses them"
        if releases.number(vllm.__version__) < (0, 34):
            remedy = "use vLLM 0.34 or later"
        raise Error(
            f"the KV of its drafter ({method}) depends on later tokens, which vLLM's hashes leave "
            f"out; {remedy}"
        )
    return tokens


def plugin_name(config: manifest.Config) -> list[str]:
    """For the key: the name of a drafter that a plugin supplies, which `method` does not show.

    Those that build on the methods of `_READS_AHEAD` have stored objects under keys without it.
    """
    name = getattr(config.speculative_config, "custom_method", None)
    is_news = name and has_draft_kv(config) and config.speculative_config.method not in _READS_AHEAD
    return [str(name)] if is_news else []


def check_with_recurrent_state(
    config: manifest.Config, mamba_manager: manifest.MambaManager
) -> None:
    """Raise `Error` unless a state that vLLM hands off is in its block by the end of that step."""
    kind = "a recurrent model with speculative decoding"
    if not probes.copies_states_after_sampling(mamba_manager):
        raise Error(f"{kind} needs vLLM 0.35 or later")
    if config.parallel_config.pipeline_parallel_size > 1:
        # An early stage learns which drafts were accepted, and copies its state, some steps later.
        raise Error(f"{kind} cannot be cached in a pipeline; use tensor parallelism")
    if not releases.allows_untested():
        raise Error(f"kvshm has not yet run {kind} on a GPU; {releases.UNTESTED_REMEDY}")


def longest_drafted(config: manifest.Config) -> int | None:
    """The length above which vLLM skips the drafter for a whole step, if it ever does."""
    return probes.longest_drafted(config) if has_draft_kv(config) else None


def is_skipped(longest: int | None, scheduled: dict[str, int], states: Mapping[str, Any]) -> bool:
    """Whether vLLM will skip the drafter for a whole step, as one sequence is too long for it."""
    return longest is not None and any(
        states[request_id].request.num_computed_tokens + tokens > longest
        for request_id, tokens in scheduled.items()
    )
