"""What the server's status and vLLM's metrics learn of an engine's state."""

from os import getpid
from socket import gethostname

import pytest

from tests.simulation.configs import Layer  # isort: skip (it sets vLLM's environment)

import torch
import vllm

from tests.simulation.serving import serve, start


def rows(host):
    host.run_copies()
    return host.server.service.status()["engines"]


def states(host, engine):
    """On the server, and as the engine's next step reports it."""
    recorded, connector = [], engine.scheduler.connector
    take = connector.get_kv_connector_stats
    connector.get_kv_connector_stats = lambda: recorded.append(stats := take()) or stats
    serve(engine)
    (row,) = rows(host)
    told = [each.data["state"] for each in recorded if each and "state" in each.data]
    return row["state"], told[-1:], row["reason"]


def test_a_reset_makes_an_engine_private_and_a_new_server_hears_of_it(host):
    engine = start(host)
    assert states(host, engine) == ("caching", ["caching"], "")
    engine.scheduler.reset_connector_cache()
    assert rows(host)[0]["state"] == "private"  # without a step
    host.start()
    for _ in range(40):
        host.pass_time(0.1)
    assert rows(host)[0]["reason"].startswith("its connector was reset")
    assert states(host, engine)[:2] == ("private", ["private"])


@pytest.mark.parametrize("found_by", ["scheduler", "worker"])
def test_an_uncached_engine_says_why_on_both_sides(host, found_by):
    engine = start(
        host,
        [Layer("chunked", window=16) if found_by == "scheduler" else Layer()],
        prefix_caching=False,
    )
    if found_by == "worker":
        engine.workers[0].register_kv_caches({"layers.0": torch.zeros(2, 300, 4)})
    state, told, reason = states(host, engine)
    assert (state, told) == ("uncached", ["uncached"])
    assert ("ChunkedLocalAttention" if found_by == "scheduler" else "not paged") in reason


@pytest.mark.parametrize(
    ("options", "attaches"),
    [
        ({"layers": [Layer("chunked", window=16)]}, True),  # only the scheduler can tell
        ({"sections": {"attention_config": {"use_non_causal": True}}}, False),
    ],
)
def test_the_workers_of_an_uncached_engine_keep_nothing_of_the_servers(host, options, attaches):
    def has_workers():
        host.pass_time(0.1)
        host.run_copies()
        return any(session.route for session in host.server.service.sessions.present())

    engine = start(host, prefix_caching=False, **options)
    assert has_workers() == attaches
    serve(engine)
    host.pass_time(0.1)
    assert not has_workers()


def test_an_engine_shows_its_served_name_host_and_process(host):
    start(host, sections={"model_config": {"served_model_name": "chat"}})
    (row,) = rows(host)
    assert [row["served_name"], row["host"], row["pid"]] == ["chat", gethostname(), getpid()]


def test_an_engine_on_an_unknown_release_shows_on_the_server(host, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.99.0")
    state, told, reason = states(host, start(host))
    assert (state, told, "0.99.0" in reason) == ("uncached", [], True)


def test_the_setting_that_differs_is_named_even_once_the_other_engine_has_gone(host):
    first, twin = start(host), start(host)
    serve(first)  # so that only this one knows its workers' layout
    assert [row["differences"] for row in rows(host)] == [[], []]
    for engine in first, twin:
        for connector in engine.scheduler.connector, *engine.workers:
            connector.shutdown()
    host.pass_time(0.1)
    assert serve(start(host, max_tokens=64)) == 0
    expected = [{"setting": "max_model_len", "value": "64", "other_value": "96"}]
    assert rows(host)[-1]["differences"] == expected


def test_a_setting_that_may_be_secret_is_not_shown(host):
    token = "hf_" + "x" * 34
    start(host)
    start(host, sections={"model_config": {"quantization_config": {"token": token}}})
    found = rows(host)
    assert [row["differences"][0]["setting"] for row in found] == ["quantization_config"] * 2
    assert token not in repr(found)
