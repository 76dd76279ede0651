from types import SimpleNamespace

import pytest

from kvshm.connector.vllm.scheduler.prefill_speed import PrefillSpeed


@pytest.fixture
def time():
    return SimpleNamespace(now=0.0)


@pytest.fixture
def speed(time):
    return PrefillSpeed(8192, lambda: time.now)


def run_step(speed, time, seconds, *tokens):
    speed.step_scheduled(tokens)
    time.now += seconds
    speed.step_ended()


def test_decoding_small_prefills_and_idle_time_do_not_count(speed, time):
    run_step(speed, time, 1, *[4] * 500)
    run_step(speed, time, 1, 100)
    assert (speed.tokens_per_s, speed.seconds_for(1000)) == (None, None)
    time.now += 60
    run_step(speed, time, 2, 900, 100, 1)
    assert (speed.tokens_per_s, speed.seconds_for(1000)) == (500, 2)


def test_a_warm_up_is_outvoted_and_a_lasting_change_is_followed(speed, time):
    run_step(speed, time, 30, 1000)
    run_step(speed, time, 1, 1000)
    assert speed.tokens_per_s == 1000
    for _ in range(100):
        run_step(speed, time, 1, 1000)
    for _ in range(40):
        run_step(speed, time, 4, 1000)
    assert speed.tokens_per_s == 250


@pytest.mark.parametrize("ends", [(1, 2, 3), (2, 3, 3)], ids=["in time", "each a step late"])
def test_steps_that_are_scheduled_ahead_are_not_timed_twice(speed, time, ends):
    speed.step_scheduled([1000])
    for time.now, next_tokens in zip(ends, (1000, 1000, 1), strict=True):
        speed.step_scheduled([next_tokens])
        speed.step_ended()
    speed.step_ended()
    assert speed.tokens_per_s == 1000
