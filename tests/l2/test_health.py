"""Each cause of a failure reaches the log, and no endpoint can fill it."""

import logging
import types

import pytest

from kvshm.server.l2 import health


@pytest.fixture
def lines_after(monkeypatch, caplog):
    """Returns what is logged of one outcome every ten seconds. None is a success."""
    clock = types.SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(health, "time", clock)
    caplog.set_level(logging.INFO, health.log.name)

    def run(reasons):
        state = health.Health()
        for reason in reasons:
            state.failed("writing", reason) if reason else state.worked("writing")
            clock.now += 10
        return [message.rpartition(": ")[2] for message in caplog.messages]

    return run


def test_a_cause_that_follows_another_is_logged_once(lines_after):
    assert lines_after(["no answer", *["wrong password"] * 100]) == ["no answer", "wrong password"]


@pytest.mark.parametrize("reason", ["no answer", "full"])
def test_a_failure_soon_after_a_recovery_is_not_left_unsaid(lines_after, reason):
    lines = lines_after(["no answer", None, *[reason] * 100])
    assert lines == ["no answer", "L2 works again", reason]


def test_an_endpoint_that_comes_and_goes_gets_a_warning_a_minute_at_most(lines_after):
    assert 1 < lines_after(["no answer", None] * 30).count("no answer") <= 10
