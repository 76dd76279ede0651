import numpy as np

from tests.support.memory import PagedKV
from tests.support.routes import Route
from tests.support.servers import wait_until

MAPPED = Route("mapped")
PATIENT = ("--l2-deadline-s", 30)  # so that a busy machine does not turn a hit into a miss


def flushed(server):
    """The status, once nothing waits to be written."""
    return wait_until(lambda: not (status := server.status())["l2_queued_chunks"] and status, 60)


def store(server, *prompts, route=MAPPED):
    with route.client(server, PagedKV()) as client:
        written = [client.store(tokens, range(96)).result(30) for tokens in prompts]
    flushed(server)
    return written


def load(server, tokens, route=MAPPED):
    """Retrieve what `store` stored, check every byte, and return how many tokens came."""
    kv = PagedKV(seed=1)
    expected = kv.read()
    with route.client(server, kv) as client:
        loaded = client.retrieve(tokens, range(96)).result(60)
    kv.by_block(expected)[: loaded // 16] = PagedKV().contents(range(loaded // 16))
    assert np.array_equal(kv.read(), expected)
    return loaded


def restart(server):
    assert server.stop() == 0
    server.start()
