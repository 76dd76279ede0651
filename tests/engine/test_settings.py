"""Each connector setting's effect on a real engine, and the counts that it gives vLLM."""

import json
import os
import runpy
import sys
import time
from pathlib import Path

import pytest

from kvshm.transport.routes.route import Direct
from tests.engine import inside
from tests.engine.harness import ENGINE_OPTIONS, connector, prompt, same_output
from tests.support.servers import wait_until

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(600)]


def kvshm_metrics():
    inside.llm.llm_engine.do_log_stats()
    return {
        found.labels.get("state", found.name.removeprefix("vllm:kvshm_")): found.count
        if hasattr(found, "sum")
        else found.value
        for found in inside.llm.get_metrics()
        if found.name.startswith("vllm:kvshm_")
    }


def slow_down_copies(seconds):
    begin = Direct.begin
    Direct.begin = lambda *arguments: (time.sleep(seconds), begin(*arguments))[1]


def run_example(name, *arguments):
    sys.argv = [str(Path(__file__).parents[2] / "examples" / name), *arguments]
    runpy.run_path(sys.argv[0], run_name="__main__")


def test_lmcaches_name_and_keys_have_their_effects(host, llama, server):
    keys = {"host": "tcp://127.0.0.1", "port": str(server.port), "save_decode_cache": "True"}
    keys |= {"transport": "ring", "mp_transfer_mode": "auto"}
    config = {
        "kv_connector": "LMCacheMPConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {f"lmcache.mp.{name}": value for name, value in keys.items()},
    }
    with host.start(llama, kv_transfer_config=config) as engine:
        engine.ask(prompt(0, 500), max_tokens=20)
        status = server.status()
        assert status["chunks"] == 2  # the second ends in generated tokens
        assert [client["route"] for client in status["client_details"]] == ["ring"]
        assert engine.log.count("answering to the name LMCacheMPConnector") == 1
        assert ["mp_transfer_mode is not needed" in line for line in engine.warnings] == [True]


def test_counts_reach_vllms_log_and_metrics_and_a_late_load_ends_at_mq_timeout(host, llama, server):
    config = connector(server.url, mq_timeout="3")
    with host.start(llama, kv_transfer_config=config, disable_log_stats=False) as engine:
        computed = engine.ask(prompt(0))
        assert engine.ask_afresh(prompt(0)).cached_tokens == 768
        metrics = engine.call(kvshm_metrics)
        assert metrics.pop("lookup_wait_seconds") >= 0
        assert metrics == {
            "store_tokens": 768,
            "store_seconds": 1,
            "store_failures": 0,
            "load_tokens": 768,
            "load_seconds": 1,
            "load_failures": 0,
            "connected": 1,
            "caching": 1,
            "private": 0,
            "uncached": 0,
        }
        assert "kvshm_loads=1, kvshm_load_mean_ms=" in engine.log

        engine.call(slow_down_copies, 5)
        assert same_output(engine.ask_afresh(prompt(0)), computed)
        metrics = engine.call(kvshm_metrics)
        assert (metrics["load_failures"], metrics["load_tokens"]) == (1, 768)

        server.stop()
        wait_until(lambda: any("running uncached" in line for line in engine.warnings))
        engine.ask(prompt(1))
        assert engine.call(kvshm_metrics)["connected"] == 0


def test_heartbeat_interval_sets_how_soon_an_idle_engine_finds_a_stopped_server(
    host, llama, server
):
    def start(seconds):
        return host.start(
            llama, kv_transfer_config=connector(server.url, heartbeat_interval=seconds)
        )

    with start(1000) as seldom, start(0.1) as often:
        server.pause()
        wait_until(lambda: often.warnings, 60)
        time.sleep(0.5)
        assert not seldom.warnings
        server.resume()


def test_the_offline_example_hits_on_its_second_run(host, llama):
    options = {name: value for name, value in ENGINE_OPTIONS.items() if "prefix" not in name}
    with host.fork() as process:
        process.call(run_example, "offline_vllm.py", os.fspath(llama), json.dumps(options))
        first, second = (line for line in process.log.splitlines() if " run: " in line)
    assert first.startswith("first run: 0 cached tokens, output [")
    assert second == first.replace("first run: 0", "second run: 768")
