"""`kvshm server`, as people run it."""

import re
import resource
import signal
import socket
import subprocess

import pytest

import kvshm
from kvshm.server.process.options import parse_size_gb
from kvshm.shm_layout import segment
from tests.support.memory import PagedKV, tokens_of
from tests.support.routes import Route
from tests.support.servers import KVSHM, SMALL, assert_refused, free_port, run_kvshm, wait_until


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_leaves_nothing_in_shared_memory(server, number):
    with Route("ring").client(server, PagedKV()) as client:
        client.store(tokens_of(0, 256), range(16)).result(20)
        names = server.shm_names()
        assert [name.rpartition("-")[2] for name in names] == ["key", "l1"]
        assert {(segment.DIRECTORY / name).stat().st_mode & 0o777 for name in names} == {0o600}
        assert server.stop(number) == 0
    assert server.shm_names() == []
    assert "Traceback" not in server.log


def test_each_store_and_retrieve_is_one_log_line_in_which_names_stay_text(server):
    kv = PagedKV()
    with Route("mapped").client(server, kv, namespace="a\nb\x1b[31m%s") as client:
        client.store(tokens_of(0, 600), range(38)).result(20)
        client.retrieve(tokens_of(0, 256), range(16)).result(20)
    wait_until(lambda: "retrieved" in server.log)
    lines = re.findall(r"(\w+) (\d+) tokens, (\d+) bytes in [\d.]+ ms for (\S+)", server.log)
    name = r"'a\nb\x1b[31m%s'"
    assert lines == [
        ("stored", "512", str(32 * kv.block_bytes), name),
        ("retrieved", "256", str(16 * kv.block_bytes), name),
    ]


@pytest.mark.parametrize(
    ("flags", "pattern"),
    [
        (["--l1-size-gb", 100_000], "does not fit.*lower --l1-size-gb"),
        (["--l1-size-gb", 0.001], "at least 0.03125"),
        (["--l1-size-gb", "nan"], "at least 0.03125"),
        (["--chunk-size", 0], "--chunk-size is 0"),
        (["--eviction-policy", "ARC"], "use --eviction-policy LRU, or adaptive"),
        (["--eviction-trigger-watermark", 80], "up to 1.0"),
        (["--shm-group", "no such group"], "no group"),
        (["--shm-group", 99999999999], "no group"),
        (["--http-host", "localhost:1", "--http-port", 2], "--http-port 2; give only one"),
        (["--http-host", "ipc:///http", "--http-port", 2], "cannot be a Unix socket"),
        (["--host", "ipc://kvshm.sock"], "three slashes"),
        (["--keep-l1", "a/b"], "--keep-l1 is 'a/b'"),
        (["--port", 70000], "not a port"),
        (["--l2-adapter", '{"type": "fs"}'], "use --l2 file:///"),
        (["--l1-size", 3], r"did you mean --l1-size-gb\?"),
    ],
)
def test_a_bad_flag_gets_one_line_with_the_remedy(flags, pattern):
    assert_refused(run_kvshm(*SMALL, *flags), pattern)


@pytest.mark.parametrize("flag", ["--port", "--http-port"])
def test_a_port_in_use_is_named(flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert_refused(run_kvshm(*SMALL, flag, port), f"{port}.*in use.*another {flag}")


def test_an_l2_setting_without_l2_gets_a_line(start_server):
    assert "--l2-deadline-s has no effect" in start_server("--l2-deadline-s", 2).log


def test_the_server_takes_all_descriptors_and_cleans_up_with_none_left(start_server):
    server = start_server(launcher=["sh", "-c", 'ulimit -Sn 64; ulimit -Hn 256; exec "$@"', "-"])
    assert resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE) == (256, 256)
    wait_until(lambda: server.status()["ready_bytes"] == 64 << 20)
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (3, 256))
    server.stop()
    assert server.shm_names() == []


def test_one_start_reports_every_bad_flag():
    flags = "--transport", "grpc", "--chunk-size", "1k", "--nonsense", 3, "--log-level", "loud"
    result = run_kvshm(*SMALL, *flags, "--eviction-policy", "ARC", "--l2-size-gb", "much")
    named = [re.search(r"--[\w-]+", line)[0] for line in result.stderr.splitlines()]
    assert sorted(named) == sorted([*flags[::2], "--eviction-policy", "--l2-size-gb"])
    assert result.returncode == 1


@pytest.mark.parametrize(
    ("text", "gib"),
    [
        *[("20", 20), ("20GB", 20), (" 20 gib ", 20), ("20Gi", 20), ("20g", 20), (0.5, 0.5)],
        *[("512MiB", 0.5), ("512M", 0.5), ("1.5TB", 1536), ("1e2", 100), ("65536kB", 1 / 16)],
    ],
)
def test_a_size_may_have_a_unit(text, gib):
    assert parse_size_gb(text, "--size") == gib


@pytest.mark.parametrize("text", ["", "GB", "20 bytes", "20B", "1,5", "20GBB"])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(kvshm.Error, match=r"--size is .*such as 20GB"):
        parse_size_gb(text, "--size")


def test_underscores_units_and_the_log_level_take_effect():
    flags = "--l1_size_gb=48MiB", "--chunk_size", "64", "--http_port", "0", "--log_level", "WARN"
    command = [*KVSHM, "server", "--port", str(port := free_port()), *flags, "--max_workers", "2"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert "WARNING --max_workers is not needed" in process.stderr.readline()
            wait_until(lambda: run_kvshm("status", "--url", f"localhost:{port}").returncode == 0)
            with kvshm.connect(f"localhost:{port}") as client:
                status = client.stats()
        finally:
            process.terminate()
        assert (status["capacity_bytes"], status["chunk_size"]) == (48 << 20, 64)
        assert "INFO" not in process.stderr.read()


def test_the_server_listens_on_ipv6_loopback(start_server):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    server = start_server("--host", "::1", host="::1")
    assert server.url.startswith("tcp://[::1]:")
    with Route("mapped").client(server, PagedKV()) as client:
        assert client.store(tokens_of(0, 256), range(16)).result(20) == 256


def test_a_store_waits_for_a_pool_that_is_still_being_reserved(start_server):
    kv = PagedKV(layers=4, width=4096, blocks=16)  # 16 MiB a chunk
    server = start_server(size_gb=0.5)
    with Route("mapped").client(server, kv) as client:
        assert client.store(tokens_of(0, 8192), [*range(16)] * 32).result(60) == 8192
    wait_until(lambda: "reserved 0.5 GiB of L1's 0.5 GiB" in server.log)
