"""vLLM's process checkpoints, which must hold no connection and may be restored many times."""

import pytest

from tests.simulation import configs  # isort: skip (it sets vLLM's environment)

from tests.simulation.check_requests import serve_image
from tests.simulation.check_status import rows
from tests.simulation.configs import Layer
from tests.simulation.serving import serve_and_evict, start

pytestmark = pytest.mark.skipif(configs.RELEASE < 36, reason="it has no hooks for them")


def checkpoint(engine):
    """Run vLLM's own steps, and return the sessions that the server has between the two halves."""
    from vllm.v1.engine import checkpoint_resources

    assert engine.scheduler.connector.supports_checkpoint(engine.config)
    engine.core.pause_scheduler(clear_cache=False)
    checkpoint_resources.prepare(engine.core, release_weights=False)
    engine.host.run_copies()
    engine.host.pass_time(0.1)
    sessions = list(engine.host.server.service.sessions.present())
    checkpoint_resources.restore(engine.core, False, "restored")
    engine.core.resume_scheduler()
    return sessions


def test_an_engine_leaves_the_server_and_comes_back_under_its_new_name(host):
    engine = start(host)
    serve_and_evict(engine)
    assert not checkpoint(engine)
    assert [serve_and_evict(engine) for _ in range(2)] == [0, 32]
    (row,) = rows(host)
    assert row["engine"].startswith("restored") and row["state"] == "private"


def test_two_copies_of_one_checkpoint_share_nothing(host, monkeypatch):
    with monkeypatch.context() as patch:  # all that was drawn before a checkpoint is in each copy
        patch.setattr("secrets.token_bytes", bytes)
        copies = [start(host), start(host)]
        for engine in copies:
            engine.scheduler.reset_connector_cache()
            engine.scheduler.connector.checkpoint_prepare()
    for engine in copies:
        engine.scheduler.connector.checkpoint_restore()
    assert [serve_and_evict(engine) for engine in copies * 2] == [0, 0, 32, 32]


def test_restored_engines_share_new_weights_but_no_media(host):
    engines = [start(host), start(host)]
    for engine in engines:
        checkpoint(engine)
        engine.core.reload_weights(1)
    assert [serve_image(engine, "c" * 64) for engine in engines * 2] == [0, 0, 32, 32]
    assert [serve_and_evict(engine) for engine in engines] == [0, 32]


def test_an_uncached_engine_leaves_too_and_gives_its_reason_again(host):
    engine = start(host, [Layer("chunked", window=16)], prefix_caching=False)
    assert not checkpoint(engine)
    (row,) = rows(host)
    assert row["engine"].startswith("restored") and "ChunkedLocalAttention" in row["reason"]
