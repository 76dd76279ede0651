"""What a simulated rank has of vLLM's worker: weights, adapters, and the calls that change them.

The weights are one number, and so is an adapter. Both are added to every value of the KV.
"""

import zlib
from pathlib import Path

from tests.simulation.adapters import adapter  # isort: skip (it sets vLLM's environment)

import torch

from kvshm.connector.vllm.weights import layers, wraps

DISCARDED = -1 << 41  # the weights after a level-2 sleep


def adapter_weights(lora):
    if not lora:
        return 0
    return zlib.crc32(Path(lora.lora_path, "adapter_model.safetensors").read_bytes())


def _model():
    model = torch.nn.Module()
    model.weight = torch.nn.Parameter(torch.tensor(0), requires_grad=False)
    layers.watch(model, digests_drops=False)
    return model


class Rank:
    device = torch.device("cpu")

    def __init__(self, config, connector):
        self.vllm_config, self.connector = config, connector
        self.model, self.draft = _model(), _model()
        self.adapters = {}  # by number

    def get_model(self):
        return self.model

    def get_draft_model(self):
        return self.draft

    def apply_model(self, function):
        return function(self.model)

    def reload_weights(self, weights):
        self.model.weight.fill_(weights)

    def start_weight_update(self):
        """The transfer's own preparations."""

    def update_weights(self, weights):
        self.model.weight.fill_(weights)

    def finish_weight_update(self):
        """Its own end."""

    def sleep(self, level=1):
        adapter.sleep(self.connector)
        if level == 2:
            self.model.weight.fill_(DISCARDED)

    def discard(self, tags):
        adapter.sleep(self.connector)
        if "weights" in tags:
            self.model.weight.fill_(DISCARDED)

    def wake_up(self, tags=None):
        if tags is None or "kv_cache" in tags:
            adapter.wake_up(self.connector)

    def add_lora(self, lora):
        if lora.load_inplace or lora.lora_int_id not in self.adapters:
            self.adapters[lora.lora_int_id] = self._load_adapter(lora)

    def list_loras(self):
        return set(self.adapters)

    def _load_adapter(self, lora):
        return adapter_weights(lora)


wraps.wrap_worker_class(Rank)
wraps.wrap_adapter_manager(Rank)
