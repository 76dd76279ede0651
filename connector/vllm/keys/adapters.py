"""LoRA adapters, which are known by their files. vLLM's workers keep each one under its number.

The scheduler's side reads the files when a request arrives, and names what it found in each job. A
worker reads them whenever it loads the adapter, and refuses a job that names anything else. So a
number may mean only one adapter in an engine's life: once it has meant two, it runs uncached.

One rank's wrong adapter spoils the KV of all. So each rank reports its loads, the scheduler's side
passes them on to every rank, and none stores for an adapter until it has heard of all of them.
"""

import logging
import os
from collections import Counter, OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from kvshm.connector.vllm.compat import manifest
from kvshm.connector.vllm.keys import fields
from kvshm.connector.vllm.keys.fingerprint import File, fingerprint, list_files

log = logging.getLogger(__name__)

_MAX_ADAPTERS = 16384
_REPLACED = "its weights have been replaced or discarded; load it under a new name"


class Adapter(NamedTuple):
    number: int
    key: str | None  # None if its weights cannot be known


class _Reading(NamedTuple):
    files: list[File]
    key: str | None


def files_of(lora: manifest.LoRARequest) -> list[File]:
    """Raises OSError or ValueError unless the adapter's weights come from local files."""
    if type(lora).__name__ != "LoRARequest" or getattr(lora, "tensorizer_config_dict", None):
        raise ValueError("the request brings its weights, or names another source for them")
    return list_files(Path(os.path.expanduser(lora.lora_path)))


def key_of(config: manifest.Config, lora: manifest.LoRARequest, files: list[File]) -> str:
    sections = fields.values(config, "keyed_for_adapters").values()
    settings = "".join(f" {k}={v}" for found in sections for k, v in found.items() if v)
    return f"{fingerprint(files)} {lora.is_3d_lora_weight}{settings}"


class Adapters:
    """What the scheduler's side takes each number to mean. It may forget, as workers do not."""

    def __init__(self, config: manifest.Config) -> None:
        self._config = config
        self._known: OrderedDict[int, _Reading] = OrderedDict()

    def identify(self, lora: manifest.LoRARequest) -> Adapter | None:
        """None for an adapter whose weights in the workers cannot be known: it runs uncached."""
        reading = self._read(lora, self._known.get(lora.lora_int_id))
        self._remember(lora.lora_int_id, reading)
        return Adapter(lora.lora_int_id, reading.key) if reading.key else None

    def learn_loaded(self, loaded: Adapter) -> bool:
        """Take a worker's word. Return whether the number has meant only this adapter."""
        reading = self._known.get(loaded.number, _Reading([], loaded.key))
        if reading.key and reading.key != loaded.key:
            log.warning("kvshm: the adapter number %d runs uncached: %s", loaded.number, _REPLACED)
            reading = _Reading([], None)
        self._remember(loaded.number, reading)
        return reading.key is not None

    def _read(self, lora: manifest.LoRARequest, known: _Reading | None) -> _Reading:
        if known and not known.key:
            return known
        try:
            files = files_of(lora)
            if known and known.files == files:
                return known
            key = key_of(self._config, lora, files)
            if not known or known.key == key:
                return _Reading(files, key)
            reason = _REPLACED
        except (OSError, ValueError) as error:
            reason = f"its files cannot be read ({error!r}); use a local folder"
        log.warning("kvshm: the adapter %r runs uncached: %s", lora.lora_name, reason)
        return _Reading([], None)

    def _remember(self, number: int, reading: _Reading) -> None:
        self._known[number] = reading
        self._known.move_to_end(number)
        if len(self._known) > _MAX_ADAPTERS:
            self._known.popitem(last=False)


class LoadedAdapters:
    """What a worker, or any other of its engine, has ever loaded under each number."""

    def __init__(self, config: manifest.Config) -> None:
        self._config = config
        self._keys: dict[int, str | None] = {}
        self._unheard_loads = Counter[int]()  # by number
        self._before_loading = _Reading([], None)
        self._discarded: set[int] = set()  # by a sleep, and not loaded since
        self._list_held: Callable[[], set[int]] = set

    def before_loading(self, lora: manifest.LoRARequest) -> None:
        self._before_loading = self._read(lora)

    def after_loading(self, lora: manifest.LoRARequest) -> Adapter:
        """The files count only if they stood still while vLLM read them."""
        number, reading = lora.lora_int_id, self._before_loading
        key = reading.key if reading.files == _files_or_none(lora) else None
        self._note(Adapter(number, key))
        self._discarded.discard(number)
        if (ranks := self._config.parallel_config.world_size) > 1:
            self._unheard_loads[number] += ranks  # since all of them load in the same step
        return Adapter(number, self._keys[number])

    def note_discard(self, list_held: Callable[[], set[int]]) -> None:
        """A sleep is discarding the weights' memory, in which the adapters lie too."""
        self._discarded, self._list_held = set(self._keys), list_held

    def take_spoiled(self) -> list[Adapter]:
        """The discarded adapters that vLLM still takes for loaded. Call this before a step."""
        if not self._discarded:
            return []
        spoiled = [Adapter(number, None) for number in self._discarded & self._list_held()]
        self._discarded.clear()
        self.hear_of(spoiled)
        return spoiled

    def hear_of(self, loads: list[Adapter]) -> None:
        for loaded in loads:
            self._note(loaded)
        if loads:
            self._unheard_loads -= Counter(loaded.number for loaded in loads)

    def allows(self, named: Adapter | None, is_store: bool) -> bool:
        """A load comes before its request's first step, so its adapter may not be here yet."""
        if not named:
            return True
        is_same = self._keys.get(named.number, named.key) == named.key
        return is_same and not (is_store and self._unheard_loads[named.number])

    def _note(self, loaded: Adapter) -> None:
        if self._keys.setdefault(loaded.number, loaded.key) != loaded.key:
            self._keys[loaded.number] = None

    def _read(self, lora: manifest.LoRARequest) -> _Reading:
        try:
            return _Reading(files := files_of(lora), key_of(self._config, lora, files))
        except (OSError, ValueError):
            return _Reading([], None)


def _files_or_none(lora: manifest.LoRARequest) -> list[File] | None:
    try:
        return files_of(lora)
    except (OSError, ValueError):
        return None
