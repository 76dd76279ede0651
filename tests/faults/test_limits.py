"""What is past a limit is refused, and other clients carry on."""

import contextlib
import tracemalloc

import numpy as np
import pytest
import torch
import zmq
from msgspec.structs import replace
from zmq.utils.monitor import recv_monitor_message

import kvshm
from kvshm.connector.transfers import MAX_QUEUED
from kvshm.server.sessions import MAX_LEASES, MAX_SESSIONS, MAX_WAITING
from kvshm.transport.protocol import messages as m
from kvshm.transport.protocol import wire
from kvshm.transport.protocol.leasing import WINDOW
from tests.faults import raw
from tests.faults.engine import POOL_CHUNKS, PROMPT_TOKENS, WAIT_S, Engine, tokens
from tests.faults.raw import NAMESPACE, REGISTER, Raw
from tests.faults.traps import hold_stores
from tests.support.routes import ROUTES
from tests.support.servers import wait_until

GROUP = NAMESPACE.groups[0]
ALLOCATION = m.Allocation(bytes(64), 1)


@pytest.fixture
def peer(server):
    """Registered, beside a bystander that must not notice it."""
    with Engine(server.url, width=64) as bystander:
        bystander.store(1)
        with Raw(server) as peer:
            assert peer.ask(REGISTER) == m.Done()
            yield peer
        assert bystander.load(1) == PROMPT_TOKENS
        wait_until(lambda: server.status()["leased_chunks"] == 0)
    assert "Traceback" not in server.log


def test_each_size_is_accepted_at_its_limit_and_refused_past_it(peer):
    def lookup(chunks=1, **changes):
        return m.Lookup(replace(NAMESPACE, **changes), bytes(chunks * m.KEY_BYTES))

    def ranks(count):
        return lookup(groups=(replace(GROUP, block_bytes=(1,) * count),))

    for limit, request in [
        (m.MAX_CHUNKS, lookup),
        (m.MAX_ENTRIES // 8, lambda chunks: lookup(chunks, groups=(GROUP,) * 8)),
        (m.MAX_CHUNK_TOKENS, lambda count: lookup(chunk_tokens=count)),
        (m.MAX_GROUPS, lambda count: lookup(groups=(GROUP,) * count)),
        (m.MAX_RANKS, ranks),
    ]:
        assert peer.ask(request(limit)) == m.Done(0)
        assert any(word in peer.refusal(request(limit + 1)) for word in ("limit", "names over"))
    assert "limit" in peer.refusal(replace(REGISTER, label="x" * (m.MAX_LABEL_CHARS + 1)))
    export = m.CudaExport(b"", [ALLOCATION] * (m.MAX_ALLOCATIONS + 1), ALLOCATION, 1, [])
    assert "limit" in peer.refusal(replace(REGISTER, route="cuda_ipc", cuda=export))


def test_an_oversized_message_is_not_sent_and_would_only_cost_its_connection(peer):
    body = m.Copy(raw.store(1), [bytes(m.MAX_MESSAGE_BYTES)])
    with pytest.raises(kvshm.Error, match="over the limit"):
        next(wire.encode_requests([(body, 1)], 1, b"", 1))
    with peer.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
        monitor.rcvtimeo = WAIT_S * 1000
        peer.send(body)
        assert recv_monitor_message(monitor)["event"] == zmq.EVENT_DISCONNECTED
        peer.socket.disable_monitor()


def test_leases_are_limited(peer):
    peer.ask(m.Commit(peer.ask(raw.store(1)).lease))
    retrieve = m.Retrieve(NAMESPACE, raw.keys(1), [0])
    leases = [peer.ask(retrieve).lease for _ in range(MAX_LEASES)]
    assert f"{MAX_LEASES} leases" in peer.refusal(retrieve)
    peer.ask(m.Release(leases[0]))
    assert peer.ask(retrieve).lease


def test_clients_are_limited(peer, server):
    for _ in range(MAX_SESSIONS - 2):
        peer.session = peer.key.lock_session()
        assert peer.ask(REGISTER) == m.Done()
    with pytest.raises(kvshm.Error, match=f"{MAX_SESSIONS} clients, the limit"):
        Engine(server.url, width=64).register()


def test_a_clients_waiting_copies_are_limited(peer):
    peer.session = peer.key.lock_session()
    peer.ask(replace(REGISTER, route="ring"))
    for _ in range(MAX_WAITING):
        peer.send(m.Probe())  # each waits for a slot that never comes
    assert f"{MAX_WAITING} copies waiting" in peer.refusal(m.Probe())


def test_a_peer_that_reads_no_replies_holds_up_nobody(peer, server):
    peer.socket.sndtimeo = WAIT_S * 1000
    for _ in range(10_000):  # more replies than ZMQ and the kernel will keep
        peer.send(m.Status(), m.Status())
    peer.send(m.Lookup(NAMESPACE, raw.keys(1)))
    wait_until(lambda: server.status()["lookup_tokens_total"], WAIT_S)  # so all have been served
    with Engine(server.url, width=64) as other:
        assert other.load(1) == PROMPT_TOKENS


def test_too_many_regions_or_chunks_are_refused_before_anything_is_sent(server):
    with kvshm.connect(server.url) as client:
        scattered = torch.zeros(1, 2 * m.MAX_REGIONS + 2, dtype=torch.uint8)[:, ::2]
        with pytest.raises(kvshm.Error, match=f"more than {m.MAX_REGIONS} separate runs"):
            client.register([scattered])
    server.kill()
    server.start("--chunk-size", 1)
    with kvshm.connect(server.url) as client:
        client.register([torch.zeros(4, 8)], block_size=1)
        with pytest.raises(kvshm.Error, match=f"over the limit of {m.MAX_CHUNKS}"):
            client.lookup(np.zeros(m.MAX_CHUNKS + 1, int))


def test_vast_input_is_refused_or_ignored_before_it_is_expanded(server):
    layers = [torch.empty(1, 1 << 18, 2, dtype=torch.uint8)[..., 0] for _ in range(40)]
    vast = range(10**8), range(10**30), np.broadcast_to(np.int8(0), 10**8)
    with Engine(server.url, width=64) as own, contextlib.ExitStack() as stack:
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        for values in vast:
            with pytest.raises(kvshm.Error, match=f"over the limit of {m.MAX_CHUNKS}"):
                own.client.lookup(values)
            own.client.store(values, values, prompt_len=256).result(WAIT_S)
            assert own.client.lookup(values[:512]) == 256
        with pytest.raises(kvshm.Error, match=f"more than {m.MAX_REGIONS} separate runs"):
            own.client.register(layers)
        assert tracemalloc.get_traced_memory()[1] < 64 << 20


def test_a_clients_queue_of_transfers_is_bounded(server, monkeypatch):
    release = hold_stores(monkeypatch)
    with Engine(server.url, width=64) as own, contextlib.ExitStack() as stack:
        stack.callback(release.set)
        first = own.client.store(tokens(2), range(160))
        queued = [own.client.store([], []) for _ in range(MAX_QUEUED - 1)]
        assert "are waiting" in str(own.client.store([], []).exception(0))
        assert own.load(1) == 0
        assert all(future.cancel() for future in queued[2 * WINDOW :])
        release.set()
        assert (first.result(WAIT_S), queued[0].result(WAIT_S)) == (PROMPT_TOKENS, 0)


@pytest.mark.parametrize("route", ROUTES)
def test_a_prompt_of_a_million_tokens_works(server, route):
    kv = route.kv(layers=2, heads=1, width=2, blocks=1 << 16)
    prompt, sources = np.arange(1 << 20), np.random.default_rng(0).permutation(kv.blocks)
    contents = kv.contents(sources)
    with route.client(server, kv) as client:
        assert client.store(prompt, sources).result(WAIT_S) == len(prompt)
        kv.scramble(1)
        assert client.lookup(prompt) == len(prompt)
        assert client.retrieve(prompt, sources[::-1]).result(WAIT_S) == len(prompt)
    assert np.array_equal(kv.contents(sources[::-1]), contents)


def test_a_burst_of_three_pools_keeps_the_newest_and_reports_what_it_wrote(server):
    prompts = [tokens(prompt, 8) for prompt in range(3 * POOL_CHUNKS // 8)]
    with Engine(server.url) as own:
        futures = [own.client.store(prompt, range(160)) for prompt in prompts]
        assert [future.result(WAIT_S) for future in futures] == [2048] * 12
        assert [own.client.lookup(prompt) for prompt in prompts] == [0] * 8 + [2048] * 4
        with contextlib.ExitStack() as views:
            for prompt in prompts[-4:-1]:
                views.enter_context(own.client.view(prompt))
            assert own.store(99) == own.load(99) == 2048  # of 2560: the rest is leased
