"""Checks of the connector's GPU hooks against vLLM's own code, run once for each release."""

from types import SimpleNamespace
from unittest import mock

from tests.simulation import configs  # isort: skip (it sets vLLM's environment)

import pytest
import torch
import vllm
from vllm.config import CacheConfig, KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.v1.attention.backends import utils

from kvshm.connector.vllm import plugin
from kvshm.connector.vllm.connector import KVShmConnector
from kvshm.connector.vllm.model import layout
from tests.cuda import stand_in
from tests.cuda.buffers import device_buffer
from tests.cuda.helpers import routes_in_use
from tests.support.servers import wait_until

plugin.register()
OURS = {"kv_connector": "KVShmConnector", "kv_role": "kv_both"}
EVERY_LAYOUT = ["LBNHC", "LBHNC", "BLNHC", "BLHNC", "BHLNC", "LHBNC"]
since_0_35 = pytest.mark.skipif(vllm.__version_tuple__ < (0, 35), reason="a hook of vLLM 0.35")


def transfer(transport):
    return KVTransferConfig(**OURS, kv_connector_extra_config={"kvshm.transport": transport})


def resolved(supported=EVERY_LAYOUT, cuda=True, connector=None, model=(), cache=(), draft=None):
    if configs.RELEASE < 29:
        pytest.skip("it has no layout with adjacent layers")
    config = SimpleNamespace(
        model_config=SimpleNamespace(**{"is_hybrid": False, "use_mla": False, **dict(model)}),
        cache_config=CacheConfig(**dict(cache)),
        attention_config=SimpleNamespace(hisparse_config=None),
        speculative_config=draft,
        kv_transfer_config=connector or transfer("auto"),
    )
    with mock.patch.object(layout, "current_platform", SimpleNamespace(is_cuda=lambda: cuda)):
        return utils.resolve_kv_cache_layout(config, [supported]).name


def test_a_gpu_engine_keeps_a_blocks_layers_adjacent():
    assert resolved() == "BLHNC"
    assert resolved(cuda=False) == "LBNHC"


def test_a_backend_that_refuses_the_layout_has_its_way():
    assert resolved(["LBHNC"]) == "LBHNC"


@pytest.mark.parametrize(
    "engine",
    [
        {"model": {"is_hybrid": True}},
        {"model": {"use_mla": True}},
        {"cache": {"block_size": 48}},
        {"cache": {"block_size": 256}},
        {"cache": {"kv_cache_dtype_skip_layers": ["0"]}},
        {"draft": SimpleNamespace(method="ngram")},  # release 0.1.0 cached it in that layout
    ],
)
def test_no_layout_is_asked_for_where_a_kernel_may_split_a_block(engine):
    assert resolved(**engine) == "LBNHC"


@pytest.mark.parametrize(("backend", "expected"), [(None, "BLHNC"), ("FLASHINFER", "LBNHC")])
def test_a_drafter_on_its_targets_backend_gets_adjacent_layers_too(backend, expected):
    config = configs.speculating(configs.make_config(), "draft_model")
    target, draft = config.model_config, config.speculative_config
    draft.attention_backend = backend
    model = {"get_sliding_window": target.get_sliding_window, "get_head_size": target.get_head_size}
    assert resolved(model=model, draft=draft) == expected


def test_another_connectors_layout_does_not_stop_the_engine():
    members = [OURS, {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}]
    both = KVTransferConfig(
        kv_connector="MultiConnector",
        kv_role="kv_both",
        kv_connector_extra_config={"connectors": members},
    )
    assert resolved(connector=both) == "LBHNC"


@since_0_35
def test_vllm_is_told_to_allocate_exportable_memory_unless_the_ring_is_named():
    access = {name: transfer(name).kv_cache_access().name for name in ("auto", "cuda_ipc", "ring")}
    assert access == {"auto": "LEGACY_IPC", "cuda_ipc": "LEGACY_IPC", "ring": "IN_PROCESS"}


def test_only_a_named_cuda_ipc_refuses_sleep_mode():
    names = ("auto", "cuda_ipc", "ring")
    assert [KVShmConnector.supports_sleep_mode(transfer(n)) for n in names] == [True, False, True]


@pytest.mark.cuda
@pytest.mark.stand_in
@pytest.mark.parametrize(("vmm", "route"), [(False, "cuda_ipc"), (True, "mapped")])
def test_a_sleeping_worker_leaves_the_server_and_returns_on_waking(server, vmm, route):
    route = route if configs.RELEASE >= 30 else "mapped"
    config = configs.make_config(layout="BLHNC", settings={"kvshm.port": server.port})
    layers = {f"layers.{n}": configs.Layer(block_tokens=16, head_size=64) for n in range(4)}
    (cache_config,) = configs.plan_caches(config, [layers], spare_blocks=8)
    views = configs.allocate(config, cache_config)
    buffer = device_buffer(views["layers.0"].untyped_storage().nbytes(), vmm=vmm)
    kv = {
        name: buffer.tensor(view.dtype, view.shape, view.stride(), view.storage_offset())
        for name, view in views.items()
    }
    connector = KVShmConnector(config, KVConnectorRole.WORKER, cache_config)
    panel = stand_in.panel(server.process.pid)
    with mock.patch.object(torch.cuda, "get_device_capability", lambda device: (9, 0)):
        connector.register_kv_caches(kv)
    (regions,) = connector.worker_side._tensors.memory.groups
    pieces = 1 if configs.RELEASE >= 29 else 4  # of a block's four layers
    assert regions.lengths.tolist() == [4 // pieces * 16 * 2 * 64 * 4] * pieces
    for _ in range(2):
        wait_until(lambda: routes_in_use(server) == [route])
        assert panel.open_handles == (route == "cuda_ipc")
        for _ in range(2):  # vLLM may repeat either hook
            connector.unregister_kv_caches()
            assert (panel.open_handles, routes_in_use(server)) == (0, [])
        connector.restore_kv_caches()
        connector.restore_kv_caches()
    connector.shutdown()
