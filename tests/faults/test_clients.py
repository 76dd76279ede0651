"""Clients that die, stop, idle, fork or run out of descriptors."""

import contextlib
import os
import resource
import signal
import threading
import time

import pytest

import kvshm
from kvshm.connector import attach
from kvshm.transport.connection import SILENCE_S
from tests.faults import engine, traps
from tests.faults.children import descriptors, mapped_segments, threads
from tests.faults.engine import MAPPED, PROMPT_TOKENS, RING, Engine, method, tokens
from tests.support.servers import wait_until


def test_neither_a_stopped_nor_an_idle_client_is_taken_for_dead(server, start_client):
    stopped, idle = start_client(RING), start_client(MAPPED)
    for child in (stopped, idle):
        child.run(method("recover"), 1)
    stopped.run(traps.arm, "copying", "load")
    stopped.begin(method("load"), 1)
    wait_until(stopped.is_stopped)
    time.sleep(SILENCE_S + 1)
    stopped.resume()
    assert stopped.result() == idle.run(method("load"), 1) == PROMPT_TOKENS
    assert server.log.count("registered on") == 2 and " left" not in server.log


def test_a_dead_client_takes_its_leases_rings_and_threads_with_it(server, start_client):
    def footprint():
        return descriptors(server.pid), threads(server.pid), mapped_segments(server.pid)

    with Engine(server.url) as writer:
        writer.store(1)
    before = footprint()
    for moment, subject in [("heard", "Register"), ("copying", "load"), ("copying", "store")]:
        child = start_client(RING)
        child.run(traps.arm, moment, subject)
        child.begin(method("attempt"), ("register",), ("load", 1), ("store", 2))
        wait_until(child.is_stopped)
        assert len(mapped_segments(server.pid)) == 3
        child.kill()
        wait_until(lambda: len(mapped_segments(server.pid)) == 1)
        assert server.status()["leased_chunks"] == 0
    wait_until(lambda: all(now <= then for now, then in zip(footprint(), before, strict=True)))
    assert len(server.shm_names()) == 2


def test_a_server_stops_cleanly_while_a_client_is_stopped_in_a_copy(server, start_client):
    child = start_client(RING)
    child.run(traps.arm, "copying", "store")
    child.begin(method("attempt"), ("register",), ("store", 1))
    wait_until(child.is_stopped)
    assert server.terminate() == 0
    assert server.shm_names() == []
    child.resume()
    assert isinstance(child.result()[-1], kvshm.Error)


def fork_a_sleeper_inside_a_view():
    own = engine.own()
    own.view = own.client.view(tokens(1))
    own.view.__enter__()
    if not (pid := os.fork()):
        time.sleep(100)
        os._exit(0)
    return pid


def test_a_forked_child_does_not_keep_its_dead_parent_alive(server, start_client):
    parent = start_client(MAPPED)
    parent.run(method("recover"), 1)
    sleeper = parent.run(fork_a_sleeper_inside_a_view)
    try:
        assert server.status()["leased_chunks"] == 10
        wait_until(lambda: mapped_segments(sleeper) == [])
        parent.kill()
        wait_until(lambda: server.status()["clients"] == 0)
        engine.assert_pool_is_whole(server)
    finally:
        os.kill(sleeper, signal.SIGKILL)


def fork_a_child_that_uses_and_closes_the_client():
    own, status = engine.own(), 1
    with own.client.view(tokens(1)):
        if pid := os.fork():
            return os.waitpid(pid, 0)[1], own.client.stats()["leased_chunks"]
    try:
        signal.alarm(engine.WAIT_S)
        for error in own.attempt(("lookup", 1), ("store", 2), ("load", 1), ("stats",)):
            assert "forked" in str(error)
        own.close()
        with Engine(own.url, RING) as fresh:
            status = fresh.load(1) != PROMPT_TOKENS
    finally:
        os._exit(status)


def test_a_forked_child_leaves_its_parents_connection_alone(server, start_client):
    parent = start_client(MAPPED)
    parent.run(method("recover"), 1)
    assert parent.run(fork_a_child_that_uses_and_closes_the_client) == (0, 10)
    assert parent.run(method("load"), 1) == PROMPT_TOKENS
    assert server.log.count("registered on mapped") == 1


@pytest.mark.parametrize("route", [MAPPED, RING], ids=["mapped", "ring"])
def test_threads_descriptors_and_mappings_return_after_close(server, start_client, route):
    child = start_client(route, 64)

    def use_once(prompt):
        child.run(method("recover"), prompt)
        child.run(method("close"))
        assert server.status()["clients"] == 0

    use_once(0)  # ZMQ's context stays, with its two threads
    wait_until(lambda: child.run(threading.active_count) == 1)
    before = descriptors(child.pid), threads(child.pid)
    for prompt in range(1, 9):
        use_once(prompt)
    wait_until(lambda: descriptors(child.pid) <= before[0] and threads(child.pid) <= before[1])
    wait_until(lambda: mapped_segments(child.pid) == [])


def use_without_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            while True:
                stack.callback(os.close, os.dup(2))
        own = engine.own()
        own.client._registration.link.peek().end(kvshm.Error("a planted fault"))
        deadline = time.monotonic() + 1
        while time.monotonic() < deadline:
            own.attempt(("lookup", 1), ("store", 2))  # only a kvshm.Error may come of it
            time.sleep(0.01)


def test_a_client_that_ran_out_of_descriptors_recovers(server, start_client):
    child = start_client(RING, 64)
    child.run(method("recover"), 1)
    child.run(use_without_descriptors)
    child.run(method("recover"), 3)
    wait_until(lambda: server.status()["clients"] == 1)


def test_a_registration_that_fails_unexpectedly_leaves_no_client(server, monkeypatch):
    open_route = attach.take_route

    def fail(*arguments):
        open_route(*arguments)
        raise MemoryError

    monkeypatch.setattr(attach, "take_route", fail)
    with pytest.raises(kvshm.Error, match="MemoryError"):
        Engine(server.url, RING, width=64).register()
    wait_until(lambda: server.status()["clients"] == 0)


def test_a_load_goes_ahead_of_queued_stores_and_no_copy_blocks_a_lookup(server, monkeypatch):
    with Engine(server.url, width=64) as own:
        own.store(1)
        release = traps.hold_stores(monkeypatch)
        stores = [own.client.store(tokens(prompt), range(160)) for prompt in (2, 3)]
        assert own.lookup(1) == own.load(1) == PROMPT_TOKENS
        assert not any(store.done() for store in stores)
        release.set()
        assert [store.result(engine.WAIT_S) for store in stores] == [PROMPT_TOKENS] * 2
