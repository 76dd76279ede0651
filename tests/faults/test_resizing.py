"""A kept pool that gets another size, and starts that are refused."""

import os
import re
import socket
import zlib

import pytest
import torch

import kvshm
from kvshm.shm_layout.kept import Files
from tests.faults import test_kept_sample as sample
from tests.faults import traps
from tests.faults.engine import (
    CHUNK_TOKENS,
    MAPPED,
    Engine,
    assert_pool_is_whole,
    bytes_of,
    churn,
    method,
    tokens,
)
from tests.faults.sandbox import Sandbox, assert_one_message, private_shm, server_command, url_of
from tests.support.kept import files_of, unpacked
from tests.support.servers import KVSHM, assert_refused, run_kvshm, wait_until

full = pytest.mark.full
MIB = 1 << 20
KEPT = "--keep-l1", "main"


@pytest.fixture
def kept():
    return True


def restart(server, size_mib, *flags):
    server.kill()
    server.start("--l1-size-gb", f"{size_mib}MiB", *flags)
    wait_until(lambda: server.status()["ready_bytes"] == size_mib * MIB)


def fill(server, prompts):
    """Eight chunks, and so 8 MiB, for each. An empty pool is filled from its start."""
    with Engine(server.url) as engine:
        for prompt in prompts:
            assert engine.store(prompt, 8) == 8 * CHUNK_TOKENS


def chunks_loaded(server, prompts):
    with Engine(server.url) as engine:
        return [engine.load(prompt) // CHUNK_TOKENS for prompt in prompts]


def assert_takes(server, size_mib):
    """A huge page at the edge of a hole may stay whole."""
    files = Files(server.kept_name)
    wait_until(lambda: 0 <= files.taken_bytes() - size_mib * MIB <= 4 * MIB)


def test_a_larger_pool_keeps_all_and_uses_its_new_room(server):
    fill(server, range(4))
    restart(server, 80)
    fill(server, range(4, 10))
    assert chunks_loaded(server, range(10)) == [8] * 10
    assert "WARNING" not in server.log


def test_a_smaller_pool_keeps_the_most_recently_used_in_their_order(server):
    restart(server, 64)
    fill(server, range(8))
    with Engine(server.url) as engine:
        for prompt in 1, 6, 0, 7, 4:
            engine.lookup(prompt)
    restart(server, 35)
    assert "dropped 29 of its 64 chunks" in server.log
    assert_takes(server, 35)
    fill(server, [8])  # evicts the three chunks of prompt 1, and five of prompt 6
    assert chunks_loaded(server, range(9)) == [8, 0, 0, 0, 8, 0, 3, 8, 8]


def test_a_smaller_pool_keeps_retained_prompts_as_far_as_their_share_goes(server):
    restart(server, 64)
    fill(server, range(8))
    with Engine(server.url) as engine:
        for prompt, seconds in (5, 900), (1, 300), (2, 600):
            engine.client.store(tokens(prompt, 8), range(128), retain_s=seconds).result()
        for prompt in 3, 7:
            engine.lookup(prompt)
    restart(server, 32)
    assert server.status()["retained_bytes"] == 16 * MIB
    assert chunks_loaded(server, range(8)) == [0, 0, 8, 8, 0, 8, 0, 8]


def test_a_retained_prompt_that_exceeds_the_new_share_keeps_its_start(server):
    restart(server, 96)
    with Engine(server.url) as engine:
        engine.store(20, 8)
        engine.client.store(tokens(20, 8), range(128), retain_s=900).result()
    fill(server, range(8))
    server.start("--l1-size-gb", "32MiB", "--retained-share", 1 / 8)
    assert chunks_loaded(server, [20]) == [4]
    assert server.status()["retained_bytes"] == 4 * MIB
    fill(server, range(8, 13))
    assert chunks_loaded(server, [20]) == [4]


def test_leases_past_the_new_end_outlast_a_shrinking_and_a_growing(server, start_client):
    restart(server, 96)
    fill(server, range(9))
    writer = start_client(MAPPED)
    writer.run(traps.arm, "copying", "store")
    writer.begin(method("attempt"), ("register",), ("store", 20))
    wait_until(writer.is_stopped)
    with Engine(server.url) as viewer, viewer.client.view(tokens(8)) as chunks:
        digest = bytes_of(chunks)
        restart(server, 32)
        assert chunks_loaded(server, range(4, 9)) == [0, 8, 8, 8, 8]
        assert_takes(server, 32 + 8 + 10)
        restart(server, 160)
        fill(server, range(100, 122))
        assert bytes_of(chunks) == digest
        writer.resume()
        writer.result()
        assert chunks_loaded(server, range(105, 122)) == [8] * 17
        restart(server, 32)
        assert_takes(server, 32 + 8)
        assert bytes_of(chunks) == digest
    assert_takes(server, 32)
    assert_pool_is_whole(server)


@full
def test_nothing_moves_while_a_damaged_record_could_be_any_lease(server):
    restart(server, 64)
    fill(server, range(8))
    with Engine(server.url) as viewer, viewer.client.view(tokens(6)) as chunks:
        digest = bytes_of(chunks)
        server.kill()
        os.truncate(Files(server.kept_name).leases, 4096)
        restart(server, 32)
        assert chunks_loaded(server, range(8)) == [8] * 4 + [0] * 4
        assert bytes_of(chunks) == digest
    assert_takes(server, 32)
    with Engine(server.url) as engine:
        churn(engine)


@pytest.mark.parametrize("size_kib", [12, pytest.param(1024, marks=full)])
def test_the_sample_of_version_1_can_be_resized(start_server, size_kib):
    """Its wide entries are in many extents, and lie on both sides of the new end."""
    with unpacked(sample.SAMPLE) as name:
        flags = "--keep-l1", name, "--eviction-trigger-watermark", size_kib / (64 << 10)
        server = start_server(*flags, chunk_size=sample.CHUNK_TOKENS)
        assert server.status()["used_bytes"] == min(size_kib, 64) << 10
        client, kv = sample.attach(server, "wide", 1024)
        with client:
            assert client.retrieve(sample.prompt(100, 2), range(2)).result() == 8
        assert torch.equal(kv[:2], sample.contents(100, kv)[:2])


def test_without_a_size_a_server_takes_the_kept_pools(server):
    restart(server, 40)
    fill(server, [1])
    server.terminate()
    server.size_flags = ()
    server.start("--eviction-trigger-watermark", 0.9)
    assert server.status()["capacity_bytes"] == 40 * MIB
    server.terminate()
    with kvshm.serve(keep_l1=server.kept_name) as served, Engine(served.url) as engine:
        assert engine.stats()["capacity_bytes"] == 40 * MIB
        assert engine.load(1) == 8 * CHUNK_TOKENS


def contents(name):
    """All but the key, of which only the locks count."""
    files = [path for path in files_of(name) if path.suffix != ".key"]
    return {path: (path.stat().st_mode, zlib.crc32(path.read_bytes())) for path in files}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--http-port", "{busy}"), "cannot serve HTTP"),
        (("--l2", "file://{file}/l2"), "cannot write to the L2 directory"),
        pytest.param(("--port", "{busy}"), "cannot listen", marks=full),
        pytest.param(("--l1-size-gb", "1000TiB"), "does not fit", marks=full),
    ],
)
@pytest.mark.parametrize("size_mib", [32, pytest.param(128, marks=full)])
def test_a_refused_start_changes_no_byte(server, tmp_path, flags, message, size_mib):
    restart(server, 48)
    fill(server, range(6))
    server.terminate()
    before = contents(server.kept_name)
    (file := tmp_path / "file").touch()
    with socket.create_server(("127.0.0.1", 0)) as busy:
        flags = [flag.format(busy=busy.getsockname()[1], file=file) for flag in flags]
        usual = "--port", 0, "--http-port", 0, "--l1-size-gb", f"{size_mib}MiB", "--chunk-size", 64
        assert_refused(run_kvshm("server", *usual, "--keep-l1", server.kept_name, *flags), message)
    assert contents(server.kept_name) == before


@full
def test_doctor_counts_a_kept_pools_own_memory_towards_its_new_size(tmp_path):
    with Sandbox(tmp_path, private_shm(100)) as box:
        doctor = *KVSHM, "doctor", "--url", url_of(box.start_server(64, "--keep-l1", "main"))
        for size, flags, code in ("90MiB", (), 1), ("90MiB", KEPT, 0), ("110MiB", KEPT, 1):
            assert box.run(*doctor, "--l1-size-gb", size, *flags).returncode == code
        assert_one_message(box.run(*doctor, "--keep-l1", "mian"), "no kept pool", "'main'")


@full
def test_a_new_container_gets_no_credit_for_pages_that_the_old_one_reserved(tmp_path):
    with open("/proc/self/cgroup") as membership:
        if "0::" not in membership.read():
            pytest.skip("this process is in no cgroup of version 2")
    setup = f"{private_shm(256)}; mount -t tmpfs tmpfs /sys/fs/cgroup"
    with Sandbox(tmp_path, setup) as box:

        def limit(room_mib, shmem_mib):
            files = f"echo {room_mib * MIB} > memory.max; echo 0 > memory.current"
            stat = f"echo shmem {shmem_mib * MIB} > memory.stat"
            assert not box.run("sh", "-c", f"cd /sys/fs/cgroup; {files}; {stat}").returncode

        def start(size_mib):
            process = box.start_server(size_mib, "--keep-l1", "main")
            url_of(process)
            process.terminate()
            process.wait()
            return process.log()

        start(64)
        limit(80, shmem_mib=0)
        assert_one_message(box.run(*server_command(128, "--keep-l1", "main")), "does not fit")
        assert re.search("(?s)adopted.*with 0.0625 GiB", start(64))
        limit(80, shmem_mib=64)
        assert re.search("(?s)resizing.*adopted", start(128))
