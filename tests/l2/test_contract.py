"""What every back end must do alike. `open_one` opens the same place again, as another server."""

import contextlib
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from kvshm.server.l2.backend import BackendError, NoSuchObject
from kvshm.server.l2.objects import PREFIX, name_of
from kvshm.server.l2.schemes import open_backend
from tests.l2 import endpoints, valkeys

NAMES = [name_of(bytes([number]) * 31) for number in range(8)]
NAME = NAMES[0]


@contextlib.contextmanager
def directory(folder, monkeypatch):
    def put_foreign(name):
        (path := folder / "l2" / name).parent.mkdir(exist_ok=True)
        path.write_text("mine")

    def fail():
        shutil.rmtree(folder / "l2")
        (folder / "l2").touch()

    yield SimpleNamespace(url=str(folder / "l2"), put_foreign=put_foreign, fail=fail)


@contextlib.contextmanager
def bucket(folder, monkeypatch):
    with contextlib.ExitStack() as running:
        port = running.enter_context(endpoints.seaweedfs(folder, "bucket"))
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in endpoints.environment(port).items():
            monkeypatch.setenv(name, value)

        def put_foreign(name):
            open_backend("s3://bucket/l2", None).write(name, np.frombuffer(b"mine", np.uint8))

        yield SimpleNamespace(url="s3://bucket/l2", put_foreign=put_foreign, fail=running.close)


@contextlib.contextmanager
def valkey(folder, monkeypatch, nodes=1):
    with valkeys.Store(folder, nodes) as store:

        def put_foreign(name):
            for node in store.nodes:
                with contextlib.suppress(valkeys.valkey.ResponseError):  # another node's key
                    node.client.set(f"fleet:{{{name}}}", "mine")

        yield SimpleNamespace(url=store.url, put_foreign=put_foreign, fail=store.close)


def cluster(folder, monkeypatch):
    return valkey(folder, monkeypatch, nodes=3)


@pytest.fixture(
    scope="module",
    params=[
        directory,
        *(pytest.param(kind, marks=pytest.mark.full) for kind in (bucket, valkey, cluster)),
    ],
)
def place(request, tmp_path_factory):
    with (
        pytest.MonkeyPatch.context() as monkeypatch,
        request.param(tmp_path_factory.mktemp("place"), monkeypatch) as started,
    ):
        yield started


@pytest.fixture
def open_one(place, request):
    """Each test has a prefix of its own."""
    url = f"{place.url}/{request.node.originalname}"
    return lambda suffix="": open_backend(url + suffix, None)


def content(size_bytes=5000, seed=0):
    return np.frombuffer(PREFIX + np.random.default_rng(seed).bytes(size_bytes), np.uint8)


def read(backend, name):
    with backend.open(name) as source:
        return source.readall()


@pytest.mark.parametrize("size_bytes", [0, (1 << 20) - len(PREFIX), (5 << 20) + 1])
def test_what_one_server_writes_another_reads(open_one, size_bytes):
    open_one().write(NAME, written := content(size_bytes))
    other = open_one()
    assert other.has(NAME) and other.knows(NAME)
    assert read(other, NAME) == written.tobytes()


def test_an_object_that_was_never_there_is_a_miss_and_no_failure(open_one):
    backend = open_one()
    backend.refresh([NAME])
    backend.discard(NAME)
    assert not (backend.has(NAME) or backend.knows(NAME) or backend.remove_if_ours(NAME))
    assert not list(backend.names())
    with pytest.raises(NoSuchObject):
        read(backend, NAME)


def test_an_object_that_another_server_removed_is_forgotten(open_one):
    one, other = open_one(), open_one()
    for name in NAMES[:2]:
        one.write(name, content())
        assert one.knows(name) and other.remove_if_ours(name)
    with pytest.raises(NoSuchObject):
        read(one, NAMES[0])
    assert not (one.has(NAMES[1]) or one.knows(NAMES[0]) or one.knows(NAMES[1]))


def test_a_discarded_object_makes_way_for_a_shorter_one(open_one):
    backend = open_one()
    backend.write(NAME, content(3 << 20))
    backend.discard(NAME)
    assert not backend.has(NAME)
    backend.write(NAME, written := content(seed=1))
    assert read(backend, NAME) == written.tobytes()


def test_servers_that_write_one_name_at_once_leave_one_whole_object(open_one):
    contents = [content(3 << 20, seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda each: open_one().write(NAME, each), contents))
    assert read(open_one(), NAME) in [each.tobytes() for each in contents]


def test_a_listing_has_each_object_once_and_none_of_another_prefix(open_one):
    backend, neighbours = open_one(), [open_one(suffix) for suffix in ("-2", "/inner")]
    for name in NAMES[1:]:
        backend.write(name, content(2 << 20))
    for neighbour in neighbours:
        neighbour.write(NAME, content())
    backend.refresh(NAMES)
    assert sorted(backend.names()) == NAMES[1:]
    assert [backend.remove_if_ours(name) for name in NAMES] == [False] + [True] * 7
    assert not list(backend.names()) and all(each.has(NAME) for each in neighbours)


def test_what_another_program_wrote_is_not_removed(place):
    backend = open_backend(place.url, None)
    place.put_foreign(NAME)
    assert not backend.remove_if_ours(NAME) and backend.has(NAME)


def test_a_place_that_fails_raises_one_kind_of_error_with_a_remedy(place, open_one):
    """It ends the place, so it comes last."""
    backend = open_one()
    backend.write(NAME, content())
    place.fail()
    for use in (
        lambda: backend.has(NAME),
        lambda: read(backend, NAME),
        lambda: backend.write(NAME, content()),
        lambda: backend.remove_if_ours(NAME),
    ):
        with pytest.raises(BackendError, match="; check"):
            use()
    backend.discard(NAME)
