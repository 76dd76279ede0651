"""The digest of a model whose layers hide their weights, in the ways of vLLM's GPU backends."""

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from kvshm.connector.vllm.weights import layers
from kvshm.shm_layout.errors import Error


class Deleting:
    def process_weights_after_loading(self, layer):
        self.packed = layer.weight.t().clone()
        del layer.weight


class Emptying:
    def process_weights_after_loading(self, layer):
        self.packed = layer.weight.clone()
        layer.weight.data = torch.empty(0)


class Inheriting(Deleting):
    def process_weights_after_loading(self, layer):
        super().process_weights_after_loading(layer)
        layer.scale = nn.Parameter(torch.ones(1))


def build(value, method=None, digests_drops=True):
    layer = nn.Linear(2, 2, bias=False)
    layer.quant_method = method and method()
    layers.watch(layer, digests_drops)
    layer.weight.data.fill_(value)
    if method:
        layer.quant_method.process_weights_after_loading(layer)
    return layer


def digest(layer):
    return layers.digest_models({"model": layer})


@pytest.mark.parametrize("method", [Deleting, Emptying, Inheriting])
def test_a_parameter_is_digested_before_its_method_drops_it(method):
    first, again, other = (digest(build(value, method)) for value in (1, 1, 2))
    assert first == again != other and not first.unseen


def test_one_that_was_dropped_with_no_digest_is_unseen_until_it_is_repacked_again():
    layer = build(1, Deleting, digests_drops=False)
    assert digest(layer) == digest(layer) and digest(layer).unseen == "model.weight"
    layers.digest_drops_from_now(layer)
    layer.weight = nn.Parameter(torch.full((2, 2), 2.0))
    layer.quant_method.process_weights_after_loading(layer)
    assert digest(layer) == digest(build(2, Deleting))
    layers.forget_drops(layer)
    assert digest(layer).unseen


def test_so_is_one_that_the_model_itself_drops():
    layer = build(1)
    layer.weight = None
    assert digest(layer).unseen == "model.weight"


def in_partitions(tensor):
    parameter = nn.Parameter(torch.empty(0))
    parameter.partitions = {0: torch.ones(2), 1: tensor}
    return parameter


@pytest.mark.parametrize(
    "wrap", [in_partitions, lambda t: nn.Parameter(TwoTensor(torch.ones(2), t))]
)
def test_the_tensors_within_a_wrapper_count(wrap):
    def digest_with(value):
        layer = build(1)
        layer.weight = wrap(torch.full((2,), value))
        return digest(layer)

    assert digest_with(1.0) == digest_with(1.0) != digest_with(2.0)
    assert not digest_with(1.0).unseen


def test_buffers_count():
    layer = build(1)
    layer.register_buffer("table", torch.zeros(3), persistent=False)
    before = digest(layer)
    layer.table[2] = 1
    assert digest(layer) != before


def test_a_model_that_is_not_in_memory_or_was_not_watched_has_no_digest():
    with pytest.raises(Error, match="not in memory"):
        digest(build(1).to("meta"))
    with pytest.raises(Error, match="VLLM_PLUGINS"):
        digest(nn.Linear(2, 2))
