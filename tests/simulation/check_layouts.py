"""Each of vLLM's layouts, from its own allocator, through the connector and a real server."""

import contextlib

import pytest

from tests.simulation import configs  # isort: skip (it sets vLLM's environment)

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole

from kvshm.connector.vllm.connector import KVShmConnector
from tests.simulation.configs import Layer
from tests.simulation.engine import report
from tests.support.servers import ServerProcess, wait_until

ORDERS = ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"]
WHOLE_PAGES = ["LBHNC", "LBNHC", "BLHNC", "BLNHC"]  # vLLM allows no other for pages that differ
PAGE = Layer(block_tokens=16, heads=2, head_size=8, dtype=torch.bfloat16)  # 1,024 bytes
LATENT = Layer("mla", 16, head_size=36, dtype=torch.bfloat16)
PLAIN_PAGES = "plain", "fp8", "shared layers", "kernel blocks"
CASES = {
    "plain": ([PAGE] * 3, ORDERS),
    "fp8": ([Layer(block_tokens=16, heads=3, head_size=8, dtype=torch.uint8)] * 2, ORDERS),
    "mla": ([LATENT] * 2, ORDERS),
    "shared layers": ([PAGE] * 2, ORDERS),
    "kernel blocks": ([PAGE] * 2, ["LBHNC", "LBNHC"]),
    "padded": ([Layer("full", 16, 0, 2, 8, torch.bfloat16, padded_bytes=1280)] * 2, WHOLE_PAGES),
    "mixed page sizes": (
        [LATENT, Layer("mla", 16, head_size=5, dtype=torch.uint8)] * 2,
        WHOLE_PAGES,
    ),
    "sliding window": ([PAGE, Layer("sliding", 16, 40, 2, 8, torch.bfloat16)] * 2, WHOLE_PAGES),
    "recurrent": ([Layer("recurrent", 16, head_size=50, padded_bytes=1024), PAGE] * 2, WHOLE_PAGES),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    log_path = tmp_path_factory.mktemp("layouts") / "server.log"
    with contextlib.closing(ServerProcess(log_path, chunk_size=32)) as server:
        yield server


@pytest.mark.skipif(configs.RELEASE < 29, reason="it has no list of layouts")
def test_every_layout_of_vllms_is_tried():
    from vllm.v1.kv_cache_layout import KVCacheLayout

    assert {layout.name for layout in KVCacheLayout} == set(ORDERS)


@pytest.mark.parametrize("transport", ["mapped", "ring"])
@pytest.mark.parametrize(
    ("case", "order"), [(case, order) for case, (_, orders) in CASES.items() for order in orders]
)
def test_a_hit_restores_its_blocks_exactly_and_touches_no_other_byte(
    server, case, order, transport
):
    if configs.RELEASE < 29 and (order != "LBHNC" or case not in PLAIN_PAGES):
        pytest.skip("each backend had a layout of its own")
    if configs.RELEASE < 30 and case in ("sliding window", "recurrent"):
        pytest.skip("several groups are cached from 0.30")
    server.clear()
    config = configs.make_config(
        layout=order,
        prefix_caching=case == "recurrent",
        settings={"kvshm.port": server.port, "kvshm.transport": transport},
    )
    layers = {f"layers.{number}": layer for number, layer in enumerate(CASES[case][0])}
    (cache_config,) = cache_configs = configs.plan_caches(config, [layers], spare_blocks=20)
    kernel_block_tokens = 4 if case == "kernel blocks" else None
    live, before, expected = (
        configs.allocate(config, cache_config, kernel_block_tokens) for _ in range(3)
    )
    groups = [list(group.layer_names) for group in cache_config.kv_cache_groups]
    scheduler = configs.make_scheduler(config, cache_configs)
    if case == "shared layers":
        _share(live, cache_config.kv_cache_groups[0], "layers.2", "layers.0")
    worker = KVShmConnector(config, KVConnectorRole.WORKER, cache_config)
    try:
        worker.register_kv_caches(live)
        _memory(before).copy_(_memory(live).random_())
        stores = [job for jobs in _serve(scheduler, worker, "a") for job in jobs.stores]
        assert scheduler.reset_prefix_cache()
        scheduler.kv_cache_manager.block_pool.get_new_blocks(5)  # so the hit lands elsewhere
        _memory(expected).copy_(_memory(live).random_())
        # On a busy machine an answer may come too late, which is a miss.
        attempts = (_serve(scheduler, worker, f"b{number}") for number in range(5))
        load = next(job for steps in attempts for jobs in steps for job in jobs.loads)
    finally:
        worker.shutdown()
        scheduler.shutdown()

    stored_bytes = 0
    for number, (names, destinations) in enumerate(zip(groups, load.block_ids, strict=True)):
        sources = [block for job in stores for block in job.block_ids[number]]
        for name in names:
            old, new = (_by_block(tensors[name], cache_config) for tensors in (before, expected))
            new[destinations] = old[sources[-len(destinations) :]]
            stored_bytes += len(sources) * old[0].numel()
    assert torch.equal(_memory(live), _memory(expected))
    padding_bytes = 64 * server.status()["chunks"]
    assert stored_bytes <= server.status()["used_bytes"] < stored_bytes + padding_bytes


def _share(tensors, group, name, target):
    tensors[name] = tensors[target]
    configs.adapter.share_layer(group, name, target)


def _memory(tensors):
    return torch.empty(0, dtype=torch.uint8).set_(tensors["layers.0"].untyped_storage())


def _by_block(tensor, cache_config):
    return tensor.view(torch.uint8).unflatten(0, (cache_config.num_blocks, -1))


def _serve(scheduler, worker, name):
    """Run a request through steps that compute nothing, and return their jobs."""
    request = configs.make_request(scheduler, name, range(1, 66))
    scheduler.add_request(request)
    steps = []

    def step():
        output = scheduler.schedule()
        steps.append(output.kv_connector_metadata)
        worker.bind_connector_metadata(output.kv_connector_metadata)
        worker.start_load_kv(None)
        worker.wait_for_save()
        ends = request.num_computed_tokens >= request.num_tokens
        sampled = [[1] * ends for _ in output.num_scheduled_tokens]
        scheduler.update_from_output(output, report(worker, output, sampled))
        return not scheduler.has_requests()

    wait_until(step)
    return steps
