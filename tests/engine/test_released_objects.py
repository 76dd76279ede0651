"""An L2 directory that release 0.1.0 filled under real vLLM still hits whole."""

import platform
import shutil

import pytest

from tests.engine.harness import same_output
from tests.engine.release_0_1_0 import cases
from tests.l2.support import PATIENT, flushed

pytestmark = [
    pytest.mark.vllm,
    pytest.mark.timeout(600),
    pytest.mark.skipif(platform.machine() != "x86_64", reason="the objects hold x86 pages"),
]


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
