"""How a seed swaps its engines' weights and adapters, in every way that kvshm can see."""

import atexit
import shutil
import tempfile
from pathlib import Path

from tests.simulation import configs  # isort: skip (it sets vLLM's environment)

from vllm.lora.request import LoRARequest

from kvshm.connector.vllm.keys import adapters
from tests.simulation.ranks import adapter_weights

_WEIGHTS = 0, 1 << 40, 2 << 40  # few, so that engines meet, and weights change back
_OF_WEIGHTS = (
    *("reload", "update in parts", "sent function", "direct reload", "deep sleep"),
    *("write and reset", "idle call"),
)
_OF_ADAPTERS = "adapter in place", "adapter renumbered", "adapter evicted", "adapter moved"
CHANGES = *_OF_WEIGHTS, *_OF_ADAPTERS


def _write_adapters():
    folder = Path(tempfile.mkdtemp(prefix="kvshm-adapters-"))
    atexit.register(shutil.rmtree, folder)
    for number in 1, 2:
        (folder / str(number)).mkdir()
        (folder / str(number) / "adapter_model.safetensors").write_bytes(bytes([number]))
        yield LoRARequest("tuned", number, str(folder / str(number)))


ADAPTERS = list(_write_adapters())  # two under one name
_BY_KEY = {
    adapters.key_of(configs.make_config(), each, adapters.files_of(each)): adapter_weights(each)
    for each in ADAPTERS
}


class Changes:
    def __init__(self, rng, seen, empty):
        """`empty` runs a reset or a sleep of an engine, and says whether it succeeded."""
        self._rng, self._seen, self._empty = rng, seen, empty
        self.known_by = rng.choice(["files", "content"])
        self._rate = rng.choice([0, 0, 0.05, 0.15])
        self._adapter_share = rng.choice([0, 0, 0.5, 1])
        self._number, self._path = 1, ADAPTERS[0].lora_path  # of the adapter that requests name
        self._updating = []  # engines

    def adapter(self):
        """For a new request."""
        if self._rng.random() < self._adapter_share:
            return LoRARequest("tuned", self._number, self._path)
        return None

    def weights_of(self, named):
        return _BY_KEY[named.key] if named else 0

    def maybe_change(self, engines):
        rng = self._rng
        if self._updating and rng.random() < 0.3:
            engine = self._updating.pop()
            engine.core.call("update_weights", rng.choice(_WEIGHTS))
            engine.core.call("finish_weight_update")
        if rng.random() >= self._rate:
            return
        change = rng.choice(_OF_ADAPTERS if rng.random() < self._adapter_share / 2 else _OF_WEIGHTS)
        self._seen[change] += 1
        if change in _OF_ADAPTERS:
            return self._change_adapter(change, engines)
        weights = rng.choice(_WEIGHTS)
        for engine in rng.choice([engines, [rng.choice(engines)]]):
            self._change_weights(change, engine, weights)
            if rng.random() < 0.3:
                resets_connector = rng.random() < 0.5
                self._empty(
                    engine, lambda e=engine, r=resets_connector: e.core.reset_prefix_cache(True, r)
                )

    def _change_weights(self, change, engine, weights):
        core = engine.core
        if change == "reload":
            core.reload_weights(weights)
        elif change == "update in parts":
            core.call("start_weight_update")
            core.call("update_weights", self._rng.getrandbits(39))
            self._updating.append(engine)
        elif change == "sent function":
            core.call(lambda rank: rank.model.weight.fill_(weights))
        elif change == "direct reload":
            engine.unwarned |= engine.scheduler.requests.keys()
            core.model_executor.on_each_rank(lambda rank: rank.reload_weights(weights))
        elif change == "deep sleep":
            if self._empty(engine, lambda: core.nap(self._rng, 2)) and self._rng.random() < 0.8:
                core.reload_weights(weights)
        elif change == "write and reset":
            engine.weights = weights
            core.reset_prefix_cache(False, True)
        else:
            core.call("apply_model", id)

    def _change_adapter(self, change, engines):
        if change == "adapter evicted":
            for rank in self._rng.choice(engines).ranks:
                rank.adapters.clear()
            return
        self._path = next(each.lora_path for each in ADAPTERS if each.lora_path != self._path)
        self._number += change == "adapter renumbered"
        if change == "adapter in place":
            lora = LoRARequest("tuned", self._number, self._path, load_inplace=True)
            self._rng.choice(engines).core.call("add_lora", lora)
        for engine in engines:  # before 0.31 vLLM's hashes have only the name
            engine.has_stale_cache = True
