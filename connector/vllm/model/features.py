"""The configurations under which an engine must run uncached."""

from kvshm.connector.vllm.compat import manifest
from kvshm.connector.vllm.keys import fields
from kvshm.connector.vllm.keys.field_table import NO_CAUSAL_KV
from kvshm.connector.vllm.model import untested
from kvshm.shm_layout.errors import Error


def check_features(config: manifest.Config) -> None:
    """Raise `Error`, with the reason, if the configuration alone rules caching out."""
    model, parallel = config.model_config, config.parallel_config
    if model.is_diffusion or config.attention_config.use_non_causal:
        raise Error(NO_CAUSAL_KV)
    if model.pooler_config and not model.is_prefix_caching_supported:
        raise Error("its pooling needs every token of a prompt to be computed")
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        raise Error("each rank has a scheduler of its own, and they could disagree about a hit")
    if reason := next(fields.reasons(config, "uncached"), None):
        raise Error(reason)
    untested.check_config(config)
