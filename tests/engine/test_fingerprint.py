import os
import time

import pytest

from kvshm.connector.vllm.keys.fingerprint import changed_since, fingerprint, list_files


def identify(path):
    return fingerprint(list_files(path))


def write_folder(folder, weights=b"weights"):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text("{}")
    (folder / "model.safetensors").write_bytes(weights)
    return folder


def now_ns():
    """A moment well apart from the stamps on either side of it: they come from a coarser clock."""
    time.sleep(0.02)
    moment = time.time_ns()
    time.sleep(0.02)
    return moment


def bytes_read():
    with open("/proc/thread-self/io") as counters:
        return int(counters.readline().removeprefix("rchar:"))


def test_small_models_are_known_by_their_contents_alone(tmp_path):
    model, copy = write_folder(tmp_path / "model"), write_folder(tmp_path / "copy")
    (copy / "serve.log").write_text("started")
    assert identify(model) == identify(copy) != identify(write_folder(tmp_path / "b", b"weightz"))


def test_one_byte_changed_in_a_large_file_is_noticed_though_its_time_is_put_back(tmp_path):
    weights = write_folder(tmp_path / "model") / "model.safetensors"
    os.truncate(weights, 1 << 30)
    before, stat = identify(weights.parent), weights.stat()
    assert identify(weights.parent) == before
    now_ns()
    with open(weights, "r+b") as file:
        file.seek(123_456_789)
        file.write(b"x")
    os.utime(weights, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert identify(weights.parent) != before


def test_large_files_with_equal_sizes_and_times_differ_by_their_samples(tmp_path):
    weights = write_folder(tmp_path / "model") / "model.safetensors"
    os.truncate(weights, 32 << 20)
    files = list_files(weights.parent)
    before = fingerprint(files)
    weights.write_bytes(b"weights".ljust(32 << 20, b"x"))
    assert fingerprint(files) != before


def test_a_model_of_800_gib_is_fingerprinted_from_a_few_mib(tmp_path):
    for shard in range(200):
        with open(tmp_path / f"model-{shard:05}-of-00200.safetensors", "wb") as file:
            file.truncate(4 << 30)
    before = bytes_read()
    identify(tmp_path)
    assert 1 << 20 < bytes_read() - before < 3 << 20


def test_a_model_named_by_its_first_part_includes_the_others(tmp_path):
    first, second = (tmp_path / f"model-0000{part}-of-00002.gguf" for part in (1, 2))
    for path in (first, second, tmp_path / "unrelated.gguf"):
        path.write_bytes(b"weights")
    assert [file.path for file in list_files(first)] == [first, second]


def test_a_folder_without_model_files_is_an_error(tmp_path):
    with pytest.raises(FileNotFoundError, match="no model files"):
        list_files(tmp_path)


def swap(one, other):
    one.rename(one.with_name("retired"))
    other.rename(one)


def repoint(link, target):
    link.unlink()
    link.symlink_to(target)


CHANGES = {
    "rewritten": lambda root: (root / "a/model/model.safetensors").write_bytes(b"new"),
    "older file moved in": lambda root: (root / "b/model/model.safetensors").rename(
        root / "a/model/model.safetensors"
    ),
    "folder swapped": lambda root: swap(root / "a/model", root / "b/model"),
    "parent swapped": lambda root: swap(root / "a", root / "b"),
    "link repointed": lambda root: repoint(root / "current", root / "b"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_weights_replaced_after_a_moment_count_as_changed_and_a_new_log_does_not(tmp_path, change):
    write_folder(tmp_path / "a/model")
    write_folder(tmp_path / "b/model", b"others")
    (tmp_path / "current").symlink_to(tmp_path / "a")
    path, started_ns = tmp_path / "current/model", now_ns()
    (path / "serve.log").write_text("started")
    (tmp_path / "unrelated").mkdir()
    assert not changed_since(path, started_ns)
    CHANGES[change](tmp_path)
    assert changed_since(path, started_ns)
