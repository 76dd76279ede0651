"""SIGKILL after every single change that a server makes to a kept pool's files.

The server's main thread is traced, and looks at the files between any two lines. A test runs its
scene again and again, with one more change allowed each time, until the server lives through it.
"""

import contextlib
import functools
import itertools
import os
import re
import signal
import sys

import pytest

import kvshm
from kvshm.shm_layout.kept import Files
from tests.faults import traps
from tests.faults.engine import (
    CHUNK_TOKENS,
    CHURNED,
    MAPPED,
    PROMPT_TOKENS,
    Engine,
    assert_pool_is_whole,
    bytes_of,
    churn,
    method,
    own,
    tokens,
)
from tests.support.kept import files_of
from tests.support.servers import wait_until

STRIDES = [pytest.param(11, id="sample"), pytest.param(1, id="every", marks=pytest.mark.full)]
pytestmark = [pytest.mark.parametrize("stride", STRIDES), pytest.mark.timeout(600)]

# Long loops that change no file. Were one to, the next line outside it would see that.
_ONLY_READS = re.compile(r"(arena|room|recovery)\.py:|:(Records\.(scan|_read)|_ranking|_choose)\b")

_fuse = None
_views, _view = contextlib.ExitStack(), None  # of a child


class Fuse:
    def __init__(self, name, changes):
        self._name, self._changes, self._seen = name, changes, state_of(name)

    def look(self):
        if (state := state_of(self._name)) != self._seen:
            self._seen, self._changes = state, self._changes - 1
            if not self._changes:
                os.kill(os.getpid(), signal.SIGKILL)


def state_of(name):
    state = {}
    for path in files_of(name):
        is_pool = path.suffix == ".l1"
        with open(path, "rb") as file:
            stat = path.stat()
            state[path] = [stat.st_nlink, stat.st_size, file.read(4096 if is_pool else -1)]
            if is_pool:  # and the start of each chunk, for those that a resize moves
                starts = range(4096, stat.st_size, 1 << 20)
                state[path] += [os.pread(file.fileno(), 8, start) for start in starts]
    return state


def light(name, changes):
    global _fuse
    _fuse = changes and Fuse(name, changes)


def trace(name=None, changes=0):
    def on_event(frame, event, argument):
        code = frame.f_code
        is_watched = any(part in code.co_filename for part in ("/keep/", "/shm_layout/"))
        if (
            _fuse
            and is_watched
            and not _ONLY_READS.search(f"{code.co_filename}:{code.co_qualname}")
        ):
            _fuse.look()
            return on_event

    light(name, changes)
    sys.settrace(on_event)


@pytest.fixture
def kept():
    return True


def test_a_kill_in_an_eviction_a_store_or_a_load(server, stride):
    server.start(prepare=trace)
    for changes in itertools.count(1, stride):
        *old, new = range(5 * changes, 5 * changes + 5)
        assert_pool_is_whole(server, old)
        with Engine(server.url) as engine:
            server.run(light, server.kept_name, changes)
            stored, _ = engine.attempt(("store", new, 3), ("load", new))
        try:
            server.run(light, None, 0)
            break
        except (EOFError, ConnectionError):
            server.start(prepare=trace)
        with Engine(server.url) as engine:
            assert engine.load(old[0]) >= 5 * CHUNK_TOKENS
            assert [engine.load(prompt) for prompt in old[1:]] == [8 * CHUNK_TOKENS] * 3
            loaded = engine.load(new)
            assert isinstance(stored, kvshm.Error) or loaded == stored == 3 * CHUNK_TOKENS
    assert changes > 15


@pytest.mark.parametrize(
    "damaged",
    [pytest.param(False, id="sound"), pytest.param(True, id="damaged", marks=pytest.mark.full)],
)
def test_a_kill_in_an_adoption(server, start_client, stride, damaged):
    """There is a stopped writer to honour, a dead reader to forget, and an orphan to drop."""
    with Engine(server.url) as engine:
        engine.store(1, 2)
        engine.store(2, 2)
    writer, reader = start_client(MAPPED), start_client(MAPPED)
    for client, step, action in (writer, "Store", ("store", 3)), (reader, "Retrieve", ("load", 2)):
        client.run(traps.arm, "heard", step)
        client.begin(method("attempt"), ("register",), action)
        wait_until(client.is_stopped)
    server.kill()
    reader.kill()
    files = Files(server.kept_name)
    left = {path: bytearray(path.read_bytes()) for path in (files.entries, files.leases)}
    left[files.entries][4096 + 2 * 128 + 20] ^= 1  # past two notes, the head of prompt 1
    left[files.leases][4096 + 20] ^= damaged  # the writer's
    names = set(files_of(server.kept_name))

    for changes in itertools.count(1, stride):
        for path in set(files_of(server.kept_name)) - names:
            path.unlink()  # each later server's key would add changes, and the rounds never end
        for path, contents in left.items():
            path.write_bytes(contents)
        if server.launch(prepare=functools.partial(trace, server.kept_name, changes)):
            break
        server.start()
        with Engine(server.url) as engine:
            assert (engine.load(1), engine.load(2)) == (0, 2 * CHUNK_TOKENS)
        status = server.status()
        assert status["used_bytes"] == (status["capacity_bytes"] if damaged else 12 << 20)
        server.kill()
    assert changes > 10

    server.start()
    with Engine(server.url) as engine:
        engine.store(4) if damaged else churn(engine)
        writer.resume()
        writer.result()
        assert engine.load(4) == 0
        assert damaged or engine.load(8004) == 8 * CHUNK_TOKENS
    assert_pool_is_whole(server)


@pytest.mark.full
@pytest.mark.parametrize("size_mib", [32, 96])
def test_a_kill_in_a_resize(server, start_client, stride, size_mib):
    """A reader and a writer are stopped across it, on each side of the smaller pool's end."""
    old_size, new_size = ("--l1-size-gb", "40MiB"), ("--l1-size-gb", f"{size_mib}MiB")
    server.start(*old_size)
    writers, viewers = [], []

    def stop_a_writer(prompt):
        writers.append(writer := start_client(MAPPED))
        writer.run(method("register"))
        writer.run(traps.arm, "copying", "store")
        writer.begin(store_without_limit, prompt)
        wait_until(writer.is_stopped)

    stop_a_writer(20)
    with Engine(server.url) as engine:
        for prompt, chunks in (1, 2), (2, 9), (3, 9), (4, 9), (5, 4), (6, 3):  # 5 has the new end
            engine.store(prompt, chunks)
    stop_a_writer(21)
    for prompt in 1, 6:
        viewers.append(viewer := start_client(MAPPED))
        viewer.run(method("register"))
        viewer.run(open_view, prompt)
        viewer.pause()
    assert server.status()["leased_chunks"] == 9
    server.kill()
    files = Files(server.kept_name)
    left = {path: path.read_bytes() for path in (files.entries, files.leases, files.pool)}
    names = set(files_of(server.kept_name))
    leased_mibs = *range(4), *range(35, 40)
    leased = {mib: slice(4096 + (mib << 20), 4096 + ((mib + 1) << 20)) for mib in leased_mibs}
    whole = {1: 2, 3: 9, 4: 9, 5: 4, 6: 3}

    for changes in itertools.count(1, stride):
        for path in set(files_of(server.kept_name)) - names:
            path.unlink()
        for path, contents in left.items():
            path.write_bytes(contents)  # in place, as the stopped clients map the pool
        fuse = functools.partial(trace, server.kept_name, changes)
        survived = server.launch(*new_size, prepare=fuse)
        # The next server may go on with the resize, or go back.
        server.start(*(new_size if survived or changes % 2 else old_size))
        assert "adopted" in server.log and "damaged" not in server.log
        with Engine(server.url) as engine:
            lost = [it for it in whole if engine.load(it) != whole[it] * CHUNK_TOKENS]
            engine.load(2)
            assert len(lost) <= (not survived), "only the entry that was being recorded may go"
            churn(engine)
        # A writer that was resumed or killed from outside would change the leased bytes too.
        assert all(client.is_stopped() for client in (*writers, *viewers))
        pool = files.pool.read_bytes()
        changed = [mib for mib, part in leased.items() if pool[part] != left[files.pool][part]]
        assert not changed, f"after change {changes}:\n{server.log}"
        if survived:
            break
        server.kill()
    assert changes > (20 if size_mib < 40 else 3)

    for client in *writers, *viewers:
        client.resume()
    assert all(writer.result() for writer in writers)
    assert all(viewer.run(close_view) for viewer in viewers)
    with Engine(server.url) as engine:
        assert engine.load(CHURNED[-1]) == 8 * CHUNK_TOKENS
    wait_until(lambda: files.taken_bytes() <= (size_mib + 2) << 20)
    wait_until(lambda: server.status()["leased_chunks"] == 0)


def store_without_limit(prompt):
    """Return whether it failed. The child may be stopped for longer than its usual wait."""
    return bool(own().client.store(tokens(prompt, 2), range(32)).exception())


def open_view(prompt):
    global _view
    chunks = _views.enter_context(own().client.view(tokens(prompt)))
    _view = chunks, bytes_of(chunks)


def close_view():
    """Return whether its bytes are as they were."""
    with _views:
        chunks, digest = _view
        return bytes_of(chunks) == digest


@pytest.mark.full
def test_a_kill_while_one_pool_makes_way_for_another(server, stride):
    for changes in itertools.count(1, stride):
        with Engine(server.url) as engine:
            assert engine.load(1) in (0, PROMPT_TOKENS)
            engine.store(1)
        server.kill()
        Files(server.kept_name).leases.unlink()
        if server.launch(prepare=functools.partial(trace, server.kept_name, changes)):
            break
        server.start()
        assert len(files_of(server.kept_name)) == 4
    assert changes > 10
