"""SIGKILL and SIGSTOP of each side, at each step of the protocol, on each route.

Each case runs with and without --keep-l1.
"""

import dataclasses

import pytest

import kvshm
from kvshm.server.keep.lease_records import LeaseRecorder
from kvshm.transport.client.connection import SILENCE_S
from tests.faults import traps
from tests.faults.children import mapped_segments
from tests.faults.engine import (
    CHURNED,
    MAPPED,
    PROMPT_CHUNKS,
    PROMPT_TOKENS,
    Engine,
    assert_pool_is_whole,
    churn,
    method,
)
from tests.support.routes import ROUTES
from tests.support.servers import wait_until

CACHED, NEW = 1, 2
SAMPLE = {
    "kill_client": [
        "mapped-client-copying-store",
        "mapped-client-heard-Retrieve",
        "ring-client-heard-Register",
        "ring-server-copying-load",
        "cuda_ipc-server-copying-store",
        "gpu_mapped-client-copying-store",
    ],
    "stop_client": [
        "mapped-client-copying-load",
        "ring-client-copying-store",
        "cuda_ipc-client-heard-Copy_store",
    ],
    "kill_server": [
        "mapped-server-got-Commit",
        "ring-server-copying-load",
        "gpu_ring-client-copying-store",
        "gpu_mapped-client-copying-load",
        "cuda_ipc-server-copying-load",
    ],
    "stop_server": ["ring-server-copying-store", "cuda_ipc-server-got-Copy_load"],
    "hand_over": [
        "mapped-client-heard-Store-kept",
        "mapped-client-copying-load-kept",
        "ring-server-copying-store-kept",
    ],
}


def at_every_step(fault, kept_or_not=(False, True)):
    cases = {
        f"{route.id}-{step}{'-kept' * kept}": (route, step, kept)
        for kept in kept_or_not
        for route in ROUTES
        for step in traps.steps_of(*route.values)
    }
    assert set(SAMPLE[fault]) <= set(cases)
    parameters = []
    for name, (route, step, kept) in cases.items():
        marks = [*route.marks, *([] if name in SAMPLE[fault] else [pytest.mark.full])]
        parameters.append(pytest.param(*route.values, step, kept, id=name, marks=marks))
    return pytest.mark.parametrize(("route", "step", "kept"), parameters)


@pytest.fixture
def client(server, start_client, route, step):
    return stopped_at(server, start_client, route, step)


def stopped_at(server, start_client, route, step):
    """A client on its way through a store and a load, with one side stopped at the step."""
    with Engine(server.url) as writer:
        writer.store(CACHED)
    client = start_client(route)
    trapped = client if step.side == "client" else server
    trapped.run(traps.arm, step.moment, step.subject)
    leave = [("close",)] if step.subject == "Unregister" else []
    client.begin(method("attempt"), ("register",), ("store", NEW), ("load", CACHED), *leave)
    wait_until(trapped.is_stopped, 60)
    return client


@at_every_step("kill_client")
def test_a_killed_client_leaves_whole_chunks_or_none(server, client, route, step):
    client.kill()
    server.resume()
    wait_until(lambda: server.status()["clients"] == 0)
    assert_nothing_is_left(server)


@at_every_step("stop_client")
def test_a_stopped_client_holds_up_nobody_and_then_carries_on(server, client, route, step):
    client.pause()
    server.resume()
    with Engine(server.url) as other:
        assert other.load(NEW) in (0, PROMPT_TOKENS)
        churn(other)
        other.store(CACHED)
    client.resume()
    assert client.result()[:3] == [None, PROMPT_TOKENS, PROMPT_TOKENS]
    assert_recovers(server, client)


@at_every_step("kill_server")
def test_a_killed_server_ends_every_transfer(server, client, route, step):
    server.kill()
    client.resume()
    outcomes = client.result()
    assert all(isinstance(o, kvshm.Error) or o in (None, PROMPT_TOKENS) for o in outcomes)
    server.start()
    if server.kept_name:
        with Engine(server.url) as reader:
            assert reader.load(CACHED) == PROMPT_TOKENS
            assert reader.load(NEW) == PROMPT_TOKENS or outcomes[1:2] != [PROMPT_TOKENS]
    assert_recovers(server, client)


@at_every_step("hand_over", [True])
def test_a_client_that_is_stopped_across_restarts_keeps_its_space(server, client, route, step):
    hand_over(server, client)


def forget_what_is_held():
    record = LeaseRecorder.record
    LeaseRecorder.record = lambda holds, session, lease, dma: record(
        holds, session, dataclasses.replace(lease, extents=b""), dma
    )


@pytest.mark.parametrize("kept", [True])
@pytest.mark.parametrize("request_name", ["Store", "Retrieve"])
def test_without_its_hold_that_client_would_bring_wrong_bytes(server, start_client, request_name):
    server.run(forget_what_is_held)
    client = stopped_at(server, start_client, MAPPED, traps.Step("client", "heard", request_name))
    with pytest.raises(AssertionError, match="wrong bytes"):
        hand_over(server, client)


def hand_over(server, client):
    client.pause()
    for _ in range(2):
        server.kill()
        server.start()
    with Engine(server.url) as other:
        assert other.load(CACHED) == PROMPT_TOKENS
        assert other.load(NEW) in (0, PROMPT_TOKENS)
        churn(other)
        status = server.status()
        assert status["used_bytes"] == status["capacity_bytes"]
        assert status["leased_chunks"] <= PROMPT_CHUNKS, "no more than its own space"
        client.resume()
        client.result()
        for prompt in CHURNED:
            other.load(prompt)
    assert_recovers(server, client)


@at_every_step("stop_server")
def test_a_stopped_server_is_given_up_but_keeps_what_it_may_write(server, client, route, step):
    server.pause()
    client.resume()
    load_is_out = step.subject in ("Copy_load", "load") or step[1:] == ("heard", "Commit")
    if route.transport == "cuda_ipc" and load_is_out and step[1:] != ("heard", "Copy_load"):
        assert not client.finished(SILENCE_S + 1), "the server may still write the destination"
    elif step.subject in ("Register", "Probe"):
        client.finished(1)  # a registration is more patient: a CUDA context is slow to start
    else:
        assert client.finished(30)
    server.resume()
    client.result()
    assert_recovers(server, client)


def assert_recovers(server, client):
    wait_until(lambda: server.status()["leased_chunks"] == 0)
    assert client.run(method("is_untouched"))
    with Engine(server.url) as reader:
        assert reader.load(NEW) in (0, PROMPT_TOKENS)
    client.run(method("recover"), 3)
    client.run(method("close"))
    assert_nothing_is_left(server)
    wait_until(lambda: mapped_segments(client.pid) == [])


def assert_nothing_is_left(server):
    with Engine(server.url) as reader:
        assert reader.load(NEW) in (0, PROMPT_TOKENS)
        assert reader.load(CACHED) in range(PROMPT_TOKENS + 1)
    assert_pool_is_whole(server)
    wait_until(lambda: len(server.shm_names()) == 2 and len(mapped_segments(server.pid)) == 1)
    assert "Traceback" not in server.log
