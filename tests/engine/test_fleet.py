import shutil

import pytest

from tests.engine.harness import connector, prompt, same_output
from tests.l2 import valkeys
from tests.l2.support import PATIENT, flushed

pytestmark = [pytest.mark.full, pytest.mark.vllm, pytest.mark.timeout(600)]


@pytest.mark.parametrize("nodes", [1, 3], ids=["standalone", "cluster"])
def test_engines_with_their_own_servers_and_copies_of_the_weights_share_through_a_valkey(
    nodes, host, llama, uncached, start_server, tmp_path
):
    with valkeys.Store(tmp_path, nodes) as store:
        for name, cached_tokens in ("first", 0), ("second", 768):
            server = start_server("--l2", store.url, *PATIENT)
            model = str(shutil.copytree(llama, tmp_path / name))
            config = connector(server.url, weights="content")
            with host.start(model, kv_transfer_config=config) as engine:
                reply = engine.ask(prompt(0))
            assert reply.cached_tokens == cached_tokens
            assert same_output(reply, uncached.ask(prompt(0)))
            assert flushed(server)["l2_fetched_chunks_total"] == cached_tokens // 256
