"""While one request keeps the server's loop, the other clients' lookups and heartbeats go on."""

import gc
import sys

from kvshm.server.cache.entries import Entry
from kvshm.transport.protocol import messages as m
from tests.faults import raw
from tests.support.servers import ServerProcess, wait_until

# The server, but that a store of 3 chunks keeps the loop for as long as a file exists.
SLOW = """
import pathlib, runpy, sys, time
from kvshm.server.cache.cache import Cache
flag, reserve = pathlib.Path(sys.argv[1]), Cache.reserve
def slowly(cache, store, rank):
    if len(store.chunks[0]) == 3:
        flag.touch()
        while flag.exists():
            time.sleep(0.01)
    return reserve(cache, store, rank)
Cache.reserve = slowly
sys.argv = sys.argv[4:]
runpy.run_module("kvshm", run_name="__main__")
"""


def test_lookups_overtake_long_work_and_are_answered_and_counted_once(tmp_path, request):
    flag = tmp_path / "busy"
    server = ServerProcess(tmp_path / "log", launcher=[sys.executable, "-c", SLOW, flag])
    request.addfinalizer(server.close)
    request.addfinalizer(lambda: flag.unlink(missing_ok=True))
    with raw.Raw(server) as slow, raw.Raw(server) as other:
        assert slow.ask(raw.REGISTER) == other.ask(raw.REGISTER) == m.Done()
        assert other.ask(m.Commit(other.ask(raw.store(2)).lease)) == m.Done(2)
        slow.send(raw.store(3))
        wait_until(flag.exists)

        other.send(m.Status())  # this needs the loop, so it waits
        assert other.ask(m.Lookup(raw.NAMESPACE, raw.keys(3))) == m.Done(2)
        assert other.ask(m.Heartbeat()) == m.Done()
        flag.unlink()

        assert slow.receive().body.chunks == [[2]]
        assert isinstance(other.receive().body, m.Report)
        status = other.ask(m.Status()).status
        assert (status["lookup_tokens_total"], status["hit_tokens_total"]) == (48, 32)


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
