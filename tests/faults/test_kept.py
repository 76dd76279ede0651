"""A pool that is kept from one server to the next, and all that can be wrong with it."""

import contextlib
import functools
import os
import random
import re
import shlex
import subprocess
import sys
import time

import pytest

import kvshm
from kvshm.server.config import Config
from kvshm.shm_layout import segment
from kvshm.shm_layout.kept import Files, Record, encode
from kvshm.shm_layout.records import Records
from kvshm.transport.protocol import messages, wire
from kvshm.transport.protocol.leasing import DMA_GRACE_S
from tests.cuda import stand_in
from tests.cuda.helpers import CUDA_IPC
from tests.faults import raw, traps
from tests.faults.children import Server
from tests.faults.engine import (
    CHUNK_TOKENS,
    MAPPED,
    PROMPT_TOKENS,
    Engine,
    assert_pool_is_whole,
    bytes_of,
    churn,
    method,
    tokens,
)
from tests.faults.raw import Raw
from tests.faults.sandbox import (
    Sandbox,
    assert_one_message,
    private_shm,
    said,
    server_command,
    url_of,
)
from tests.support.kept import files_of, own_name
from tests.support.servers import SMALL, assert_refused, run_kvshm, wait_until

full = pytest.mark.full


@pytest.fixture
def kept():
    return True


@pytest.fixture
def files(server):
    """With prompt 1 in the pool."""
    with Engine(server.url) as engine:
        engine.store(1)
    return Files(server.kept_name)


@pytest.fixture
def writer(server, files, start_client):
    """A client that is stopped, with space for prompt 2 to write."""
    client = start_client(MAPPED)
    client.run(traps.arm, "heard", "Store")
    client.begin(method("attempt"), ("register",), ("store", 2))
    wait_until(client.is_stopped)
    return client


def load(server, prompt=1):
    with Engine(server.url) as engine:
        return engine.load(prompt)


def restart(server, *flags, end="kill"):
    getattr(server, end)()
    server.start(*flags)


def patch(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


@pytest.mark.parametrize(
    ("end", "policy"),
    [
        ("terminate", "LRU"),
        pytest.param("kill", "LRU", marks=full),
        pytest.param("terminate", "adaptive", marks=full),
    ],
)
def test_the_order_of_use_is_kept(server, end, policy):
    restart(server, "--eviction-policy", policy)
    with Engine(server.url) as engine:
        for prompt in range(4):
            engine.store(prompt, 8)
        engine.lookup(0)
        for _ in range(2):
            restart(server, "--eviction-policy", policy, end=end)
        assert engine.store(4, 10) == PROMPT_TOKENS
        assert [engine.load(prompt) // CHUNK_TOKENS for prompt in range(4)] == [8, 0, 6, 8]


def test_labels_and_retentions_are_kept_and_what_was_cleared_is_not(server, files):
    with Engine(server.url) as engine:
        engine.client.store(tokens(1), range(160), retain_s=600).result()
        before = server.status()["models"]
        for _ in range(2):
            restart(server)
        assert server.status()["models"] == before and "faults" in before[0]["label"]
        churn(engine)
        assert engine.load(1) == PROMPT_TOKENS
    with Raw(server) as peer:
        peer.ask(messages.Clear())
    restart(server)
    assert server.status()["used_bytes"] == 0


def test_a_conversation_that_is_retained_at_every_turn_takes_few_records(server):
    turns, retention = 500, [messages.Retention(600)]
    with Raw(server) as peer:
        peer.ask(raw.REGISTER)
        peer.ask(messages.Commit(peer.ask(raw.store(turns)).lease))
        for turn in range(1, turns + 1):
            peer.ask(messages.Retain(raw.NAMESPACE, raw.keys(turn), retention))
    assert Files(server.kept_name).entries.stat().st_size < turns * 1024


def test_a_retention_whose_tail_was_evicted_still_covers_its_head_after_a_restart(server):
    with Engine(server.url) as engine:
        engine.client.store(tokens(1), range(160), retain_s=600).result()
        with contextlib.ExitStack() as views:
            for prompt, chunks in (2, 10), (3, 10), (4, 5):  # 3 more than the pool has room for
                engine.store(prompt, chunks)
                views.enter_context(engine.client.view(tokens(prompt)))
    restart(server)
    with Engine(server.url) as engine:
        churn(engine)
        assert engine.lookup(1) == 7 * CHUNK_TOKENS


def test_an_open_view_stays_right_over_restarts_and_a_clear(server, files):
    with Engine(server.url) as viewer, viewer.client.view(tokens(1)) as chunks:
        digest = bytes_of(chunks)
        restart(server, end="terminate")
        with Raw(server) as peer:
            assert peer.ask(messages.Clear()).chunks == 10
        restart(server)
        churn(viewer)
        assert bytes_of(chunks) == digest
    assert_pool_is_whole(server)
    wait_until(lambda: len(files.epochs()) == 1)


def test_a_recorded_lease_outlasts_another_servers_start(server, files, writer, start_server):
    server.kill()
    before = files_of(server.kept_name)
    start_server()
    wait_until(lambda: server.shm_names() == [])
    assert files_of(server.kept_name) == before
    server.start()
    assert server.status()["used_bytes"] == 20 << 20
    writer.kill()
    wait_until(lambda: server.status()["used_bytes"] == 10 << 20)
    assert load(server) == PROMPT_TOKENS


def test_leased_space_is_rounded_to_the_pools_alignment(server):
    namespace = messages.Namespace(b"odd", 16, (messages.Group(1, 0, (100,)),))
    with Raw(server) as peer:
        peer.ask(messages.Register("odd", "odd", "mapped", 0, (100,)))
        peer.ask(messages.Store(namespace, raw.keys(1), [[0]], 16))
        restart(server)
        assert server.status()["used_bytes"] == 128


@full
@pytest.mark.cuda
@pytest.mark.stand_in
def test_a_dead_servers_dma_gets_the_grace_period(server, start_client):
    client = start_client(CUDA_IPC)
    client.run(method("register"))
    (panel := stand_in.panel(server.pid)).hold_copies = 1
    client.begin(method("attempt"), ("store", 2))
    wait_until(lambda: panel.queued_copies)
    client.kill()
    server.kill()
    died_at = time.monotonic()
    server.start()
    wait_until(lambda: server.status()["used_bytes"] == 0)
    assert time.monotonic() >= died_at + DMA_GRACE_S


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda path: patch(path, 4096, bytes(1024)), id="wiped"),
        pytest.param(lambda path: patch(path, 4120, b"?"), id="changed", marks=full),
        pytest.param(lambda path: os.truncate(path, 4096), id="cut", marks=full),
    ],
)
def test_a_damaged_record_of_a_lease_blocks_reuse_until_every_old_lock_is_gone(
    server, files, writer, damage
):
    server.kill()
    damage(files.leases)
    server.start()
    assert "resume or kill" in server.log
    restart(server)
    with Engine(server.url) as engine:
        time.sleep(DMA_GRACE_S + 0.3)
        assert (engine.store(3), engine.load(1)) == (0, PROMPT_TOKENS)
    writer.kill()
    assert_pool_is_whole(server)


def test_a_damaged_record_costs_its_chunk_and_those_behind_it(server, files):
    with Engine(server.url) as engine:
        engine.store(2)
    server.kill()
    patch(files.entries, 4096 + 128 * (2 + 6) + 30, b"??")  # past the settings and the label
    server.start()
    assert (load(server, 1), load(server, 2)) == (6 * CHUNK_TOKENS, PROMPT_TOKENS)
    assert server.status()["used_bytes"] == 16 << 20
    assert "1 of its records were damaged" in server.log


class Later(Record, tag=99):
    pass


@full
def test_a_later_releases_record_is_passed_over(server, files):
    server.kill()
    with open(files.entries, "r+b") as file:
        pool_id = int.from_bytes(file.read(24)[16:], "little")
        records = Records(file.fileno(), segment.Kind.ENTRIES, pool_id, 32 << 20)
        records.scan()
        records.write(encode(Later()))
    server.start()
    assert load(server) == PROMPT_TOKENS


@full
def test_random_damage_brings_right_bytes_or_a_miss(server, files):
    chance = random.Random(0)
    for number in range(1, 41):
        with Engine(server.url) as engine:
            for prompt in range(number, number + 3):
                engine.load(prompt - 1)
                engine.store(prompt)
        server.kill()
        path = chance.choice([files.entries] * 6 + [files.leases, files.pool])
        for _ in range(chance.choice([1, 5])):
            offset = chance.randrange(90) if path == files.pool else chance.randrange(4000, 9000)
            patch(path, offset, chance.randbytes(chance.choice([1, 8, 200])))
        server.start()
        wait_until(lambda: server.status()["leased_chunks"] == 0)
    assert_pool_is_whole(server)


def punch(path):
    size_bytes = path.stat().st_size
    os.truncate(path, 4096)
    os.truncate(path, size_bytes)


RUINS = {
    "version 2, and this release reads 1": lambda files: patch(files.entries, 8, b"\2"),
    "a key is missing": lambda files: files.key(*files.epochs()).unlink(),
    "no header": lambda files: files.entries.unlink(),
    "holds is missing": lambda files: files.leases.unlink(),
    "do not match": lambda files: patch(files.pool, 72, bytes(8)),
    "header is damaged": lambda files: patch(files.pool, 0, b"?"),
    "contradict": lambda files: patch(files.pool, 64, bytes(8)),
    "pages are gone": lambda files: punch(files.pool),
}


@pytest.mark.parametrize(
    "reason", [pytest.param(it, marks=[full] * (n > 1)) for n, it in enumerate(RUINS)]
)
def test_a_pool_that_cannot_be_trusted_makes_way(server, files, writer, reason):
    server.kill()
    RUINS[reason](files)
    server.start()
    assert re.search(f"WARNING .*unlinked the kept pool.*{reason}.*starting empty", server.log)
    assert load(server) == 0
    assert_pool_is_whole(server)
    writer.resume()
    writer.result()
    assert [load(server, prompt) for prompt in range(9000, 9004)] == [8 * CHUNK_TOKENS] * 4


@full
def test_a_start_that_is_refused_loses_nothing_and_leaves_nothing(server, files):
    server.terminate()
    with own_name() as other:
        for flags in ("--l1-size-gb", 1 << 20), ("--l1-size-gb", 1 / 32, "--l2", "?"):
            for name in server.kept_name, other:
                result = run_kvshm(*SMALL, "--keep-l1", name, *flags)
                assert_refused(result, "(does not fit|--l2 must be)")
            assert files_of(other) == []
    server.start()
    assert load(server) == PROMPT_TOKENS


def test_another_chunk_size_misses_and_another_group_shares(server, files):
    restart(server, "--chunk-size", 128, "--shm-group", os.getgid())
    assert "--chunk-size 256" in server.log and load(server) == 0
    assert (files.pool.stat().st_mode & 0o777, files.leases.stat().st_mode & 0o777) == (
        0o660,
        0o600,
    )
    restart(server)
    assert files.pool.stat().st_mode & 0o777 == 0o600 and load(server) == PROMPT_TOKENS


def speak(version):
    messages.VERSION, wire._PREFIX = version, b"kvshm" + bytes([version])


@full
def test_an_upgrade_to_another_protocol_keeps_the_cache(server, files, start_client):
    old = start_client(MAPPED)
    old.run(method("register"))
    assert server.terminate() == 0
    assert server.launch(prepare=functools.partial(speak, 200))
    assert "adopted the kept pool" in server.log
    wait_until(lambda: "protocol 200" in str(old.run(method("attempt"), ("load", 1))))
    new = start_client(MAPPED)
    new.run(speak, 200)
    assert new.run(method("attempt"), ("register",), ("load", 1)) == [None, PROMPT_TOKENS]
    assert server.terminate() == 0


def test_two_servers_cannot_share_a_name(server, files):
    server.pause()
    assert_refused(run_kvshm(*SMALL, "--keep-l1", server.kept_name), "another server has")
    server.resume()
    assert load(server) == PROMPT_TOKENS


@pytest.mark.parametrize("name", ["", " ", "../up", "a\nb", "x" * 201, "é" * 101])
def test_a_name_that_no_file_can_have_is_refused(name):
    with pytest.raises(kvshm.Error, match=r"--keep-l1.*200 bytes.*without a slash"):
        Config(1, keep_l1=name)


@full
def test_doctor_lists_each_pool_and_its_command_frees_that_one_alone(tmp_path):
    with contextlib.ExitStack() as stack:
        name = stack.enter_context(own_name("Bob's *Café* [v1.2] 模型"))
        stack.callback(lambda: [path.unlink() for path in files_of(f"{name}.l1")])
        dead, live = (
            stack.enter_context(contextlib.closing(Server(tmp_path / f"{number}.log", typed)))
            for number, typed in enumerate([f" {name} ", f"{name}.l1"])
        )
        dead.kill()
        lines = run_kvshm("doctor", "--url", live.url).stdout.splitlines()
        (of_dead,), (of_live,) = (
            [it for it in lines if repr(n) in it] for n in (name, f"{name}.l1")
        )
        assert "32 MiB, and no server has it" in of_dead and "a server has it; stop" in of_live
        subprocess.run(shlex.split(of_dead.partition("free it with: ")[2]), check=True)
        assert dead.shm_names() == []
        assert files_of(name) == files_of(f"{name}.l1") and len(files_of(name)) == 4


@full
def test_an_adopted_pool_needs_no_new_room_and_full_memory_costs_only_records(tmp_path):
    with Sandbox(tmp_path, private_shm(64)) as box:
        first = box.start_server(60, "--keep-l1", "main")
        url_of(first)
        first.kill()
        first.wait()
        with contextlib.suppress(OSError), open(box.shm / "other", "wb", buffering=0) as other:
            other.write(bytes(8 << 20))
        os.truncate(box.shm / "other", (box.shm / "other").stat().st_size - 4096)  # for the key
        second = box.start_server(60, "--keep-l1", "main")
        url = url_of(second)
        assert "adopted" in second.log()
        program = (
            "import kvshm, sys, torch; client = kvshm.connect(sys.argv[1]);"
            "client.register([torch.ones(1000, 16)], 256); tokens = range(256_000);"
            "assert client.store(tokens, range(1000)).result() == client.lookup(tokens) > 0"
        )
        assert box.run(sys.executable, "-c", program, url).returncode == 0
        assert second.log().count("will not outlive this server") == 1
        assert_one_message(box.run(*server_command(32, "--keep-l1", "new")), "does not fit")


@pytest.mark.parametrize("filler", ["records", "another program"])
def test_a_full_dev_shm_does_not_keep_the_next_server_from_starting(tmp_path, filler):
    with Sandbox(tmp_path, private_shm(33)) as box:
        first = box.start_server(32, "--keep-l1", "main", "--chunk-size", 1)
        url = url_of(first)
        if filler == "records":  # with a view open, so that the old key segment must stay
            program = (
                "import kvshm, numpy, sys, time, torch; client = kvshm.connect(sys.argv[1]);"
                "client.register([torch.ones(1, 16)], 1); tokens = range(10_000);"
                "client.store(tokens, numpy.zeros(10_000, int)).result();"
                "view = client.view([0]); view.__enter__(); print('ok', flush=True); time.sleep(99)"
            )
            said(box.start(sys.executable, "-c", program, url), "ok\n")
            said(first, "will not outlive this server")
        else:
            with contextlib.suppress(OSError), open(box.shm / "other", "wb", buffering=0) as other:
                other.write(bytes(8 << 20))
        first.kill()
        first.wait()
        said(box.start_server(32, "--keep-l1", "main"), "(?s)adopted.*listening")
