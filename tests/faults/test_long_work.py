"""Long work goes in steps, and the loop serves other clients between them."""

import gc

import pytest
from msgspec.structs import replace

from kvshm.server.cache.entries import Entry
from kvshm.transport.protocol import messages as m
from tests.faults import raw
from tests.support.servers import ServerProcess, wait_until

MANY = 20_000
POOL_BYTES = 32 << 20
LARGE = m.Namespace(b"large", 16, (m.Group(1, 0, (POOL_BYTES,)),))
LARGE_STORE = replace(raw.store(1), namespace=LARGE)


@pytest.fixture
def client(server):
    with raw.Raw(server) as client:
        client.ask(raw.REGISTER)
        yield client


@pytest.fixture
def evicter(server, client):
    """A client whose one entry must evict the many that `client` has stored."""
    assert client.ask(m.Commit(client.ask(raw.store(MANY)).lease)) == m.Done(MANY)
    with raw.Raw(server) as evicter:
        evicter.ask(replace(raw.REGISTER, block_bytes=(POOL_BYTES,)))
        yield evicter


def status_amid(client, request):
    """The status just after the first step of a request, and that request's answer."""
    client.send(request, m.Status())
    return client.receive().body.status, client.receive().body


def test_a_long_store_is_reserved_and_committed_in_steps(client):
    status, reserved = status_amid(client, raw.store(MANY))
    assert 0 < status["leased_chunks"] < MANY == len(reserved.chunks[0])
    status, done = status_amid(client, m.Commit(reserved.lease))
    assert 0 < status["chunks"] < MANY == done.chunks


def test_a_large_entry_evicts_in_steps_and_is_stored(evicter):
    status, reserved = status_amid(evicter, LARGE_STORE)
    assert 0 < status["evicted_chunks_total"] < MANY
    assert evicter.ask(m.Commit(reserved.lease)) == m.Done(1)


def test_a_store_waits_for_the_one_before_it_whose_prompt_it_continues(client):
    client.send(raw.store(MANY), replace(raw.store(MANY + 1), chunks=[[MANY]]))
    first, second = client.receive(), client.receive()
    assert (len(first.body.chunks[0]), second.body.chunks) == (MANY, [[MANY]])


def test_a_client_that_leaves_between_two_steps_keeps_no_space(server, client):
    client.send(raw.store(MANY), m.Unregister())
    assert [client.receive().body for _ in range(2)] == [m.Done(), m.Refusal(m.NO_SESSION)]
    assert server.status()["used_bytes"] == 0


def test_a_clear_lets_other_requests_in_between_its_steps(tmp_path, request):
    server = ServerProcess(tmp_path / "log")
    request.addfinalizer(server.close)
    with raw.Raw(server) as client:
        client.ask(raw.REGISTER)
        assert client.ask(m.Commit(client.ask(raw.store(50_000)).lease)) == m.Done(50_000)
        server.pause()  # so that both have arrived before it starts on the first
        client.send(m.Clear())
        client.send(m.Status())
        server.resume()
        assert 0 < client.receive().body.status["chunks"] < 50_000
        assert client.receive().body == m.Done(50_000)


def test_entries_that_replace_others_do_not_pile_up_for_one_long_collection(server):
    with raw.Raw(server) as client:
        client.ask(raw.REGISTER)
        client.ask(m.Commit(client.ask(raw.store(100)).lease))  # too few to start a collection
        wait_until(lambda: server.run(_count_young_entries) == 0)


def _count_young_entries():
    return sum(isinstance(each, Entry) for number in (0, 1) for each in gc.get_objects(number))
