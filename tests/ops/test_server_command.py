"""`kvshm server`, as people run it."""

import re
import resource
import signal
import socket

import pytest

import kvshm
from kvshm._cli import lmcache_flags
from kvshm.shm_layout import segment
from tests.support.memory import PagedKV, tokens_of
from tests.support.routes import Route
from tests.support.servers import SMALL, assert_refused, run_kvshm, wait_until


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


def test_lmcaches_command_runs_and_each_needless_flag_gets_its_line(start_server):
    needless = [
        *(["--eviction-ratio", "0.2"], ["--max-workers=4"], ["--max-gpu-workers", "2"]),
        *(["--max-cpu-workers", "2"], ["--l1-use-lazy"], ["--no-l1-use-lazy"]),
        *(["--l1-init-size-gb", "20"], ["--supported-transfer-mode", "auto"], ["--shm-name", ""]),
        *(["--separate-object-groups"], ["--isolated-ipc"], ["--disable-observability"]),
    ]
    server = start_server(
        *("--host", " TCP://localhost ", "--eviction-policy", " lru", "--chunk-size", " 128 "),
        *("--eviction-trigger-watermark", "0.75", *(word for flag in needless for word in flag)),
    )
    assert re.findall(r"(\S+) is not needed: ", server.log) == [
        f[0].split("=")[0] for f in needless
    ]
    status = server.status()
    assert (status["chunk_size"], status["capacity_bytes"]) == (128, 48 << 20)


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        (["--api-key-file", "keys"], "not supported; remove it"),
        (["--max-workers"], "lacks its value"),
        (["--max-workers", "--isolated-ipc"], "lacks its value"),
        (["--max_workers", "2"], "did you mean --max-workers"),
        (["stray"], "no option 'stray'"),
    ],
)
def test_no_argument_is_ignored_in_silence(arguments, pattern):
    with pytest.raises(kvshm.Error, match=pattern):
        lmcache_flags.explain(arguments, [])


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
