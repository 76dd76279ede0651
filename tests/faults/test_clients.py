"""Clients that die, stop, idle, fork or run out of descriptors."""

import contextlib
import functools
import os
import resource
import signal
import sys
import threading
import time

import pytest

import kvshm
from kvshm.connector import attach
from kvshm.connector.engine import Endpoint, open_lookups
from kvshm.transport.client.connection import SILENCE_S, Connection
from kvshm.transport.client.drivers import SessionDriver
from kvshm.transport.client.session import Session
from kvshm.transport.protocol import messages as m
from tests.faults import engine, traps
from tests.faults.children import descriptors, mapped_segments, threads
from tests.faults.engine import MAPPED, PROMPT_TOKENS, RING, Engine, method, tokens
from tests.support.routes import ROUTES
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


def register_with_few_descriptors():
    """The errors met while one more is free each time, from before ZMQ has started."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    taken, errors = [], []
    with contextlib.suppress(OSError):
        while True:
            taken.append(os.dup(2))
    while error := engine.own().attempt(("register",))[0]:
        errors.append(str(error))
        os.close(taken.pop())
    return errors


@pytest.mark.parametrize("route", [MAPPED, RING], ids=["mapped", "ring"])
def test_any_shortage_of_descriptors_names_the_limit(start_client, route):
    child = start_client(route, 64)
    errors = child.run(register_with_few_descriptors)
    assert len(errors) > 5 and all("ulimit -n" in error for error in errors), errors
    assert child.run(method("store"), 1) == PROMPT_TOKENS


@pytest.mark.parametrize("route", ROUTES)
def test_a_callback_may_wait_and_use_its_client_even_after_one_has_exited(server, route):
    """On a GPU, every transfer first passes a lane, which a callback must not hold up."""
    outcomes = []
    with Engine(server.url, route, width=64) as own:
        own.store(1)
        load = functools.partial(own.client.retrieve, tokens(1), range(160))
        server.pause()  # so that the load ends only once it has its callbacks
        first = load()
        first.add_done_callback(lambda _: sys.exit(1))
        first.add_done_callback(lambda _: outcomes.append(own.lookup(1)))
        first.add_done_callback(lambda _: outcomes.append(load().result(5)))
        first.add_done_callback(lambda _: outcomes.append(own.close()))
        server.resume()
        wait_until(lambda: len(outcomes) == 3)
    assert outcomes == [PROMPT_TOKENS, PROMPT_TOKENS, None]


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (SessionDriver, "_wait"),
        (Connection, "on_tick"),
        (Connection, "on_reply"),
        (Session, "_pump"),
    ],
    ids=["waiting", "ticking", "hearing", "its own guard"],
)
def test_a_fault_on_the_sessions_thread_ends_it_and_another_opens(server, monkeypatch, owner, name):
    def fail_once(*_):
        monkeypatch.undo()
        raise MemoryError("a planted fault")

    with Engine(server.url, width=64) as own:
        own.store(1)
        link = own.client._registration.link
        first = link.peek()
        monkeypatch.setattr(owner, name, fail_once)
        own.lookup(1)
        wait_until(lambda: link.peek() not in (first, None))
        assert "a planted fault" in str(first.ended)
        assert own.load(1) == PROMPT_TOKENS
        wait_until(lambda: server.status()["clients"] == 1)


@pytest.mark.parametrize("subject", ["Retain", "EndRetention", "Announce", "Lookup"])
def test_a_refused_request_does_not_end_a_schedulers_session(server, subject, caplog):
    namespace, keys = m.Namespace(b"", 256, (m.Group(1, 0, (64,)),)), bytes(m.KEY_BYTES)
    lookup = m.Lookup(namespace, keys)
    requests = {
        "Retain": m.Retain(namespace, keys, [m.Retention(1)]),
        "EndRetention": m.EndRetention("name"),
        "Announce": m.Announce(m.Store(namespace, keys, [[0]], 256)),
        "Lookup": lookup,
    }
    with contextlib.closing(open_lookups(Endpoint(server.address, 60, 10, "m", "e"))) as lookups:
        session = lookups.session
        server.run(traps.arm, "got", subject, "raise")
        answer = lookups.send(lookup) if subject == "Lookup" else lookups.tell(requests[subject])

        def has_heard():
            lookups.end_step()
            return "refused a request" in caplog.text or session.ended

        wait_until(has_heard)
        assert session.call(m.Heartbeat(), m.Done) == m.Done() and not session.ended
        assert answer is None or answer.chunks == 0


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
