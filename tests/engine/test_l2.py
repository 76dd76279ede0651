import contextlib

import pytest

from tests.engine import inside
from tests.engine.harness import prompt, same_output
from tests.l2 import endpoints
from tests.l2.support import PATIENT, flushed, restart

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(600)]


@pytest.mark.parametrize("kind", ["directory", pytest.param("bucket", marks=pytest.mark.full)])
def test_an_engine_hits_l2_after_a_restart_but_not_after_its_reset(
    kind, host, other_host, llama, uncached, start_server, tmp_path
):
    with contextlib.ExitStack() as stack:
        if kind == "bucket":
            port = stack.enter_context(endpoints.seaweedfs(tmp_path, "bucket"))
            server = start_server("--l2", "s3://bucket", *PATIENT, env=endpoints.environment(port))
        else:
            server = start_server("--l2", (tmp_path / "l2").as_uri(), *PATIENT)
        with host.start(llama, server.url) as engine:
            engine.ask(prompt(0), max_tokens=40)
        assert flushed(server)["l2_written_chunks_total"] == 3
        restart(server)
        engine = stack.enter_context(other_host.start(llama, server.url))
        reply = engine.ask(prompt(0))
        assert reply.cached_tokens == 768 and same_output(reply, uncached.ask(prompt(0)))
        assert flushed(server)["l2_written_chunks_total"] == 0
        server.clear()
        engine.call(inside.reset_prefix_cache, reset_connector=True)
        assert engine.ask(prompt(0)).cached_tokens == 0
