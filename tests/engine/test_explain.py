"""`explain` and the time saved, on a real engine."""

import pytest

from tests.engine import inside
from tests.engine.harness import prompt
from tests.l2.support import PATIENT, flushed
from tests.support.servers import wait_until

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(600)]

EXPLAIN = {"options": {"kvshm.explain": True}}


def test_replies_add_up_to_the_servers_counts(host, llama, start_server, tmp_path):
    server = start_server("--l2", (tmp_path / "l2").as_uri(), *PATIENT)
    with host.start(llama, server.url) as engine:
        first = engine.ask(prompt(0), **EXPLAIN)
        flushed(server)
        server.clear()
        head = engine.ask_afresh(prompt(0)[:400], **EXPLAIN)
        whole = engine.ask(prompt(0), **EXPLAIN)
        engine.call(inside.reset_prefix_cache)
        batch = engine.ask_all([prompt(0)[:600] + prompt(n, 300) for n in range(1, 5)], **EXPLAIN)
        replies = [reply.params["kvshm"] for reply in (first, head, whole, *batch)]
        assert engine.ask([5]).params is None
    assert [tuple(reply.values()) for reply in replies[:3]] == [
        (0, 0, 0, 1000, "new"),
        (0, 256, 256, 144, None),
        (384, 384, 384, 232, None),
    ]
    for reply in replies[3:]:
        assert reply["own_tokens"] + reply["loaded_tokens"] + reply["computed_tokens"] == 900
        assert (reply["l2_tokens"], reply["computed_tokens"], reply["reason"]) == (0, 388, "new")
    loaded = sum(reply["loaded_tokens"] for reply in replies)
    wait_until(lambda: server.status()["loaded_tokens_total"] == loaded >= 256 + 384 + 512)
    status = server.status()
    assert status["saved_seconds_total"] >= status["l2_saved_seconds_total"] >= 0
