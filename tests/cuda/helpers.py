import numpy as np

from tests.support.memory import tokens_of
from tests.support.routes import Route

WAIT_S = 30
CUDA_IPC, AUTO = Route("cuda_ipc", on_gpu=True), Route("auto", on_gpu=True)


def assert_round_trip(client, kv, seed=0):
    """Store blocks 0 to 31, load them into 32 to 63, and compare all of the memory."""
    tokens = tokens_of(seed, 512)
    kv.scramble(seed + 100)
    expected = kv.expecting(range(32, 64), kv.contents(range(32)))
    assert client.store(tokens, range(32)).result(WAIT_S) == 512
    assert client.retrieve(tokens, range(32, 64)).result(WAIT_S) == 512
    assert np.array_equal(kv.read(), expected)


def routes_in_use(server):
    return [row["route"] for row in server.status()["client_details"]]
