"""Clients that die, stop, idle, fork or run out of descriptors."""

import contextlib
import functools
import gc
import itertools
import os
import resource
import signal
import sys
import threading
import time
import traceback

import pytest

import kvshm
from kvshm.connector import attach
from kvshm.transport.client.connection import SILENCE_S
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


def interrupt_every_step(stride):
    """Ctrl-C lands when a function starts or a built-in returns. Returns how often it did."""
    own, package, landed = engine.own(), os.path.dirname(kvshm.__file__), []

    def interrupt(frame, event, _):
        lands = event in ("call", "c_return") and frame.f_code.co_filename.startswith(package)
        if lands and next(steps) == target:
            landed[:] = traceback.format_stack(frame, 4)
            raise KeyboardInterrupt

    gc.disable()
    sys.unraisablehook = lambda _: None  # for one that lands in a finalizer
    for target in itertools.count(0, stride):
        steps, futures, used = itertools.count(), [], None
        with contextlib.suppress(KeyboardInterrupt):
            sys.setprofile(interrupt)
            used = kvshm.connect(own.url, "faults", own.route.transport)
            used.register(own.kv.tensors)
            futures.append(used.store(tokens(target, 1), range(16)))
            futures.append(used.retrieve(tokens(0, 1), range(16, 32)))
            used.lookup(tokens(0, 1))
            with used.view(tokens(0, 1)):
                used.stats()
            used.close()
            sys.setprofile(None)
        if used:
            used.close()
        assert all(future.done() for future in futures), target
        with contextlib.suppress(AssertionError):
            wait_until(lambda: threading.active_count() == 1, 10)
        assert threading.active_count() == 1, (threading.enumerate(), landed)
        if next(steps) <= target:
            return target // stride


@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.full)])
def test_an_interrupt_anywhere_leaks_nothing_past_close(server, start_client, stride):
    child = start_client(MAPPED, 64)
    child.run(method("recover"), 0)
    child.run(method("close"))
    wait_until(lambda: child.run(threading.active_count) == 1)
    assert child.run(interrupt_every_step, stride) > 200 / stride
    wait_until(lambda: server.status()["clients"] == server.status()["leased_chunks"] == 0)
    wait_until(lambda: mapped_segments(child.pid) == [])


def test_a_callback_may_wait_and_use_its_client(server, monkeypatch):
    release, outcomes = traps.hold_stores(monkeypatch), []
    with Engine(server.url, width=64) as own:
        load = functools.partial(own.client.retrieve, tokens(1), range(160))
        store = own.client.store(tokens(1), range(160))
        store.add_done_callback(lambda _: outcomes.append(own.lookup(1)))
        store.add_done_callback(lambda _: outcomes.append(load().result(engine.WAIT_S)))
        store.add_done_callback(lambda _: outcomes.append(own.close()))
        release.set()
        wait_until(lambda: len(outcomes) == 3)
    assert outcomes[0] == outcomes[1] == PROMPT_TOKENS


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
