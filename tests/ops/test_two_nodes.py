"""Real `vllm serve` on two nodes, each with a server. The nodes are processes on loopback."""

import contextlib
import json
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.engine.harness import connector, kvshm_lines, prompt, same_output
from tests.ops.test_serving import ROOT, SMALL_ENGINE, complete, fetch, running
from tests.support.servers import free_port, run_kvshm, wait_until

pytestmark = [
    pytest.mark.vllm,
    pytest.mark.full,
    pytest.mark.timeout(1800),
    pytest.mark.xdist_group("two_nodes"),
]

PROMPT, CHUNKS = prompt(0), 3
_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}
_COMMON = f"{SMALL_ENGINE} --no-enable-prefix-caching --host 127.0.0.1"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Each node's own copy."""
    first, second = (tmp_path_factory.mktemp("node") / "model" for _ in range(2))
    write = "from tests.ops.test_serving import write_model_with_tokenizer as write"
    subprocess.run([sys.executable, "-c", f"{write}; write({str(first)!r})"], cwd=ROOT, check=True)
    shutil.copytree(first, second)
    return first, second


@pytest.fixture(scope="module")
def expected(models, tmp_path_factory):
    """The reply of an engine with no cache."""
    port, log_path = free_port(), tmp_path_factory.mktemp("uncached") / "vllm.log"
    http = f"http://127.0.0.1:{port}"
    with running(f"vllm serve {models[0]} {_COMMON} --port {port}", f"{http}/health", log_path):
        return complete(http, PROMPT)


@contextlib.contextmanager
def two_nodes(models, servers, flags, folder):
    """Yields the first node's URL, and a function that reads its log."""
    port, transfer = free_port(), json.dumps(connector([server.url for server in servers]))
    flags += f" {_COMMON} --kv-transfer-config {shlex.quote(transfer)} --nnodes 2"
    flags += f" --master-addr 127.0.0.1 --master-port {free_port()}"
    flags += f" --distributed-executor-backend mp --data-parallel-rpc-port {free_port()}"
    first = f"vllm serve {models[0]} {flags} --node-rank 0 --port {port}"
    second = f"vllm serve {models[1]} {flags} --node-rank 1 --headless"
    http = f"http://127.0.0.1:{port}"
    first_env, second_env = (_LOOPBACK | {"VLLM_PORT": str(free_port())} for _ in range(2))
    with (
        running(second, None, folder / "second.log", second_env),
        running(first, f"{http}/health", folder / "first.log", first_env) as log,
    ):
        yield http, log


def loads(server):
    transfers = server.status()["transfers"]
    return sum(row["count"] for row in transfers if row["direction"] == "load")


def check_stores(http, servers, expected):
    assert same_output(complete(http, PROMPT), expected)
    wait_until(lambda: all(server.status()["chunks"] == CHUNKS for server in servers))


def check_hits(http, servers, expected):
    before = list(map(loads, servers))
    reply = complete(http, PROMPT)
    assert reply.cached_tokens == CHUNKS * 256 and same_output(reply, expected)
    wait_until(lambda: list(map(loads, servers)) == [count + 1 for count in before])


def wait_for_the_engine(servers):
    wait_until(
        lambda: all(each.status()["clients"] and each.status()["engines"] for each in servers)
    )


@pytest.mark.parametrize("kind", ["tensor", "pipeline"])
def test_an_engine_on_two_nodes_hits_and_outlives_either_server(
    models, expected, start_server, tmp_path, kind
):
    servers = [start_server(), start_server()]
    with two_nodes(models, servers, f"--{kind}-parallel-size 2", tmp_path) as (http, log):
        if kind == "pipeline":  # vLLM's CPU worker skips the warm-up that makes a stage's buffers
            fetch(f"{http}/collective_rpc", {"method": "execute_dummy_batch"})
        for rank, server in enumerate(servers):
            table = run_kvshm("status", "--url", server.url).stdout
            assert f"this host has rank {rank} of its 2 ranks" in table
        check_stores(http, servers, expected)
        check_hits(http, servers, expected)
        assert not kvshm_lines(log(), "WARNING")

        for server in reversed(servers):
            server.clear()
            check_stores(http, servers, expected)
            check_hits(http, servers, expected)

            for away, back in (server.pause, server.resume), (server.kill, server.start):
                warnings = len(kvshm_lines(log(), "WARNING"))
                away()
                replies = [complete(http, PROMPT) for _ in range(3)]
                assert all(same_output(reply, expected) for reply in replies)
                assert replies[-1].cached_tokens == 0
                if server is servers[1] or away == server.kill:  # a short stall of its own is quiet
                    (line,) = kvshm_lines(log(), "WARNING")[warnings:]
                    assert "running uncached" in line and str(server.port) in line
                back()
                wait_for_the_engine(servers)
                check_stores(http, servers, expected)
                check_hits(http, servers, expected)


def test_after_a_restart_each_node_finds_its_part_in_a_shared_l2(
    models, expected, start_server, tmp_path
):
    (l2 := tmp_path / "l2").mkdir()
    for check in check_stores, check_hits:
        servers = [start_server("--l2", l2, "--l2-size-gb", 1) for _ in range(2)]
        with two_nodes(models, servers, "--tensor-parallel-size 2", tmp_path) as (http, _):
            check(http, servers, expected)
            wait_until(lambda: len(list(l2.glob("*/*.kv1"))) == 2 * CHUNKS)
        for server in servers:
            server.stop()


def test_data_parallel_engines_each_use_their_own_nodes_server(
    models, expected, start_server, tmp_path
):
    servers = [start_server(), start_server()]
    flags = "--data-parallel-size 2 --data-parallel-size-local 1 --data-parallel-address 127.0.0.1"
    with two_nodes(models, servers, flags, tmp_path) as (http, log):
        assert same_output(complete(http, PROMPT), expected)
        rows = [server.status()["engines"] for server in servers]
        assert not kvshm_lines(log(), "WARNING")
    assert [(row["engine"][-3:], row["state"]) for (row,) in rows] == [
        ("dp0", "caching"),
        ("dp1", "caching"),
    ]
