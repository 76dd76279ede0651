"""Several servers on one directory."""

import errno
import math
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kvshm.server.l2.backend import NoSuchObject
from kvshm.server.l2.directory import RECOUNT_SHARE, Directory
from kvshm.server.l2.objects import name_of
from tests.l2.support import PATIENT, load, store
from tests.l2.test_contract import NAME, content, read
from tests.l2.test_directory import OBJECT_BYTES
from tests.support.memory import tokens_of


def test_a_write_outlasts_the_start_of_another_server(tmp_path, monkeypatch):
    directory, replace = Directory(tmp_path, math.inf), Path.replace

    def start_another_first(staged, target):
        monkeypatch.undo()
        Directory(tmp_path, math.inf)
        replace(staged, target)

    monkeypatch.setattr(Path, "replace", start_another_first)
    directory.write(NAME, content())
    assert read(directory, NAME) == content().tobytes()


def test_they_keep_one_bound_and_spare_what_any_of_them_uses(tmp_path):
    capacity_bytes = 64 * len(content())
    servers = [Directory(tmp_path, capacity_bytes) for _ in range(3)]
    servers[0].write(NAME, content())
    for number in range(1, 400):
        server, name = servers[number % 3], name_of(number.to_bytes(31))
        server.write(name, content())
        server.refresh([name])
        servers[0].refresh([NAME])
        used_bytes = len(list(tmp_path.glob("*/*"))) * len(content())
        assert used_bytes <= capacity_bytes * (1 + 3 * RECOUNT_SHARE)
    assert used_bytes >= 0.8 * capacity_bytes and servers[1].has(NAME)


def test_a_file_that_another_host_deletes_in_mid_read_is_a_miss(tmp_path):
    """NFS says so with ESTALE."""
    directory = Directory(tmp_path, math.inf)
    directory.write(NAME, content())
    with pytest.raises(NoSuchObject), directory.open(NAME):
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
    assert not directory.knows(NAME)


@pytest.mark.full
def test_servers_that_evict_each_others_files_give_right_bytes_and_no_warning(
    start_server, tmp_path
):
    flags = "--l2", tmp_path / "l2", "--l2-size-gb", 20 * OBJECT_BYTES / (1 << 30), *PATIENT
    servers = [start_server(*flags) for _ in range(3)]

    def work(number):
        for turn in range(12):
            store(servers[number], tokens_of(3 * turn + number, 1024))
            servers[number].clear()
            load(servers[number], tokens_of(3 * turn + (number + 1) % 3, 1024))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
    store(servers[0], prompt := tokens_of(100, 1024))
    assert [load(server, prompt) for server in servers] == [1024] * 3
    assert len(list((tmp_path / "l2").glob("*/*"))) <= 20
    assert not any("WARNING" in server.log for server in servers)
