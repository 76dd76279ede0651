"""The server makes no full collections, so whatever it leaves in a reference cycle is a leak."""

import collections
import contextlib
import gc
import urllib.error
import urllib.request

import pytest
from msgspec.structs import replace

from kvshm.transport.protocol import messages as m
from tests.faults import raw, traps
from tests.faults.engine import MAPPED, RING, Engine, tokens
from tests.support.servers import free_port, wait_until


def keep_garbage():
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)


def garbage():
    gc.collect()
    return collections.Counter(type(each).__qualname__ for each in gc.garbage)


def ask_by_http(port):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for path in "healthcheck", "status", "metrics", "nothing":
        with contextlib.suppress(urllib.error.HTTPError):
            opener.open(f"http://127.0.0.1:{port}/{path}", timeout=20).close()


def work(server, l2, http_port):
    for route in MAPPED, RING:
        with Engine(server.url, route) as engine:
            engine.store(1)
            engine.client.store(tokens(1), range(160), retain_s=0.1).result()
            for prompt in range(10, 15):  # more than the pool holds
                engine.store(prompt)
            engine.load(1)
    with raw.Raw(server) as peer:
        for request in [*raw.GUARDED, replace(raw.REGISTER, route="cuda_ipc"), m.Clear("nobody")]:
            peer.ask(request)
    wait_until(lambda: not server.status()["l2_queued_chunks"])
    for path in l2.glob("*/*.kv1"):
        path.write_bytes(path.read_bytes()[:200])
    with Engine(server.url, RING) as engine:
        engine.load(1)
        engine.store(2)
        server.run(traps.arm, "copying", "load", "raise")
        engine.attempt(("load", 2))
    with raw.Raw(server) as peer:
        peer.ask(m.Clear(l2=True))
    ask_by_http(http_port)
    wait_until(lambda: server.status()["clients"] == 0)


@pytest.mark.parametrize(("kept", "policy"), [(False, "LRU"), (True, "adaptive")])
def test_a_whole_workload_leaves_no_reference_cycle(server, tmp_path, policy):
    l2, http_port = tmp_path / "l2", free_port()
    server.start("--l2", l2, "--http-port", http_port, "--eviction-policy", policy)
    ask_by_http(http_port)  # which imports modules, and that leaves cycles once
    server.run(keep_garbage)
    work(server, l2, http_port)
    assert server.status()["l2_bad_objects_total"]
    assert server.run(garbage) == {}
