"""The connector's statistics, through the loggers of each supported vLLM."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from kvshm.transport.copy.plan import Direction

pytestmark = [pytest.mark.vllm, pytest.mark.full, pytest.mark.timeout(300)]


def report_through_vllm():
    from types import SimpleNamespace

    import msgspec
    import prometheus_client
    import vllm
    from vllm.config import KVTransferConfig
    from vllm.distributed.kv_transfer.kv_connector.v1 import metrics

    from kvshm.connector.vllm import plugin
    from kvshm.connector.vllm.stats import Recorder

    plugin.register()
    config = KVTransferConfig(kv_connector="KVShmConnector", kv_role="kv_both")
    labels = {0: ["0"], 1: ["1"]}
    prom = metrics.KVConnectorProm(SimpleNamespace(kv_transfer_config=config), ["engine"], labels)
    line = metrics.KVConnectorLogging(config)
    first, second, scheduler = Recorder(), Recorder(counts_tokens=False), Recorder()
    for _ in range(2):
        first.transfer(Direction.LOAD, 512, 0.002)
        second.transfer(Direction.LOAD, 512, 0.004)
        second.transfer(Direction.STORE, None, 1.0)
        scheduler.waited_for_lookup(0.0005)
        scheduler.condition("private", connected=True)
        stats = first.take().aggregate(second.take()).aggregate(scheduler.take())
        data = msgspec.msgpack.decode(msgspec.msgpack.encode(stats.to_dict()))
        line.observe(data)
        prom.observe(data, 1)
    scheduler.condition("private", connected=True)
    assert first.take() is second.take() is scheduler.take() is None  # a quiet step sends nothing
    print("release", vllm.__version__)
    line.log(lambda form, text: print(text))
    print(prometheus_client.generate_latest().decode())


@pytest.mark.parametrize("release", ["0.32", "0.36"])
def test_two_ranks_and_a_scheduler_add_up_in_the_log_line_and_the_metrics(release):
    env = os.environ | {"VLLM_TARGET_DEVICE": "cpu"}
    if release == "0.36":
        env["PYTHONPATH"] = str(Path(sys.prefix, "extras", "vllm-0.36"))
    command = [sys.executable, "-c", f"import {__name__} as test; test.report_through_vllm()"]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], env=env, text=True)
    assert f"release {release}" in output
    assert {
        "kvshm_connected=1, kvshm_loads=4, kvshm_load_mean_ms=3.0, kvshm_load_tokens=1024, "
        "kvshm_lookup_wait_ms=1.0, kvshm_state=private, kvshm_store_failures=2",
        'vllm:kvshm_load_tokens_total{engine="0"} 0.0',
        'vllm:kvshm_load_tokens_total{engine="1"} 1024.0',
        'vllm:kvshm_load_seconds_bucket{engine="1",le="0.0025"} 2.0',
        'vllm:kvshm_load_seconds_count{engine="1"} 4.0',
        'vllm:kvshm_store_failures_total{engine="1"} 2.0',
        'vllm:kvshm_connected{engine="1"} 1.0',
        'vllm:kvshm_state{engine="1",state="private"} 1.0',
        'vllm:kvshm_state{engine="1",state="caching"} 0.0',
    } <= set(output.splitlines())
