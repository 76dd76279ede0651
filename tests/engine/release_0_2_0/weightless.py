"""Whole keys, read from the names of the L2 objects that each kind of engine stores.

The engines have vLLM's own scheduler and tensors, the real connector and a real server. They run
no model, so they work on releases of vLLM that have no build for a CPU.
"""

import os
import tempfile
import time
import zlib
from typing import NamedTuple

from tests.engine.release_0_1_0 import cases as earlier
from tests.l2.support import flushed
from tests.support.servers import ServerProcess

_CHUNK_TOKENS = 8
_PROMPT_TOKENS = 11  # one chunk, and as far as any drafter looks ahead
_FULL, _MLA = {"kind": "full"}, {"kind": "mla", "head_size": 2}
_SLIDING, _STATE = {"kind": "sliding", "window": 4}, {"kind": "recurrent", "padded_bytes": 32}


class Kind(NamedTuple):
    layers: tuple = (_FULL,)  # arguments of the simulation's `Layer`
    options: dict | None = None  # of its `make_config`
    request: dict | None = None  # of its `make_request`
    draft: str | None = None
    since: str = ""  # the first release of vLLM on which kvshm caches it


KINDS = {
    "full attention": Kind(),
    "odd blocks": Kind((_FULL | {"block_tokens": 3},)),
    "sliding window": Kind((_SLIDING,)),
    "MLA": Kind((_MLA,)),
    "full and sliding": Kind((_FULL, _SLIDING | {"window": 20}), since="0.30"),
    "recurrent": Kind((_STATE, _FULL), since="0.30"),
    "ring": Kind(({"kind": "ring"}, _FULL), since="0.30"),
    "replayed window": Kind((_FULL, {"kind": "replayed", "window": 8}), since="0.35"),
    "distinct ranks": Kind(options={"tensor_ranks": 2}),
    "shared shards": Kind(options={"tensor_ranks": 4}),
    "MLA over ranks": Kind((_MLA,), {"tensor_ranks": 2}),
    "decode context": Kind(options={"tensor_ranks": 4, "decode_context_ranks": 2}),
    "pipeline": Kind((_FULL, _FULL), {"pipeline_ranks": 2}),
    "ngram": Kind(draft="ngram"),
    "draft model": Kind((_FULL, _FULL), draft="draft_model"),
    "EAGLE": Kind((_FULL, _FULL), draft="eagle", since="0.34"),
    "MTP": Kind((_FULL, _FULL), draft="mtp", since="0.34"),
    "salt": Kind(request={"cache_salt": "a"}),
    "tags": Kind(request={"params": {"kvshm.tag.tenant": "a", "lmcache.tag.round": 2}}),
    "adapter": Kind(request={"lora_request": earlier.ADAPTER}),
    "adapter and tag": Kind(
        request={"lora_request": earlier.ADAPTER, "params": {"kvshm.tag.tenant": "a"}}
    ),
}


def stored_objects(host, release, scratch):
    """For each kind of engine, the sizes in bytes of the objects that it stores, by their names."""
    folder, found = scratch / "l2", {}
    server = ServerProcess(scratch / "log", "--l2", folder.as_uri(), chunk_size=_CHUNK_TOKENS)
    try:
        with host.fork() as process:
            process.call(_prepare, release, scratch)
            for name in (name for name, kind in KINDS.items() if release >= kind.since):
                before = set(folder.rglob("*.kv1"))
                process.call(_serve_a_prompt, name, server.url)
                flushed(server)
                objects = sorted(set(folder.rglob("*.kv1")) - before)
                assert objects, f"{name} stored nothing:\n{process.log[-4000:]}"
                found[name] = {path.stem: path.stat().st_size for path in objects}
    finally:
        server.close()
    return found


def _prepare(release, scratch):
    earlier.hide_this_machine()
    if release < "0.29":
        os.environ["PYTHONHASHSEED"] = "0"  # else vLLM draws its first block's parent at random
    tempfile.tempdir = str(scratch)  # the process is killed, so it removes nothing


def _serve_a_prompt(name, url):
    from tests.simulation import configs  # isort: skip (it sets vLLM's environment)
    from vllm.lora.request import LoRARequest

    kind = KINDS[name]
    scheduler, workers = _start(kind, url)
    fields = dict(kind.request or {})
    if "lora_request" in fields:
        fields["lora_request"] = LoRARequest(**fields["lora_request"])
    # Each kind has a prompt of its own, so that it stores even if it shares another's namespace.
    prompt = [zlib.crc32(f"{name} {n}".encode()) % 4096 for n in range(_PROMPT_TOKENS)]
    scheduler.add_request(configs.make_request(scheduler, name, prompt, 4, **fields))
    deadline = time.monotonic() + 60
    while scheduler.has_requests():
        assert time.monotonic() < deadline, "the engine hangs"
        _step(scheduler, workers)
        time.sleep(0.001)
    for connector in scheduler.connector, *workers:
        connector.shutdown()


def _start(kind, url):
    from tests.simulation import configs  # isort: skip
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole

    options = {"prefix_caching": True, "settings": {"kvshm.server_urls": url}}
    config = configs.make_config(**options, **kind.options or {})
    real = {"kv_connector_module_path": "kvshm.connector.vllm.connector"}
    config = configs.changed(config, kv_transfer_config=real)
    if kind.draft:
        config = configs.speculating(config, kind.draft)
    layers = {f"layers.{n}": configs.Layer(**layer) for n, layer in enumerate(kind.layers)}
    if config.parallel_config.pipeline_parallel_size > 1:
        layers_by_rank = [{name: layer} for name, layer in layers.items()]
    else:
        layers_by_rank = [layers] * config.parallel_config.world_size
    cache_configs = configs.plan_caches(config, layers_by_rank, spare_blocks=20)
    scheduler, workers = configs.make_scheduler(config, cache_configs), []
    for rank, cache_config in enumerate(cache_configs):
        own = configs.changed(config, parallel_config={"rank": rank})
        worker = KVConnectorFactory.create_connector(own, KVConnectorRole.WORKER, cache_config)
        worker.register_kv_caches(configs.allocate(own, cache_config))
        workers.append(worker)
    return scheduler, workers


def _step(scheduler, workers):
    from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator

    from tests.simulation.engine import report

    output = scheduler.schedule()
    requests = [scheduler.requests[name] for name in output.num_scheduled_tokens]
    sampled = [[1] if each.num_computed_tokens >= each.num_tokens else [] for each in requests]
    for worker in workers:
        worker.bind_connector_metadata(output.kv_connector_metadata)
        worker.start_load_kv(None)
        worker.wait_for_save()
    results = [report(worker, output, sampled) for worker in workers]
    scheduler.update_from_output(output, KVOutputAggregator(len(workers)).aggregate(results))
