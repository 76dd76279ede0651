"""Whatever becomes of a reply, its request ends, no byte is wrong and nothing stays leased."""

import pytest

import kvshm
from kvshm.connector import attach, library
from tests.faults import engine, traps
from tests.faults.engine import PROMPT_TOKENS, RING, Engine, assert_pool_is_whole, method
from tests.support.routes import ROUTES
from tests.support.servers import wait_until

CACHED, NEW = 1, 2
SAMPLE = {
    "mapped-raise-Commit",
    "mapped-raise-Release",
    "mapped-drop-Retrieve",
    "mapped-duplicate-Store",
    "mapped-raise-Lookup",
    "ring-raise-Probe",
    "ring-raise-Copy_load",
    "ring-drop-Copy_load",
    "ring-delay-Copy_store",
    "ring-duplicate-Copy_load",
    "cuda_ipc-drop-Copy_load",
}
ACTIONS = [("register",), ("store", NEW), ("lookup", CACHED), ("load", CACHED), ("stats",)]
ACTION_OF = {  # the one that waits for each request's answer
    **dict.fromkeys(["Hello", "Register", "Probe"], "register"),
    **dict.fromkeys(["Store", "Copy_store", "Commit"], "store"),
    "Lookup": "lookup",
    **dict.fromkeys(["Retrieve", "Copy_load", "Release"], "load"),
    "Status": "stats",
}


def cases():
    for route in ROUTES:
        shared = ["Hello", "Lookup", "Heartbeat", "Status"] if route.id == "mapped" else []
        for request in shared + traps.requests_of(*route.values):
            for fault in ("drop", "delay", "duplicate", "raise"):
                name = f"{route.id}-{fault}-{request}"
                marks = [*route.marks, *([] if name in SAMPLE else [pytest.mark.full])]
                yield pytest.param(*route.values, fault, request, id=name, marks=marks)


def shorten_timeouts():
    library._TIMEOUT_S = attach._REGISTER_TIMEOUT_S = 2


def use_until_sprung(server, child, subject):
    leave = [("close",)] if subject == "Unregister" else []
    outcomes = child.run(method("attempt"), *ACTIONS, *leave)
    wait_until(lambda: not server.run(traps.is_armed))  # a heartbeat follows any use
    return outcomes


@pytest.mark.parametrize(("route", "fault", "subject"), list(cases()))
def test_every_request_ends(server, start_client, route, fault, subject):
    with Engine(server.url) as writer:
        writer.store(CACHED)
    child = start_client(route)
    if fault == "drop":
        child.run(shorten_timeouts)
    server.run(traps.arm, "got" if fault == "raise" else "answering", subject, fault)

    outcomes = use_until_sprung(server, child, subject)
    unharmed = [None, PROMPT_TOKENS, PROMPT_TOKENS, PROMPT_TOKENS]
    if fault in ("delay", "duplicate") or (fault, subject) == ("drop", "Hello"):  # it is repeated
        assert outcomes[:4] == unharmed
    elif traps.is_awaited(route, subject):
        step = ACTIONS.index(next(each for each in ACTIONS if each[0] == ACTION_OF[subject]))
        assert outcomes[:step] == unharmed[:step]
        if subject == "Lookup":
            assert outcomes[step] == 0
        else:
            cause = "a planted fault" if fault == "raise" else "no answer"
            assert isinstance(outcomes[step], kvshm.Error) and cause in str(outcomes[step])

    wait_until(lambda: server.status()["leased_chunks"] == 0)
    child.run(method("recover"), NEW)
    child.run(method("close"))
    wait_until(lambda: server.status()["clients"] == 0)
    assert_pool_is_whole(server)


def test_what_a_refused_store_left_in_the_ring_is_never_committed(server):
    with Engine(server.url, RING) as own:
        server.run(traps.arm, "got", "Copy_store", "raise")
        with pytest.raises(kvshm.Error, match="a planted fault"):
            own.store(1, chunks=2)  # it fits in the ring, so the client never waits
        wait_until(lambda: own.attempt(("store", 2, 2)) == [2 * engine.CHUNK_TOKENS])
        assert own.load(2) == 2 * engine.CHUNK_TOKENS


@pytest.mark.parametrize("route", [route for route in ROUTES if route.id == "cuda_ipc"])
def test_a_lost_load_leaves_an_open_view_its_lease(server, route, monkeypatch):
    monkeypatch.setattr(library, "_TIMEOUT_S", 2)
    with Engine(server.url, route) as own, Engine(server.url) as other:
        own.store(1)
        with own.client.view(engine.tokens(1)) as chunks:
            before = engine.bytes_of(chunks)
            server.run(traps.arm, "answering", "Copy_load", "drop")
            with pytest.raises(kvshm.Error, match="no answer"):
                own.load(1)
            engine.churn(other)
            assert engine.bytes_of(chunks) == before
    assert_pool_is_whole(server)


def test_a_ring_never_gives_one_load_the_bytes_of_another_whose_answer_was_lost(server):
    with Engine(server.url, RING, width=64) as own:
        own.store(1)
        own.store(2)
        server.run(traps.arm, "answering", "Copy_load", "drop")
        loads = [own.client.retrieve(engine.tokens(prompt), range(160)) for prompt in (1, 2)]
        assert all("out of step" in str(load.exception(engine.WAIT_S)) for load in loads)
        assert own.is_untouched()
        own.recover(3)
