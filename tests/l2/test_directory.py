import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import kvshm
from kvshm.shm_layout import segment
from kvshm.transport.client.session import Session
from kvshm.transport.protocol import messages as m
from tests.l2.support import MAPPED, PATIENT, flushed, load, restart, store
from tests.support.memory import PagedKV, tokens_of
from tests.support.routes import Route
from tests.support.servers import SMALL, run_kvshm, wait_until

OBJECT_BYTES = 4096 + 16 * PagedKV().block_bytes
PROMPT = tokens_of(0, 1024)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "l2 %é"


@pytest.fixture
def start(start_server, folder):
    return lambda *flags, **options: start_server(
        "--l2", folder.as_uri(), *PATIENT, *flags, **options
    )


def objects_in(folder):
    """Heads first, which is the most recently used first."""
    return sorted(folder.glob("*/*.kv1"), key=lambda path: -path.stat().st_mtime_ns)


def test_a_restarted_server_hits_and_a_replay_writes_nothing(start, folder):
    server = start()
    store(server, PROMPT[:512], PROMPT, PROMPT)
    status = server.status()
    assert (status["l2_written_chunks_total"], status["l2_used_bytes"]) == (4, 4 * OBJECT_BYTES)
    assert {path.stat().st_mode & 0o077 for path in [folder, *folder.rglob("*")]} == {0}
    inodes = [path.stat().st_ino for path in objects_in(folder)]
    restart(server)
    assert store(server, PROMPT[:256]) == [256]  # new to L1, but not to L2
    with MAPPED.client(server, PagedKV()) as client:
        assert client.lookup([*PROMPT[:800], *PROMPT]) == 768
    assert load(server, PROMPT, Route("ring")) == 1024
    status = flushed(server)
    assert (status["l2_written_chunks_total"], status["l2_fetched_chunks_total"]) == (0, 3)
    assert status["l2_used_bytes"] == 4 * OBJECT_BYTES
    assert [path.stat().st_ino for path in objects_in(folder)] == inodes


def test_the_prompt_cap_holds_and_clear_leaves_l2(start, folder):
    server = start()
    with MAPPED.client(server, PagedKV()) as client:
        client.store(PROMPT, range(64), prompt_len=600).result(30)
    flushed(server)
    assert (server.clear(), len(objects_in(folder)), load(server, PROMPT)) == (2, 2, 512)


def test_the_directory_may_be_deleted_under_the_server(start, folder):
    server = start()
    shutil.rmtree(folder)
    store(server, PROMPT)
    assert {path.stat().st_mode & 0o077 for path in [folder, *folder.rglob("*")]} == {0}
    assert (server.clear(), load(server, PROMPT)) == (4, 1024)


def test_the_status_shows_a_directory_whose_name_is_not_utf_8(start_server, tmp_path):
    server = start_server("--l2", tmp_path / os.fsdecode(b"caf\xe9"))
    assert server.status()["l2"].startswith(f"{tmp_path}/caf\\")


def test_sigterm_flushes(start):
    server, prompts = start(), [tokens_of(seed, 1536) for seed in range(30)]
    with MAPPED.client(server, PagedKV()) as client:
        futures = [client.store(tokens, range(96)) for tokens in prompts]
        assert sum(future.result(30) for future in futures) == 30 * 1536
        restart(server)
    assert load(server, prompts[-1]) == 1536


def test_what_l1_evicted_comes_back_and_a_miss_evicts_nothing(start):
    server, kv = start(size_gb=1 / 32), PagedKV(layers=4, width=1024, blocks=64)  # 4 MiB a chunk
    contents = kv.contents(range(64))
    with MAPPED.client(server, kv) as client:
        for seed in range(4):
            client.store(tokens_of(seed, 1024), range(64)).result(30)
            flushed(server)
        assert (client.lookup(tokens_of(9, 1024)), client.stats()["evicted_chunks_total"]) == (0, 8)
        kv.scramble(1)
        assert client.retrieve(tokens_of(0, 1024), range(64)).result(60) == 1024
    assert np.array_equal(kv.contents(range(64)), contents)


def flip(position):
    return lambda data: data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


def test_a_bad_object_is_a_counted_miss_and_only_our_own_is_replaced(start, folder):
    server = start()
    store(server, PROMPT)
    _, second, third, _ = objects_in(folder)
    good = third.read_bytes()
    damages = [
        *((flip(position), True) for position in (20, 56, 70, 3000, 4096, OBJECT_BYTES - 1)),
        (lambda data: data[:-1], True),
        (lambda data: data[:5], True),
        (lambda data: b"", True),
        (lambda data: bytes(len(data)), True),
        (lambda data: data + b"\0", True),
        (lambda data: second.read_bytes(), True),
        (lambda data: b"someone else's file", False),
        (lambda data: data[:8] + b"\2" + data[9:], False),
    ]
    for count, (damage, ours) in enumerate(damages):
        third.write_bytes(bad := damage(good))
        server.clear()
        before = server.status()["l2_bad_objects_total"]
        assert load(server, PROMPT) == 512, count
        assert server.status()["l2_bad_objects_total"] == before + 1
        wait_until(lambda: not server.status()["leased_chunks"])
        assert store(server, PROMPT) == [512]
        assert third.read_bytes() == (good if ours else bad)
        if not ours:  # it is not read a second time
            server.clear()
            assert load(server, PROMPT) == 512
            assert server.status()["l2_bad_objects_total"] == before + 1
            restart(server)


def test_capacity_is_lru_across_restarts_and_spares_other_files(start, folder):
    strangers = [folder / "notes.txt", folder / "00/notes.kv1", folder / f"00/{'0' * 62}.kv1"]
    (folder / "00").mkdir(parents=True)
    for stranger in strangers:
        stranger.write_text("mine")
    server = start("--l2-size-gb", (7 * OBJECT_BYTES + 100) / (1 << 30))
    old, used, new = (tokens_of(seed, 768) for seed in range(3))
    store(server, used)
    store(server, old)
    server.clear()
    assert load(server, used) == 768
    restart(server)
    store(server, new)
    server.clear()
    assert sum(path.stat().st_size == OBJECT_BYTES for path in objects_in(folder)) == 7
    assert [load(server, tokens) for tokens in (old, used, new)] == [256, 768, 768]
    assert [stranger.read_text() for stranger in strangers] == ["mine"] * 3


def test_a_prefix_longer_than_l2_keeps_its_head(start):
    server = start("--l2-size-gb", (2 * OBJECT_BYTES + 100) / (1 << 30))
    store(server, PROMPT)
    server.clear()
    assert (load(server, PROMPT), server.status()["l2_dropped_chunks_total"]) == (512, 2)


def test_an_l2_smaller_than_a_chunk_says_so_once(start):
    server = start("--l2-size-gb", (OBJECT_BYTES - 100) / (1 << 30))
    store(server, tokens_of(0, 512), tokens_of(1, 512))
    assert server.log.count("larger than L2; raise --l2-size-gb") == 1


def test_a_kill_in_mid_write_gives_right_bytes_or_a_miss(start, folder):
    server, kv = start(size_gb=1 / 4), PagedKV(layers=8, width=2048, blocks=16)  # 16 MiB a chunk
    contents = kv.contents(range(16))
    with MAPPED.client(server, kv) as client:
        for seed in range(50):
            client.store(tokens_of(seed, 256), range(16)).result(30)
            while client.stats()["l2_queued_chunks"] and not list(folder.glob("*/*#*")):
                pass
            server.pause()
            if list(folder.glob("*/*#*")):
                break
            server.resume()
        else:
            pytest.fail("no write was caught half done")
        server.kill()
        server.start()
        assert not list(folder.glob("*/*#*"))
        for earlier in range(seed + 1):
            kv.scramble(1)
            loaded = client.retrieve(tokens_of(earlier, 256), range(16)).result(60)
            assert loaded == (256 if earlier < seed else 0)
            assert np.array_equal(kv.contents(range(16)), contents) == bool(loaded)


def test_a_full_disk_warns_once_and_leaves_l1_and_reading_alone(start_server, tmp_path):
    mount = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=600k none "$0" && exec "$@"',
        tmp_path / "d",
    ]
    (tmp_path / "d").mkdir()
    if subprocess.run([*mount, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot make a mount namespace")
    server = start_server("--l2", tmp_path / "d", *PATIENT, launcher=mount)
    assert store(server, PROMPT[:512]) == [512]
    assert store(server, *(tokens_of(seed, 1024) for seed in range(1, 6))) == [1024] * 5
    status = server.status()
    assert (status["l2_healthy"], status["chunks"]) == (False, 22)
    assert status["l2_errors_total"] and status["l2_written_chunks_total"] <= 6
    assert status["l2_written_chunks_total"] + status["l2_dropped_chunks_total"] == 22
    server.clear()
    assert load(server, PROMPT) == 512
    assert server.log.count("WARNING") == 1 and "No space left" in server.log


def test_a_hybrid_hit_fetches_only_what_it_needs_for_every_rank(start):
    groups = (m.Group(1, 0, (100, 300)), m.Group(1, 1, (64, 0)))
    namespace, keys = m.Namespace(b"hybrid", 256, groups), bytes(range(80))
    server = start()
    sessions = [Session(server.address, 30) for _ in range(2)]

    def pool_bytes(session, extents, write=None):
        path = segment.DIRECTORY / segment.name_of(session.epoch, "l1")
        pool = np.memmap(path, np.uint8, offset=4096)
        spans = [range(at, at + size) for at, size in np.frombuffer(extents, "<i8").reshape(-1, 2)]
        if write is not None:
            pool[np.concatenate(spans)] = np.frombuffer(write, np.uint8)
        return pool[np.concatenate(spans)].tobytes()

    shards = [np.random.default_rng(0).bytes(size) for size in (4 * 100 + 3 * 64, 4 * 300)]
    for rank, session in enumerate(sessions):
        sizes = tuple(group.block_bytes[rank] for group in groups)
        session.call(m.Register("", "", "mapped", rank, sizes), m.Done)
        offer = m.Store(namespace, keys, [[0, 1, 2, 3], [0, 2, 4]], 1280)
        reserved = session.call(offer, m.Reserved)
        pool_bytes(session, reserved.extents, write=shards[rank])
        session.call(m.Commit(reserved.lease), m.Done)
    assert flushed(server)["l2_written_chunks_total"] == server.clear() == 7
    for session, expected in zip(
        sessions, [shards[0][:300] + shards[0][464:528], shards[1][:900]], strict=True
    ):
        found = session.call(m.Retrieve(namespace, keys, [0, 0]), m.Found)
        assert (found.chunks, pool_bytes(session, found.extents)) == (3, expected)
        session.end(kvshm.Error("done"))
    assert server.status()["l2_fetched_chunks_total"] == 4


def test_an_object_of_version_1_opens(start, folder):
    """Never regenerate it: it stands for what users have stored."""
    shutil.copytree(Path(__file__).with_name("version-1"), folder)
    kv = torch.zeros(2, 2, 3, dtype=torch.int16)
    with kvshm.connect(start(chunk_size=4).url, "format") as client:
        client.register([kv], block_size=2)
        assert client.retrieve([1, 2, 3, 4], [0, 1]).result(60) == 4
    assert kv.flatten().tolist() == list(range(100, 112))


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        (["--l2", "ftp://host/dir"], "must be file:///"),
        (["--l2", "file://relative/dir"], "must be file:///"),
        (["--l2", "s3://user:hunter2@bucket/prefix"], "must be s3://BUCKET"),
        (["--l2", "valkey://:hunter2@127.0.0.1:port"], "must be like valkey://"),
        (["--l2=", "valkey://:hunter2@127.0.0.1:1"], "right after --l2"),
        (["--l2", "file:///proc/kvshm"], "cannot write to the L2 directory '/proc/kvshm'"),
        (["--l2", "~no-such-user/dir"], "write ~/DIRECTORY"),
        (["--l2", "s3://bucket", "--l2-size-gb", 1], "lifecycle rule"),
        (["--l2-size-gb", 1], "a directory in --l2"),
    ],
)
def test_a_bad_setting_is_refused_at_start(flags, remedy):
    result = run_kvshm(*SMALL, *flags)
    assert result.returncode == 1 and remedy in result.stderr
    assert "Traceback" not in result.stderr and "hunter2" not in result.stderr


@pytest.mark.parametrize(
    ("package", "url", "extra"),
    [
        ("xxhash", "FOLDER", "l2"),
        ("obstore", "s3://bucket", "l2"),
        ("valkey", "redis://", "valkey"),
    ],
)
def test_the_missing_extra_is_named(folder, package, url, extra):
    program = f"import sys; sys.modules[{package!r}] = None; from kvshm._cli import main; main()"
    url = url.replace("FOLDER", str(folder))
    command = [sys.executable, "-c", program, *map(str, SMALL), "--l2", url]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1 and f"kvshm[{extra}]" in result.stderr
