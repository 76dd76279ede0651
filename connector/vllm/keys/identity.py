"""All that an engine's KV depends on, besides the request. When in doubt, nothing is shared."""

import copy
import logging
import os
import re
import secrets
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

import vllm
import vllm.envs

from kvshm.connector.attach import label
from kvshm.connector.vllm.compat import probes, releases
from kvshm.connector.vllm.keys import built_with, fields
from kvshm.connector.vllm.keys.encoding import PROVENANCE, digest, exact, plain
from kvshm.connector.vllm.keys.field_table import DRAFT_VARIABLES, VARIABLES, VARIABLES_IF_NOT
from kvshm.connector.vllm.keys.fingerprint import File, changed_since, fingerprint, list_files
from kvshm.shm_layout.errors import Error
from kvshm.transport.protocol.messages import MAX_SETTINGS

log = logging.getLogger(__name__)

METHODS_WITHOUT_KV = "ngram", "ngram_gpu", "suffix"
_MAX_ADAPTERS = 16384
_WORD = re.compile(r"[\w.+-]{1,24}", re.ASCII)
# Other loaders take the weights from somewhere besides the model's own files.
_FILE_LOADERS = """auto hf safetensors fastsafetensors instanttensor pt mistral gguf bitsandbytes
    sharded_state runai_streamer runai_streamer_sharded dummy"""


class Identity(NamedTuple):
    digest: bytes
    facts: dict[str, object]  # the same by name, with what the block hashes depend on
    why_private: str


def identify(config: Any) -> Identity:
    try:
        why_private = _warn_of_random_seed(config)
        facts = _facts(config)
        return Identity(digest(*facts), _by_name(config, *facts), why_private)
    except Exception as error:  # an unknown field can hold anything, and vLLM must still serve
        reason = error if isinstance(error, Error | OSError) else repr(error)
        log.warning("kvshm: this engine's entries are its own, and end with it: %s", reason)
        return Identity(secrets.token_bytes(32), {}, str(reason))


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


class _Adapter(NamedTuple):
    files: list[File]
    fingerprint: str
    private: bool  # vLLM may have loaded it from files that were replaced before its first use


class Adapters:
    """Fingerprints LoRA adapters at first use. Workers keep an adapter's weights by its number."""

    def __init__(self, config: Any) -> None:
        self._started_ns = _started_ns(config)
        self._known: OrderedDict[int, _Adapter | None] = OrderedDict()  # None runs uncached
        self._highest_forgotten = 0
        sections = fields.values(config, "keyed_for_adapters").values()
        self._settings = "".join(f" {k}={v}" for found in sections for k, v in found.items() if v)

    def identify(self, lora: Any) -> str | None:
        """None for an adapter whose weights in the workers cannot be known: it runs uncached."""
        number = lora.lora_int_id
        adapter = self._known[number] = self._check(lora)
        self._known.move_to_end(number)
        if len(self._known) > _MAX_ADAPTERS:
            forgotten, _ = self._known.popitem(last=False)
            self._highest_forgotten = max(self._highest_forgotten, forgotten)
        if not adapter:
            return None
        return f"{adapter.fingerprint} {lora.is_3d_lora_weight}{self._settings}"

    def _check(self, lora: Any) -> _Adapter | None:
        known = self._known.get(lora.lora_int_id)
        if not known and lora.lora_int_id in self._known:
            return None
        try:
            path = Path(os.path.expanduser(lora.lora_path))
            files = list_files(path)
            known = known or self._first_use(lora, path, files)
            if known.files == files and not (known.private and lora.load_inplace):
                return known
            reason = "its weights have been replaced; load it under a new name"
        except (OSError, ValueError) as error:
            reason = f"its files cannot be read ({error!r}); use a local folder"
        log.warning("kvshm: the adapter %r runs uncached: %s", lora.lora_name, reason)
        return None

    def _first_use(self, lora: Any, path: Path, files: list[File]) -> _Adapter:
        found = fingerprint(files)
        if lora.lora_int_id <= self._highest_forgotten:
            reason = "may have the number of an earlier one"
        elif changed_since(path, self._started_ns):
            reason = "is newer than this engine"
        else:
            return _Adapter(files, found, private=False)
        log.info("kvshm: the adapter %r %s, and shares with no other", lora.lora_name, reason)
        return _Adapter(files, secrets.token_hex(16), private=True)


def _facts(config: Any) -> list[object]:
    """Raises `Error` where they cannot be known."""
    if reason := next(fields.reasons(config, "private"), None):
        raise Error(reason)
    settings = fields.values(config, "keyed")
    settings["variables"] = _variables(VARIABLES)
    facts = [vllm.__version__, _weights(config), config.model_config.hf_config.to_dict(), settings]
    # An engine with none of these has the key of release 0.1.0, and hits what that stored.
    if additions := _additions(config):
        facts.append(additions)
    return facts


def _by_name(
    config: Any, release: object, weights: object, model: Any, settings: Any, additions: Any = ()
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


def _additions(config: Any) -> dict[str, object]:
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
        found["draft"] = digest(*_facts(_as_its_draft(config)))
    return {name: exact(value, name) for name, value in found.items()}


def _variables(names: str) -> dict[str, object]:
    return {name: getattr(vllm.envs, name, None) for name in names.split()}


def _as_its_draft(config: Any) -> Any:
    draft, config = config.speculative_config, copy.copy(config)
    if not draft.draft_model_config:
        raise Error(f"the weights of its drafter ({draft.method}) cannot be known")
    config.model_config, config.speculative_config = draft.draft_model_config, None
    config.load_config = draft.draft_load_config or config.load_config
    return config


def _warn_of_random_seed(config: Any) -> str:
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


def _weights(config: Any) -> object:
    model, loader = config.model_config, str(config.load_config.load_format)
    if model.model_weights or loader not in _FILE_LOADERS.split():
        source = model.model_weights or f"the {loader} loader"
        raise Error(f"weights from {source} cannot be fingerprinted; use a local copy")
    if loader == "dummy" and config.parallel_config.enable_elastic_ep:
        raise Error("an elastic rank starts with dummy weights, and then takes those of its peers")
    seed = model.seed if loader == "dummy" else None
    if (path := Path(model.model)).exists():
        found = fingerprint(list_files(path))
        # The weights are loaded by now, so the files count only if they are the same ones.
        if changed_since(path, _started_ns(config)):
            raise Error(f"{path} changed while the engine was starting; restart it")
        return found, seed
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
    return model.model, commit, seed


def _started_ns(config: Any) -> int:
    """vLLM names an instance by the time at which it was configured, before any weights load."""
    time_ns = config.instance_id.partition("_")[0]  # a data-parallel rank may follow
    return int(time_ns) if time_ns.isdecimal() else 0  # if unknown, every file counts as changed
