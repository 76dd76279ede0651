"""The L2 directories and the kept pool that earlier releases filled still hit whole."""

import platform
import shutil

import pytest

from tests.engine.harness import same_output
from tests.engine.release_0_1_0 import cases
from tests.engine.release_0_2_0 import cases as cases_0_2_0
from tests.l2.support import PATIENT, flushed
from tests.support import kept

pytestmark = [
    pytest.mark.timeout(600),
    pytest.mark.skipif(platform.machine() != "x86_64", reason="the objects hold x86 pages"),
]


@pytest.mark.vllm
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.full if name == "distinct_ranks" else ())
        for name in cases.ENGINES
    ],
)
def test_objects_of_release_0_1_0_hit_whole_and_nothing_is_written(
    host, start_server, tmp_path, name
):
    folder = shutil.copytree(cases.FOLDER / "l2", tmp_path / "l2")
    objects = sorted(folder.rglob("*.kv1"))
    server = start_server("--l2", folder.as_uri(), *PATIENT)
    reply = cases.ask(host, name, server.url)
    assert reply.cached_tokens == cases.HIT_TOKENS
    # Another processor may round the stored KV otherwise, which bfloat16 shows.
    assert same_output(reply, cases.ask(host, name), 0.1 if name == "adapter" else 1e-3)
    status = flushed(server)
    assert (status["stored_chunks_total"], status["l2_written_chunks_total"]) == (0, 0)
    assert sorted(folder.rglob("*.kv1")) == objects


@pytest.fixture
def server_after_0_2_0(start_server, tmp_path):
    """It has one prompt of each set-up in its kept pool alone, and another in L2 alone."""
    folder = shutil.copytree(cases_0_2_0.FOLDER / "l2", tmp_path / "l2")
    with kept.unpacked(cases_0_2_0.KEPT_POOL) as name:
        flags = "--keep-l1", name, "--l2", folder.as_uri(), *PATIENT
        server = start_server(*flags, **cases_0_2_0.SERVER)
        yield server
        server.close()


def assert_nothing_was_stored(server):
    assert flushed(server)["stored_chunks_total"] == 0
    assert "WARNING" not in server.log


@pytest.mark.vllm
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name == "shared_shards" else pytest.mark.full)
        for name in cases_0_2_0.ENGINES
    ],
)
def test_an_engine_hits_the_kept_pool_and_the_objects_of_release_0_2_0(
    host, server_after_0_2_0, name
):
    prompts = [cases_0_2_0.IN_KEPT_POOL, cases_0_2_0.IN_L2]
    replies = cases_0_2_0.ask(host, name, prompts, server_after_0_2_0.url)
    assert [reply.cached_tokens for reply in replies] == [cases_0_2_0.HIT_TOKENS] * 2
    for reply, expected in zip(replies, cases_0_2_0.ask(host, name, prompts), strict=True):
        assert same_output(reply, expected, 0.1 if name == "adapter" else 1e-3)
    assert_nothing_was_stored(server_after_0_2_0)


@pytest.mark.parametrize("name", cases_0_2_0.LIBRARY_KV)
def test_the_library_hits_the_kept_pool_and_the_objects_of_release_0_2_0(server_after_0_2_0, name):
    for tokens in cases_0_2_0.IN_KEPT_POOL, cases_0_2_0.IN_L2:
        with cases_0_2_0.library_client(server_after_0_2_0.url, name) as (client, layers):
            expected = [layer.clone() for layer in layers]
            for layer in layers:
                layer.zero_()
            loaded = client.retrieve(tokens, cases_0_2_0.BLOCK_IDS).result(60)
        assert loaded == cases_0_2_0.HIT_TOKENS
        assert all(layer.equal(right) for layer, right in zip(layers, expected, strict=True))
    assert_nothing_was_stored(server_after_0_2_0)
