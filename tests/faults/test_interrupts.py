"""Ctrl-C, or a signal handler that closes the client, at random moments of every library call.

A profile function stands in for the signal, so that a seed can choose the moment. It acts where
the interpreter runs handlers: as a function starts, as a built-in returns, and in a wait for a
lock. That includes the standard library's frames.
"""

import contextlib
import gc
import itertools
import random
import sys
import threading
import traceback
from concurrent import futures

import pytest

import kvshm
from tests.cuda.helpers import CUDA_IPC
from tests.faults import engine
from tests.faults.children import mapped_segments
from tests.faults.engine import CHUNK_TOKENS, MAPPED, RING, method, tokens
from tests.support.servers import wait_until

CACHED, SOURCE, TARGET = tokens(0, 1), range(16), range(16, 32)
WAIT_S = 20


class Calls:
    """Each call of the library and of its futures, on a client that is opened again as needed."""

    ON_THE_CLIENT = "connect", "register", "store", "retrieve", "lookup", "view", "stats", "close"
    ON_FUTURES = "result", "cancel", "add_done_callback", "wait", "as_completed"

    def __init__(self):
        self.own, self.client, self.futures = engine.own(), None, []
        self._prompts = itertools.count(1)

    def prepare(self, name):
        """All that comes before the call itself, and is not interrupted."""
        if not self.client:
            self.client = kvshm.connect(self.own.url, "faults", self.own.route.transport)
            self.register()
        self._fresh = tokens(next(self._prompts), 1)
        assert self.client.store(CACHED, SOURCE).result(WAIT_S) in (0, CHUNK_TOKENS)
        self.futures = []
        if name == "close" or name in self.ON_FUTURES:
            self.store()
            self.retrieve()

    def connect(self):
        kvshm.connect(self.own.url).stats()

    def register(self):
        self.client.register(self.own.kv.tensors)

    def store(self):
        self.futures.append(self.client.store(self._fresh, SOURCE))

    def retrieve(self):
        self.futures.append(self.client.retrieve(CACHED, TARGET))

    def lookup(self):
        self.client.lookup(CACHED)

    def view(self):
        with self.client.view(CACHED):
            pass

    def stats(self):
        self.client.stats()

    def close(self):
        self.client.close()

    def result(self):
        for future in self.futures:
            future.done(), future.running(), future.result(WAIT_S)

    def cancel(self):
        for future in self.futures:
            future.cancel()

    def add_done_callback(self):
        for future in self.futures:
            future.add_done_callback(id)

    def wait(self):
        assert not futures.wait(self.futures, WAIT_S).not_done

    def as_completed(self):
        assert len(list(futures.as_completed(self.futures, WAIT_S))) == len(self.futures)

    def check_in_use(self, server_status):
        """The same session still works, and holds nothing."""
        assert not futures.wait(self.futures, WAIT_S).not_done
        assert self.client.store(tokens(next(self._prompts), 1), SOURCE).result(WAIT_S)
        assert self.client.retrieve(CACHED, TARGET).result(WAIT_S) == CHUNK_TOKENS
        wait_until(lambda: server_status() == (1, 0), WAIT_S)

    def close_and_check(self, server_status):
        self.close()
        self.client = None
        assert all(future.done() for future in self.futures)
        wait_until(lambda: server_status() == (0, 0), WAIT_S)
        wait_until(lambda: threading.active_count() == 1, WAIT_S)


def run_interrupted(call, moment, handler):
    """Run the handler at that moment of the call. Return how many moments passed."""
    passed = 0

    def profile(frame, event, function):
        nonlocal passed
        is_waiting = event == "c_call" and function.__name__ == "acquire"
        if event in ("call", "c_return") or is_waiting:
            passed += 1
            if passed == moment:
                handler(frame)

    sys.setprofile(profile)
    try:
        call()
    finally:
        sys.setprofile(None)
    return passed


def interrupt_at_random(seed, interrupts):
    """Check the client after each interrupt. Return whether every call had its share of them."""
    rng, calls, watcher = random.Random(seed), Calls(), kvshm.connect(engine.own().url)
    names = [*Calls.ON_THE_CLIENT, *Calls.ON_FUTURES]
    if calls.own.route == RING:
        names.remove("view")
    moments_in, landed = {}, []

    def server_status():
        status = watcher.stats()
        return status["clients"], status["leased_chunks"]

    def handler(frame):
        landed.append((name, closes, traceback.extract_stack(frame, 6)))
        if not closes:
            raise KeyboardInterrupt
        calls.close()

    gc.disable()  # nothing may wait for a collection
    sys.unraisablehook = lambda _: None  # for an interrupt that lands in a finalizer
    while len(landed) < interrupts:
        name, closes = rng.choice(names), rng.random() < 0.15
        moment = rng.randint(1, moments_in[name]) if name in moments_in else 0  # 0 only counts
        try:
            calls.prepare(name)
            with contextlib.suppress(kvshm.Error if closes else KeyboardInterrupt):
                passed = run_interrupted(getattr(calls, name), moment, handler)
                if not moment or passed < moment:
                    moments_in[name] = passed
            if closes or name in ("register", "close"):
                calls.close_and_check(server_status)
            else:
                calls.check_in_use(server_status)
        except Exception as error:
            name, closes, stack = landed[-1]
            error.add_note(f"after interrupt {len(landed)}, in {name}, with {closes=}, at:")
            error.add_note("".join(stack.format()))
            raise
    if calls.client:
        calls.close_and_check(server_status)
    return {name for name, _, _ in landed} == set(names)


@pytest.mark.timeout(1500)
@pytest.mark.parametrize(
    ("route", "interrupts"),
    [
        pytest.param(MAPPED, 200, id="mapped"),
        pytest.param(RING, 100, id="ring"),
        pytest.param(CUDA_IPC, 100, id="cuda_ipc", marks=pytest.mark.cuda),
        pytest.param(MAPPED, 5000, id="mapped-5000", marks=pytest.mark.full),
    ],
)
def test_interrupts_leave_no_hang_lease_or_session(server, start_client, route, interrupts):
    child = start_client(route, 8)
    child.run(method("recover"), 0)
    child.run(method("close"))
    child.begin(interrupt_at_random, interrupts, interrupts)
    assert child.result(60 + interrupts / 4), "some call was never interrupted"
    wait_until(lambda: mapped_segments(child.pid) == [])
