"""SIGKILL after every single change that a server makes to a kept pool's files.

The server's main thread is traced, and looks at the files between any two lines. A test runs its
scene again and again, with one more change allowed each time, until the server lives through it.
"""

import functools
import itertools
import os
import signal
import sys

import pytest

import kvshm
from kvshm.shm_layout.kept import Files
from tests.faults import traps
from tests.faults.engine import (
    CHUNK_TOKENS,
    MAPPED,
    PROMPT_TOKENS,
    Engine,
    assert_pool_is_whole,
    churn,
    method,
)
from tests.support.kept import files_of
from tests.support.servers import wait_until

STRIDES = [pytest.param(11, id="sample"), pytest.param(1, id="every", marks=pytest.mark.full)]
pytestmark = [pytest.mark.parametrize("stride", STRIDES), pytest.mark.timeout(600)]

_fuse = None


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
        with open(path, "rb") as file:
            state[path] = path.stat().st_nlink, file.read(4096 if path.suffix == ".l1" else -1)
    return state


def light(name, changes):
    global _fuse
    _fuse = changes and Fuse(name, changes)


def trace(name=None, changes=0):
    def on_event(frame, event, argument):
        if _fuse and any(part in frame.f_code.co_filename for part in ("/keep/", "/shm_layout/")):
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
def test_a_kill_while_one_pool_makes_way_for_another(server, stride):
    for changes in itertools.count(1, stride):
        with Engine(server.url) as engine:
            assert engine.load(1) in (0, PROMPT_TOKENS)
            engine.store(1)
        fuse = functools.partial(trace, server.kept_name, changes)
        if server.launch("--l1-size-gb", 1 / 16, prepare=fuse):
            break
        server.start()
        assert len(files_of(server.kept_name)) == 4
    assert changes > 10
