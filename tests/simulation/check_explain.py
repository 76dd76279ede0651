"""`explain`, the debug line and the time saved, through vLLM's own scheduler."""

import logging

import pytest

from kvshm.shm_layout.errors import Error
from tests.simulation.configs import RELEASE
from tests.simulation.serving import PROMPT, evict, names, run, serve, serve_and_evict, start

EXPLAIN = {"kvshm.explain": True}


def reply_params(engine, prompt=PROMPT, params=EXPLAIN, meanwhile=None, **fields):
    """The `kv_transfer_params` that vLLM gives its front end for the request."""
    update, found = engine.scheduler.update_from_output, []

    def noting(*arguments):
        outputs = update(*arguments)
        found.extend(it for each in outputs.values() for it in each.outputs if it.finished)
        return outputs

    engine.scheduler.update_from_output = noting
    engine.jobs.clear()
    engine.add(next(names), prompt, 1, params, **fields)
    if meanwhile:
        meanwhile()
    run(engine)
    engine.scheduler.update_from_output = update
    (output,) = found
    return output.kv_transfer_params


def explained(engine, prompt=PROMPT, params=None, **options):
    """Own, loaded and computed tokens, and the reason."""
    reply = reply_params(engine, prompt, EXPLAIN | (params or {}), **options)["kvshm"]
    assert reply.pop("l2_tokens") == 0
    return tuple(reply.values())


def status(host):
    host.run_copies()
    return host.server.service.status()


def test_a_reply_says_where_its_tokens_came_from(host):
    engine = start(host, prefix_caching=True, step_tokens=20)
    assert explained(engine) == (0, 0, 35, "new")
    assert explained(engine) == (32, 0, 3, None)
    evict(engine)
    assert explained(engine, PROMPT[:13]) == (0, 8, 5, None)
    assert explained(engine, PROMPT + [7] * 10) == (12, 20, 13, "new")
    assert status(host)["loaded_tokens_total"] == 28
    assert reply_params(engine, params=None) is None
    assert reply_params(engine, params={"kvshm.explain": "false"}) is None


def test_the_reason_is_that_of_the_chunk_after_the_longer_hit(host):
    host.l1_bytes = 4 * 64  # one prompt
    host.start()
    engine = start(host, prefix_caching=True)
    serve(engine)
    serve(engine, [9] * 35)
    unstored = {"kvshm.skip_save": True}
    assert explained(engine, PROMPT + [7] * 10, unstored) == (32, 0, 13, "new")
    evict(engine)
    assert explained(engine, PROMPT + [7] * 10, unstored) == (0, 0, 45, "evicted")


@pytest.mark.parametrize(
    ("params", "reason"), [({"kvshm.skip_load": 1}, "skipped"), ({"kvshm.skip": 1}, "bad_option")]
)
def test_a_request_that_may_not_load_learns_why(host, params, reason):
    engine = start(host)
    serve_and_evict(engine)
    assert explained(engine, params=params) == (0, 0, 35, reason)


def test_a_failed_load_counts_as_computed(host):
    engine = start(host)
    serve_and_evict(engine)

    def kill_the_server_under_the_load():
        engine.copy_chance = 0
        run(engine, lambda: any(jobs.loads for jobs in engine.jobs))
        host.kill()
        engine.copy_chance = 1
        for _ in range(50):  # until its blocks are safe from the dead server
            host.pass_time(0.1)

    assert explained(engine, meanwhile=kill_the_server_under_the_load) == (0, 0, 35, "load_failed")
    evict(engine)
    assert explained(engine) == (0, 0, 35, "no_server")


def test_an_engine_that_runs_uncached_says_so(host):
    engine = start(host)
    engine.connectors[0].give_up(Error("its model cannot be cached"))
    assert explained(engine) == (None, 0, None, "engine")


def test_a_reply_tells_nothing_of_another_salt(host):
    engine = start(host, prefix_caching=True)
    serve(engine, cache_salt="ann")
    assert explained(engine, cache_salt="bob") == (0, 0, 35, "new")


@pytest.mark.parametrize("tags", [{}, {"kvshm.tag.user": "bob"}])
def test_a_reply_is_the_same_whether_or_not_another_tag_has_asked(host, tags):
    engine = start(host, prefix_caching=True)
    serve(engine, params={"kvshm.tag.user": "ann"})
    replies = [explained(engine, prompt, tags) for prompt in (PROMPT, [9] * 35)]
    assert replies == [(None, 0, None, "new")] * 2


@pytest.mark.skipif(RELEASE < 30, reason="a MultiConnector's members are cached from 0.30")
@pytest.mark.parametrize("members", [(None, "Replying"), ("Replying", None)])
def test_the_explanation_stands_beside_another_connectors_parameters(host, members):
    engine = start(host, members=members)
    serve_and_evict(engine)
    params = reply_params(engine)
    assert (params["remote_host"], params["kvshm"]["loaded_tokens"]) == ("there", 32)


def test_debug_logging_explains_every_request_and_lookup(host, caplog, monkeypatch):
    engine, log = start(host), logging.getLogger("kvshm")
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    monkeypatch.setattr(log, "propagate", False)
    with caplog.at_level(logging.DEBUG, "kvshm"):
        serve_and_evict(engine, PROMPT[:17])
        request = engine.add("a\nline", PROMPT)
        run(engine)
    counts = "own_tokens 0, loaded_tokens 16, l2_tokens 0, computed_tokens 19, reason new"
    assert f"kvshm: request {request.request_id!r}: {counts}" in caplog.messages
    assert any(line.endswith("found 16, 0 of them in L2; new up to 32") for line in caplog.messages)


def test_loads_save_their_prefill_once_the_engine_knows_its_speed(host):
    serve(start(host))
    engine = start(host, step_tokens=32)
    update = engine.scheduler.update_from_output

    def update_after_computing(output, result):
        host.now += output.total_num_scheduled_tokens / 100
        return update(output, result)

    engine.scheduler.update_from_output = update_after_computing
    assert serve_and_evict(engine) == 32
    assert status(host)["saved_seconds_total"] == 0
    serve(engine, [9] * 64, 2)
    assert status(host)["saved_seconds_total"] == pytest.approx(0.32, rel=0.1)
    serve(engine, [8] * 64, 2)
    assert serve_and_evict(engine) == 32
    assert status(host)["saved_seconds_total"] == pytest.approx(0.64, rel=0.1)
