"""How many neighbouring ranks hold the very same KV, which is then stored once. 1 when unsure."""

import math
import re
from collections.abc import Iterator
from typing import Any

from kvshm.connector.vllm.compat import manifest, probes
from kvshm.connector.vllm.model.drafts import has_draft_kv

# By exact class: a subclass may be an indexer's cache, or shared out in some other way.
_PLAIN_SPECS = "AttentionSpec", "FullAttentionSpec", "SlidingWindowSpec"
_COUNTS_KV_HEADS = re.compile(r"(key_value|kv)_head(s|_num)|head_kv|query_group")


def count(
    config: manifest.Config, kv_cache_config: manifest.KVCacheConfig, specs: list[Any]
) -> int:
    """How many neighbouring ranks hold the same KV as the layers that `specs` describe."""
    parallel = config.parallel_config
    if parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1:
        return 1  # ranks with the same heads then hold different tokens
    if (named := probes.named_replicas(kv_cache_config)) > 1:
        return named
    if not all(type(spec).__name__ in _PLAIN_SPECS and spec.num_kv_heads == 1 for spec in specs):
        return 1
    models, ranks = [config.model_config], parallel.tensor_parallel_size
    if has_draft_kv(config):
        models.append(config.speculative_config.draft_model_config)
        if config.speculative_config.draft_parallel_config.tensor_parallel_size != ranks:
            return 1
    # With fewer KV heads than ranks, vLLM gives each head to a run of neighbours.
    heads = math.lcm(*(heads for model in models for heads in _kv_heads(model)))
    return ranks // heads if heads and not ranks % heads else 1


def _kv_heads(model: manifest.ModelConfig) -> Iterator[int]:
    """Every count that some layer may have. 0 stands for one that is not known."""
    settings = model.hf_text_config.to_dict()
    if settings.get("block_configs"):  # each layer has a count of its own, in another form
        yield 0
    yield model.get_total_num_kv_heads()
    yield from _counts_in(settings, counts=False)


def _counts_in(value: Any, counts: bool) -> Iterator[int]:
    """The numbers in a model's configuration whose names say that they count KV heads."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _counts_in(item, counts or bool(_COUNTS_KV_HEADS.search(str(name))))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _counts_in(item, counts)
    elif counts and type(value) is int:
        yield value
