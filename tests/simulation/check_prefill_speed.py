"""The engine's speed of prefill is measured through vLLM's own hooks."""

import pytest

from tests.simulation.serving import start


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_the_measured_speed_is_the_models(host, async_scheduling):
    engine = start(host, step_tokens=32, async_scheduling=async_scheduling)
    (connector,) = engine.connectors
    update = engine.scheduler.update_from_output

    def update_after_computing(output, result):
        host.now += output.total_num_scheduled_tokens / 100
        return update(output, result)

    engine.scheduler.update_from_output = update_after_computing
    for number in range(3):
        engine.add(f"request-{number}", [number] * 64, 2)
        while engine.busy:
            engine.step()
            host.run_copies()
        host.pass_time(5)
    assert connector.scheduler_side.prefill_speed.tokens_per_s == pytest.approx(100, rel=0.1)
