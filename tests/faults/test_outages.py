"""A server that dies, stops or returns, as a client sees it."""

import gc
import logging
import os
import time
from unittest import mock

import pytest

import kvshm
from kvshm.connector import library, link
from kvshm.shm_layout import segment
from kvshm.shm_layout.key import KeySegment
from kvshm.shm_layout.pool import Pool
from kvshm.transport.client.channel import Absent
from tests.faults import engine
from tests.faults.children import mapped_segments
from tests.faults.engine import MAPPED, PROMPT_TOKENS, RING, WAIT_S, Engine, tokens
from tests.support.servers import wait_until

BLOCKS = range(160)


@pytest.fixture
def warnings(caplog):
    def so_far():
        return [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING]

    return so_far


@pytest.fixture
def no_collector():
    """Memory must go back when its last user leaves, not at some later collection."""
    gc.disable()
    yield
    gc.enable()


def maps_epoch(epoch):
    return any(name.startswith(segment.name_of(epoch, "")) for name in mapped_segments(os.getpid()))


@pytest.mark.parametrize("busy", [False, True], ids=["idle", "busy"])
@pytest.mark.parametrize(
    ("end", "heartbeat_s", "down_s", "route"),
    [("kill", 1000, 0, MAPPED), ("kill", 0.2, 1, RING), ("terminate", 1000, 0.3, RING)],
    ids=["faster than a heartbeat", "slower than a heartbeat", "after a clean stop"],
)
def test_a_client_returns_unaided_and_warns_once_each_way(
    server, end, heartbeat_s, down_s, route, busy, warnings, monkeypatch, no_collector
):
    monkeypatch.setattr(library, "_HEARTBEAT_INTERVAL_S", heartbeat_s)
    with Engine(server.url, route, width=64) as own:
        own.store(1)
        old_epoch = server.epoch
        under_way = [own.client.store(tokens(n), BLOCKS) for n in range(100, 300) if busy]
        getattr(server, end)()
        deadline = time.monotonic() + down_s
        while time.monotonic() < deadline:
            assert not busy or own.lookup(1) == 0
            time.sleep(0.01)
        server.start()
        wait_until(lambda: server.status()["clients"] == 1)
        for future in under_way:
            assert isinstance(future.exception(WAIT_S), kvshm.Error | None)
        assert own.store(1) == own.load(1) == PROMPT_TOKENS
        wait_until(lambda: not maps_epoch(old_epoch))
    outage, recovery = warnings()
    assert "running uncached" in outage and "caching resumes" in recovery


@pytest.mark.parametrize("opened", [KeySegment, Pool])
def test_a_server_that_exits_under_a_joining_client_costs_it_no_later_request(
    server, opened, monkeypatch
):
    def open_too_late(epoch, open_segment=opened.open):
        server.terminate()
        return open_segment(epoch)

    monkeypatch.setattr(link, "_RETRY_S", 1000)  # so that only a request starts an attempt
    with Engine(server.url, width=64) as own:
        server.kill()
        assert own.lookup(1) == 0
        server.start()
        with mock.patch.object(opened, "open", open_too_late), pytest.raises(kvshm.Error):
            own.store(1)
        server.start()
        assert own.store(1) == PROMPT_TOKENS


@pytest.mark.parametrize(("is_replaced", "says"), [(False, "no server"), (True, "restarted")])
def test_dev_shm_is_not_blamed_for_a_server_that_exits_after_its_greeting(
    server, is_replaced, says, monkeypatch
):
    def open_too_late(epoch, open_segment=KeySegment.open):
        server.terminate()
        if is_replaced:
            server.start()
        return open_segment(epoch)

    monkeypatch.setattr(KeySegment, "open", open_too_late)
    with pytest.raises(kvshm.Error, match=says):
        kvshm.connect(server.url)


def test_the_first_request_after_a_restart_succeeds(server):
    with Engine(server.url, width=64) as own:
        for prompt in range(3):
            server.kill()
            server.start()
            assert own.store(prompt) == PROMPT_TOKENS


@pytest.mark.parametrize(
    ("fault", "remedy"), [("kill", "kvshm server --port"), ("pause", "resume it")]
)
def test_while_the_server_is_down_futures_fail_and_lookups_miss(server, fault, remedy, warnings):
    with Engine(server.url, RING, width=64) as own:
        own.store(1)
        getattr(server, fault)()
        futures = [
            transfer(tokens(1), BLOCKS)
            for transfer in (own.client.store, own.client.retrieve) * 100
        ]
        assert own.lookup(1) == 0
        deadline = time.monotonic() + 30  # for all of them: none waits out a timeout of its own
        for future in futures:
            error = future.exception(deadline - time.monotonic())
            assert isinstance(error, kvshm.Error) and remedy in str(error)
        assert own.lookup(1) == 0
        with pytest.raises(kvshm.Error, match=remedy):
            own.client.stats()
        wait_until(warnings)
    assert len(warnings()) == 1


def test_a_server_that_was_stopped_for_long_still_has_its_cache(server, warnings):
    with Engine(server.url, width=64) as own:
        own.store(1)
        server.pause()
        assert own.lookup(1) == 0
        wait_until(warnings)
        server.resume()
        wait_until(lambda: own.lookup(1))
        assert own.load(1) == PROMPT_TOKENS
        wait_until(lambda: server.status()["clients"] == 1)
    assert len(warnings()) == 2


@pytest.mark.parametrize("fault", ["kill", "pause"])
def test_close_needs_no_server(server, fault):
    with Engine(server.url, RING, width=64) as own:
        getattr(server, fault)()
        future = own.client.store(tokens(1), BLOCKS)
    assert isinstance(future.exception(WAIT_S), kvshm.Error)


def test_a_view_outlives_its_server_and_then_the_old_pool_goes(server, no_collector):
    with Engine(server.url, width=64) as own:
        own.store(1)
        old_epoch = server.epoch
        with own.client.view(tokens(1)) as chunks:
            before = engine.bytes_of(chunks)
            server.kill()
            server.start()
            own.recover(2)
            assert maps_epoch(old_epoch)
            assert engine.bytes_of(chunks) == before
        del chunks
        wait_until(lambda: not maps_epoch(old_epoch))


def test_a_view_keeps_its_lease_when_its_client_closes(server):
    with Engine(server.url) as own, Engine(server.url) as other:
        own.store(1)
        with own.client.view(tokens(1)) as chunks:
            before = engine.bytes_of(chunks)
            own.close()
            engine.churn(other)
            assert engine.bytes_of(chunks) == before
    engine.assert_pool_is_whole(server)


def test_a_server_of_another_chunk_size_still_serves_an_old_client(server):
    with Engine(server.url, width=64) as own:
        server.kill()
        server.start("--chunk-size", 48)
        own.recover(1)
        assert own.lookup(1) == PROMPT_TOKENS


def test_a_refusal_that_lasts_is_reported_once_after_the_outage(warnings, monkeypatch):
    monkeypatch.setattr(link, "_RETRY_S", 0.001)
    monkeypatch.setattr(link, "_RETRY_AFTER_FAULT_S", 0.001)
    absent, refused = Absent("absent"), kvshm.Error("another release")
    script = [absent, kvshm.Error("shutting down"), absent, *[refused] * 10, absent, refused]

    def attach():
        raise script.pop(0) if script else absent

    watcher = link.Link(attach, 10)
    watcher.connect_in_background(0)
    wait_until(lambda: not script)
    watcher.close()
    assert [warning.rpartition(": ")[2] for warning in warnings()] == ["absent", "another release"]
