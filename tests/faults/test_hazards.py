"""Faults in the plumbing itself: threads that cannot start, clean-up that raises, hung copies."""

import itertools
import os
import signal
import threading
import time

import numpy as np
import pytest
import zmq

import kvshm
from kvshm.server.service import Service
from kvshm.server.status.report import StatusReport
from kvshm.transport.client import connection
from kvshm.transport.client.channel import Channel
from tests.cuda import stand_in
from tests.cuda.helpers import CUDA_IPC
from tests.faults.engine import PROMPT_TOKENS, RING, WAIT_S, Engine, assert_pool_is_whole, tokens
from tests.support.routes import Route
from tests.support.servers import wait_until

BLOCKS = range(160)
SERVER_COPIES = [
    pytest.param(RING, id="ring"),
    pytest.param(CUDA_IPC, id="cuda_ipc", marks=pytest.mark.cuda),
]
_start_thread = threading.Thread.start


def allow_threads(count):
    started = itertools.count()

    def start(thread):
        if next(started) >= count:
            raise RuntimeError("can't start new thread")
        _start_thread(thread)

    threading.Thread.start = start


def plant_fault(owner, name):
    def fail(*_):
        raise RuntimeError("a planted fault")

    setattr(owner, name, fail)


@pytest.fixture
def hung(server):
    """The server's driver, whose copies run again when the test is over."""
    panel = stand_in.panel(server.pid)
    yield panel
    panel.hold_copies = 0


@pytest.mark.parametrize("route", SERVER_COPIES)
def test_a_registered_client_needs_no_new_thread_in_the_server(server, route):
    """A copy that was refused for want of a thread must not run later, in another's space."""
    with Engine(server.url, route, width=64) as own:
        server.run(allow_threads, 0)
        assert own.store(1) == own.load(1) == PROMPT_TOKENS


@pytest.mark.parametrize("threads", [0, 1])
def test_a_registration_without_threads_is_refused_and_the_server_goes_on(server, threads):
    with Engine(server.url, width=64) as bystander:
        bystander.store(1)
        server.run(allow_threads, threads)
        with pytest.raises(kvshm.Error, match=r"thread.*ulimit -u"):
            Engine(server.url, RING, width=64).register()
        time.sleep(0.3)  # several of the server's checks
        assert server.status()["clients"] == 1
        assert bystander.load(1) == PROMPT_TOKENS
    assert server.terminate() == 0


def test_a_check_that_raises_does_not_end_the_server(server):
    with Engine(server.url, width=64) as own:
        server.run(plant_fault, Service, "tick")
        wait_until(lambda: "a planted fault" in server.log)
        assert own.store(1) == own.load(1) == PROMPT_TOKENS
    assert server.terminate() == 0


@pytest.mark.parametrize("route", SERVER_COPIES)
def test_a_fault_after_a_copy_keeps_neither_its_client_nor_the_server(server, route):
    with Engine(server.url, route, width=64) as own:
        server.run(plant_fault, StatusReport, "transferred")
        own.attempt(("store", 1), ("load", 1))
        wait_until(lambda: "a planted fault" in server.log)
    wait_until(lambda: server.status()["clients"] == server.status()["leased_chunks"] == 0)
    assert server.terminate() == 0


@pytest.mark.cuda
@pytest.mark.stand_in
def test_a_second_signal_ends_a_server_whose_copy_hangs(server, hung):
    with Engine(server.url, CUDA_IPC, width=64) as own:
        hung.hold_copies = 1
        store = own.client.store(tokens(1), BLOCKS)
        wait_until(lambda: hung.queued_copies)
        os.kill(server.pid, signal.SIGTERM)
        time.sleep(0.3)
        assert server.is_alive(), "its DMA may still write L1"
        assert server.terminate() == 1
        assert isinstance(store.exception(WAIT_S), kvshm.Error)
    assert server.shm_names() == []


@pytest.mark.cuda
@pytest.mark.stand_in
@pytest.mark.parametrize("transport", ["cuda_ipc", "mapped"])
def test_a_hung_copy_is_overdue_and_holds_up_no_later_load(server, transport, monkeypatch):
    monkeypatch.setattr(connection, "DEADLINE_S", 1)
    panel = stand_in.panel(server.pid if transport == "cuda_ipc" else None)
    with Engine(server.url, Route(transport, on_gpu=True), width=64) as own:
        own.store(1)
        panel.hold_copies = 1
        try:
            load = own.client.retrieve(tokens(1), BLOCKS)
            wait_until(lambda: panel.queued_copies)
            miss = own.client.retrieve(tokens(2), BLOCKS)
            assert miss.result(WAIT_S) == 0 and not load.abandoned
            wait_until(lambda: load.abandoned)
            assert not load.done(), "its DMA may still land"
        finally:
            panel.hold_copies = 0
        load.exception(WAIT_S)
        own.recover(3)
    assert_pool_is_whole(server)


@pytest.mark.cuda
@pytest.mark.stand_in
def test_a_client_whose_clean_up_fails_still_reconnects(server):
    with Engine(server.url, Route("ring", on_gpu=True), width=64) as own:
        stand_in.panel().fail("cuStreamDestroy", stand_in.ECC_UNCORRECTABLE)
        server.kill()
        wait_until(lambda: not stand_in.panel().fail_times)
        server.start()
        wait_until(lambda: server.status()["clients"] == 1)
        own.recover(1)
    stand_in.panel().streams -= 1  # the one that could not be destroyed


@pytest.mark.cuda
@pytest.mark.stand_in
def test_a_socket_error_does_not_free_blocks_that_the_server_may_write(server, hung, monkeypatch):
    def fail(*_):
        raise zmq.ZMQError(zmq.EFAULT)

    with Engine(server.url, CUDA_IPC, width=64) as own:
        own.store(1)
        hung.hold_copies = 1
        load = own.client.retrieve(tokens(1), BLOCKS)
        wait_until(lambda: hung.queued_copies)
        with monkeypatch.context() as patch:
            patch.setattr(Channel, "receive_together", fail)
            time.sleep(0.3)
        with pytest.raises(TimeoutError):
            load.exception(0.5)
        hung.hold_copies = 0
        load.exception(WAIT_S)
        assert own.holds(1)  # so its DMA has ended
    assert_pool_is_whole(server)


@pytest.mark.cuda
def test_a_store_given_up_while_it_waits_for_compute_evicts_nothing(server):
    with Engine(server.url, CUDA_IPC) as own:
        for prompt in range(4):
            own.store(prompt, 8)
        own.kv.buffer.compute(np.zeros_like(own.kv.read()), 0.3)
        store = own.client.store(tokens(9), BLOCKS)
        time.sleep(0.1)
        store.abandon()
        assert own.client.store([], []).result(WAIT_S) == 0  # which comes after it
        assert store.cancelled()
        assert own.stats()["evicted_chunks_total"] == 0
