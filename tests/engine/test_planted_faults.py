"""An exception inside the connector of a real engine. The simulation plants one in every hook."""

from unittest.mock import Mock

import pytest

from tests.engine import inside
from tests.engine.harness import prompt, same_output
from tests.support.servers import wait_until

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(600)]


def plant(side, hook):
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    connector = (
        inside.core().scheduler.connector if side == "scheduler" else get_kv_transfer_group()
    )
    setattr(getattr(connector, f"{side}_side"), hook, Mock(side_effect=KeyError("planted")))


def held_blocks():
    pool = inside.core().scheduler.kv_cache_manager.block_pool
    return [block.block_id for block in pool.blocks if block.ref_cnt and not block.is_null]


@pytest.mark.parametrize(
    ("side", "hook"), [("scheduler", "build_connector_meta"), ("worker", "get_transfer_results")]
)
def test_requests_come_out_right_and_the_engine_says_that_it_runs_uncached(
    host, llama, uncached, server, side, hook
):
    prompts = [prompt(seed) for seed in range(3)]
    with host.start(llama, server.url) as engine:
        engine.ask_all(prompts[:2])
        assert engine.ask_afresh(prompts[0]).cached_tokens == 768
        engine.call(inside.reset_prefix_cache)
        engine.call(plant, side, hook)
        engine.planted_faults = 1
        during = engine.ask_all(prompts)
        after = engine.ask_afresh(prompts[0])
        assert engine.call(held_blocks) == []
        wait_until(lambda: [row["state"] for row in server.status()["engines"]] == ["uncached"])
        wait_until(lambda: server.status()["leased_chunks"] == 0)
    expected = uncached.ask_all(prompts)
    assert all(map(same_output, during, expected))
    assert after.cached_tokens == 0 and same_output(after, expected[0])
    assert engine.log.count("KeyError: 'planted'") == 1, "one traceback"
