"""`mapped` from a GPU: the worker pins its own mapping of L1, and runs the DMA."""

import itertools
import os
import time
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from kvshm.transport.client.channel import Channel
from kvshm.transport.cuda import pinning
from kvshm.transport.protocol.leasing import DMA_GRACE_S
from kvshm.transport.protocol.messages import Register
from kvshm.transport.routes.mapped import SLICE_BYTES
from tests.cuda import stand_in
from tests.cuda.helpers import assert_round_trip
from tests.faults import raw
from tests.faults.children import mapped_segments
from tests.faults.raw import Raw
from tests.support.routes import Route
from tests.support.servers import wait_until

pytestmark = [pytest.mark.cuda, pytest.mark.stand_in]
MAPPED = Route("mapped", on_gpu=True)


def test_all_of_l1_is_pinned_in_small_slices_that_break_no_capture(start_server):
    server, kv, panel = start_server(size_gb=5 / 32), MAPPED.kv(), stand_in.panel()
    panel.largest_registration = panel.strict_registrations = 0
    with MAPPED.client(server, kv) as client:
        assert_round_trip(client, kv)
        wait_until(lambda: panel.registered_bytes == 160 << 20)
        pushes = panel.context_pushes
        assert_round_trip(client, kv, seed=1)
        assert panel.context_pushes == pushes + 2  # for the fences: our own threads keep theirs
    assert (panel.largest_registration, panel.strict_registrations) == (SLICE_BYTES, 0)
    assert (panel.registered_bytes, stand_in.panel(server.process.pid).contexts) == (0, 0)


def test_a_worker_rests_after_each_slice_that_it_pins_or_unpins(start_server, monkeypatch):
    """By a clock of the test's own, each call of the driver's takes a second."""
    server, kv, call = start_server(size_gb=5 / 32), MAPPED.kv(), pinning.call
    clock, calls = SimpleNamespace(now=0.0), []

    def sleep(seconds):
        clock.now += seconds

    def slow_call(name, address, *arguments):
        call(name, address, *arguments)
        calls.append((address, clock.now))
        sleep(1)

    monkeypatch.setattr(pinning, "time", SimpleNamespace(monotonic=lambda: clock.now, sleep=sleep))
    monkeypatch.setattr(pinning, "call", slow_call)
    with MAPPED.client(server, kv) as client:
        assert_round_trip(client, kv)
        wait_until(lambda: stand_in.panel().registered_bytes == 160 << 20)
    l1 = range(calls[0][0], calls[0][0] + (160 << 20))
    starts = [started_at for address, started_at in calls if address in l1]
    assert len(starts) == 2 * len(l1) // SLICE_BYTES
    assert min(later - earlier for earlier, later in itertools.pairwise(starts)) >= 2


def test_a_dead_servers_pool_is_unpinned_and_unmapped(server):
    kv, panel = MAPPED.kv(), stand_in.panel()
    with MAPPED.client(server, kv) as client:
        assert_round_trip(client, kv)
        server.kill()
        wait_until(lambda: not panel.registered_bytes)
        wait_until(lambda: not any(f"{server.epoch:x}" in n for n in mapped_segments(os.getpid())))
        server.start()
        assert_round_trip(client, kv)


@pytest.mark.parametrize("runs_dma", [False, True])
def test_a_dead_workers_reservation_is_kept_while_its_dma_may_land(server, runs_dma):
    with Raw(server) as peer:
        peer.ask(replace(raw.REGISTER, runs_dma=runs_dma))
        assert peer.ask(raw.store(1)).lease
        died_at = time.monotonic()
    wait_until(lambda: server.status()["clients"] == 0)
    wait_until(lambda: server.status()["used_bytes"] == 0, 20 if runs_dma else 0)
    assert not runs_dma or time.monotonic() >= died_at + DMA_GRACE_S


def test_a_worker_says_that_it_runs_dma(server, monkeypatch):
    sent, send = [], Channel.send_together
    monkeypatch.setattr(Channel, "send_together", lambda *a: (sent.extend(a[1]), send(*a)))
    for route in MAPPED, Route("mapped"):
        with route.client(server, route.kv()):
            pass
    assert [body.runs_dma for body, _ in sent if isinstance(body, Register)] == [True, False]
