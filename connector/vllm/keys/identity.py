"""All that an engine's KV depends on, besides the request. When in doubt, nothing is shared."""

import copy
import logging
import os
import re
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import vllm
import vllm.envs

from kvshm.connector.attach import label
from kvshm.connector.vllm.compat import manifest, probes, releases
from kvshm.connector.vllm.keys import built_with, fields
from kvshm.connector.vllm.keys.encoding import PROVENANCE, digest, exact, plain
from kvshm.connector.vllm.keys.field_table import DRAFT_VARIABLES, VARIABLES, VARIABLES_IF_NOT
from kvshm.connector.vllm.keys.fingerprint import changed_since, fingerprint, list_files
from kvshm.shm_layout.errors import Error
from kvshm.transport.protocol.messages import MAX_SETTINGS

log = logging.getLogger(__name__)

METHODS_WITHOUT_KV = "ngram", "ngram_gpu", "suffix"
# The files beside the weights that shape KV: the code, and the settings for media and quantization.
_COMPANION = re.compile(r".*\.py|.*(processor|quant).*\.json")
_WORD = re.compile(r"[\w.+-]{1,24}", re.ASCII)
# Other loaders take the weights from somewhere besides the model's own files.
_FILE_LOADERS = """auto hf safetensors fastsafetensors instanttensor pt mistral gguf bitsandbytes
    sharded_state runai_streamer runai_streamer_sharded dummy"""


class Identity(NamedTuple):
    digest: bytes
    facts: dict[str, object]  # the same by name, with what the block hashes depend on


class Identities(NamedTuple):
    by_files: Identity | None  # None for an engine that is known by its content from the start
    but_for_weights: Identity
    why_private: str

    def given(self, content: bytes) -> Identity:
        """The identity for weights with this digest. Without one, their files stand for them."""
        if self.by_files and not content:
            return self.by_files
        return Identity(digest(self.but_for_weights.digest, content), self.but_for_weights.facts)


def identify(config: manifest.Config, weights: str = "files") -> Identities:
    """`weights` is the connector's setting of that name."""
    try:
        why_private = _warn_of_random_seed(config)
        if reason := _why_by_content(config, weights):
            log.info("kvshm: this engine's weights are known by their content: %s", reason)
        by_files = None if reason else _identity(config, _weights)
        return Identities(by_files, _identity(config, _beside_weights), why_private)
    except Exception as error:  # an unknown field can hold anything, and vLLM must still serve
        reason = str(error) if isinstance(error, Error | OSError) else repr(error)
        log.warning("kvshm: this engine's entries are its own, and end with it: %s", reason)
        own = Identity(secrets.token_bytes(32), {})
        return Identities(own, own, reason)


def is_known_by_content(config: manifest.Config, weights: str) -> bool:
    """Whether the engine's ranks must digest their weights from the start."""
    return bool(_why_by_content(config, weights))


def as_settings(facts: dict[str, object]) -> dict[str, str]:
    """For the server's status. Any value but a number or a word may be secret, so it is hashed."""
    items = list(facts.items())
    if rest := items[MAX_SETTINGS - 1 :]:
        items[MAX_SETTINGS - 1 :] = [("further settings", rest)]
    texts = ((name, value, str(plain(value))) for name, value in items)
    return {
        label(name): text if _WORD.fullmatch(text) else f"#{digest(value).hex()[:8]}"
        for name, value, text in texts
    }


def _why_by_content(config: manifest.Config, weights: str) -> str:
    if weights == "content":
        return "kvshm.weights is content"
    try:
        for each in _with_its_draft(config):
            _check_files_tell(each)
    except (Error, OSError) as error:
        return str(error)
    return next(fields.reasons(config, "by_content"), "")


def _identity(config: manifest.Config, name_weights: Callable[[Any], object]) -> Identity:
    facts = _facts(config, name_weights)
    return Identity(digest(*facts), _by_name(config, *facts))


def _facts(config: manifest.Config, name_weights: Callable[[Any], object]) -> list[object]:
    """Raises `Error` where they cannot be known."""
    settings = fields.values(config, "keyed")
    settings["variables"] = _variables(VARIABLES)
    weights, additions = name_weights(config), _additions(config, name_weights)
    if name_weights is _beside_weights:
        del settings["load_config"]  # it no longer matters how they got into memory
        additions["code and media settings"], weights = weights, None
    model = config.model_config.hf_config.to_dict()
    facts = [vllm.__version__, weights, model, settings]
    # An engine with none of these has the key of release 0.1.0, and hits what that stored.
    if additions:
        facts.append(additions)
    return facts


def _by_name(
    config: manifest.Config,
    release: object,
    weights: object,
    model: Any,
    settings: Any,
    additions: Any = (),
) -> dict[str, object]:
    named = {"vLLM's release": release, "weights": weights}
    for section, found in settings.items():
        named |= {f"{section}.{k}" if k in named else k: value for k, value in found.items()}
    named |= {name.lstrip("."): value for name, value in dict(additions).items()}
    named["prefix_caching_hash_algo"] = config.cache_config.prefix_caching_hash_algo
    named["PYTHONHASHSEED"] = os.environb.get(b"PYTHONHASHSEED")
    return named | {
        f"config.json's {k}": value for k, value in model.items() if k not in PROVENANCE
    }


def _additions(config: manifest.Config, name_weights: Callable[[Any], object]) -> dict[str, object]:
    found = fields.set_and_not_known_harmless(config)
    if not releases.is_tested(vllm.__version__):  # so that its mistakes end when it has been tested
        found["untested release"] = True
    for name, usual in VARIABLES_IF_NOT.items():
        if (value := getattr(vllm.envs, name, usual)) != usual:
            found[name] = value
    if built_tokens := built_with.length_before_fitting(config.model_config):
        found["built_tokens"] = built_tokens
    if (tuning := built_with.temperature_tuning(config.model_config)) is not None:
        found["temperature_tuning"] = tuning
    if (draft := config.speculative_config) and draft.method not in METHODS_WITHOUT_KV:
        found["draft_settings"] = fields.values(config, "keyed_for_drafts")
        found["draft_variables"] = _variables(DRAFT_VARIABLES)
        found["draft"] = digest(*_facts(_as_its_draft(config), name_weights))
    return {name: exact(value, name) for name, value in found.items()}


def _variables(names: str) -> dict[str, object]:
    return {name: getattr(vllm.envs, name, None) for name in names.split()}


def _with_its_draft(config: manifest.Config) -> Iterator[Any]:
    yield config
    if (draft := config.speculative_config) and draft.method not in METHODS_WITHOUT_KV:
        yield _as_its_draft(config)


def _as_its_draft(config: manifest.Config) -> Any:
    draft, config = config.speculative_config, copy.copy(config)
    if not draft.draft_model_config:
        raise Error(f"the weights of its drafter ({draft.method}) cannot be known")
    config.model_config, config.speculative_config = draft.draft_model_config, None
    config.load_config = draft.draft_load_config or config.load_config
    return config


def _warn_of_random_seed(config: manifest.Config) -> str:
    if "PYTHONHASHSEED" in os.environ:
        return ""
    if not probes.has_fixed_hash_seed():
        seeded, remedy = "its block hashes", "use vLLM 0.29 or later"
    elif "xxhash" in config.cache_config.prefix_caching_hash_algo:
        seeded, remedy = "xxhash", "use --prefix-caching-hash-algo sha256"
    else:
        return ""
    reason = (
        f"vLLM seeds {seeded} at random, which rules out hits across restarts and engines; "
        f"set PYTHONHASHSEED=0 for every engine, or {remedy}"
    )
    log.warning("kvshm: %s", reason)
    return reason


def _check_files_tell(config: manifest.Config) -> None:
    """Raise `Error` or `OSError` unless the model's files say which weights were loaded."""
    model, loader = config.model_config, str(config.load_config.load_format)
    if model.model_weights or loader not in _FILE_LOADERS.split():
        source = model.model_weights or f"the {loader} loader"
        raise Error(f"weights from {source} cannot be fingerprinted")
    if loader == "dummy" and config.parallel_config.enable_elastic_ep:
        raise Error("an elastic rank starts with dummy weights, and then takes those of its peers")
    if not (path := Path(model.model)).exists():
        _commit(model)
    elif changed_since(path, _started_ns(config)):
        raise Error(f"{path} changed while the engine was starting")


def _weights(config: manifest.Config) -> object:
    model = config.model_config
    seed = model.seed if str(config.load_config.load_format) == "dummy" else None
    if not (path := Path(model.model)).exists():
        return model.model, _commit(model), seed
    found = fingerprint(list_files(path))
    _check_files_tell(config)  # the weights are loaded, so these must still be the same files
    return found, seed


def _beside_weights(config: manifest.Config) -> list[object]:
    """What the files' fingerprint also covers, and a digest of the weights does not."""
    model, found = config.model_config, list[object]()
    if extension := config.parallel_config.worker_extension_cls:
        found.append(extension)
    if (path := Path(model.model)).exists():
        files = [file for file in list_files(path) if _COMPANION.fullmatch(file.path.name)]
        if files:
            found.append(fingerprint(files))
        if any(file.changed_ns > _started_ns(config) for file in files):
            raise Error(f"the code or settings in {path} changed while it was starting; restart it")
    elif model.trust_remote_code or model.multimodal_config:
        found += model.model, _commit(model)
    return found


def _commit(model: Any) -> str:
    commit = getattr(model.revision, "resolved", None)
    if not commit and not model.hf_config_path:  # else the configuration is another repository's
        commit = getattr(model.hf_config, "_commit_hash", None)
    if not commit and re.fullmatch("[0-9a-f]{40}", model.revision or ""):
        commit = str(model.revision)
    if not commit:
        raise Error(
            f"the revision of {model.model} is unknown; pass a commit as --revision, "
            "or use a local copy"
        )
    return str(commit)


def _started_ns(config: manifest.Config) -> int:
    """vLLM names an instance by the time at which it was configured, before any weights load."""
    time_ns = config.instance_id.partition("_")[0]  # a data-parallel rank may follow
    return int(time_ns) if time_ns.isdecimal() else 0  # if unknown, every file counts as changed
