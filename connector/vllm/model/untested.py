"""The narrow class of engines that cache unasked on a release that kvshm has not been tested on.

What has changed without notice in past releases lay almost wholly outside this class: in drafters,
media, windows, streams and other connectors. `KVSHM_UNTESTED_VLLM` lifts these limits.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import vllm

from kvshm.connector.vllm.compat import manifest, probes, releases
from kvshm.connector.vllm.keys import fields
from kvshm.shm_layout.errors import Error

ROUTE = "mapped"  # on it no stalled server can write to a block late
_PLAIN_LAYERS = "Attention", "MLAAttention"  # by exact class


def is_limited() -> bool:
    return releases.is_limited(vllm.__version__)


def notice() -> str:
    """For the log and the status of an engine that caches. It is empty on a tested release."""
    if releases.is_tested(vllm.__version__):
        return ""
    return f"vLLM {vllm.__version__} is untested; check your model with `kvshm verify`"


def refusal(what: str) -> Error:
    return Error(
        f"vLLM {vllm.__version__} is untested, so kvshm does not cache {what}; "
        f"{releases.UNTESTED_REMEDY}"
    )


def check_transport(transport: str) -> None:
    if is_limited() and transport != ROUTE:
        raise refusal(f"on the {transport} route")


def check_config(config: manifest.Config) -> None:
    if is_limited() and (what := next(_beyond_plain(config), None)):
        raise refusal(what)


def check_groups(managers: Iterable[manifest.GroupManager]) -> None:
    if is_limited() and [type(each).__name__ for each in managers] != ["FullAttentionManager"]:
        raise refusal("a model with other layers than full attention")


def check_layers(layers: Iterable[Any]) -> None:
    for layer in layers if is_limited() else ():
        if hasattr(layer, "get_attn_backend") and type(layer).__name__ not in _PLAIN_LAYERS:
            raise refusal(f"a model with {type(layer).__name__} layers")


def _beyond_plain(config: manifest.Config) -> Iterator[str]:
    model = config.model_config
    if config.speculative_config:
        yield "with speculative decoding"
    if config.lora_config:
        yield "with LoRA"
    if model.multimodal_config or model.enable_prompt_embeds:
        yield "a model that takes more than text"
    if probes.has_other_members(config):
        yield "within a MultiConnector"
    for path, value in fields.set_and_not_known_harmless(config).items():
        section, _, name = path.rpartition(".")
        if name not in fields.classified(section) and not _is_section_of_defaults(value):
            yield f"with {path.lstrip('.')} set, which is new to it"


def _is_section_of_defaults(value: object) -> bool:
    kind = type(value)
    try:
        return dataclasses.is_dataclass(value) and value == kind()
    except (TypeError, ValueError):  # it has no defaults
        return False
