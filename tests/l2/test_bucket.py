import contextlib
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvshm
from kvshm.server.l2.health import REST_S
from kvshm.transport.client.session import Session
from kvshm.transport.protocol import messages as m
from tests.l2 import endpoints
from tests.l2.support import MAPPED, PATIENT, flushed, load, restart, store
from tests.support.memory import PagedKV, tokens_of
from tests.support.servers import SMALL, assert_refused, free_port, run_kvshm, wait_until

pytestmark = pytest.mark.full

URL = "s3://bucket/some/prefix"
PROMPT = tokens_of(0, 1024)


@pytest.fixture
def endpoint():
    with contextlib.closing(endpoints.FaultyEndpoint()) as created:
        yield created


def assert_one_clean_warning(server, cause):
    warnings = [line for line in server.log.splitlines() if "WARNING" in line]
    assert len(warnings) == 1 and cause in warnings[0], warnings
    assert not any(text in server.log for text in (endpoints.KEY_ID, "dummy", "Signature"))


def test_a_real_bucket_outlives_its_server_and_serves_another(start_server, tmp_path):
    with endpoints.seaweedfs(tmp_path, "bucket") as port:
        one, two = (
            start_server("--l2", URL, *PATIENT, env=endpoints.environment(port)) for _ in "12"
        )
        store(one, PROMPT, PROMPT)
        assert one.status()["l2_written_chunks_total"] == 4
        restart(one)
        store(one, PROMPT)
        assert (load(two, PROMPT), load(two, tokens_of(1, 512))) == (1024, 0)
        assert [flushed(it)["l2_written_chunks_total"] for it in (one, two)] == [0, 0]

        denied = start_server("--l2", URL, *PATIENT, env=endpoints.environment(port, "dummy-wrong"))
        assert (load(denied, PROMPT), store(denied, PROMPT), load(denied, PROMPT)) == (
            0,
            [1024],
            1024,
        )
        assert_one_clean_warning(denied, "access is denied")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (503, "HTTP 503"),
        (403, "access is denied"),
        ("slow", "no answer in 2 s"),
        ("dead", "does not answer"),
    ],
)
def test_a_failing_endpoint_leaves_l1_working_with_one_warning(
    start_server, endpoint, fault, cause
):
    port = free_port() if fault == "dead" else endpoint.port
    deadline_s = 2 if fault == "slow" else 30
    server = start_server(
        "--l2", URL, "--l2-deadline-s", deadline_s, env=endpoints.environment(port)
    )
    endpoint.status = fault if isinstance(fault, int) else None
    endpoint.stalled = {"HEAD", "GET", "PUT"} if fault == "slow" else set()
    with MAPPED.client(server, PagedKV()) as client:
        for seed in range(20):
            tokens = tokens_of(seed, 1024)
            assert client.lookup(tokens) == 0
            assert client.store(tokens[:768], range(48)).result(30) == 768
            assert client.lookup(tokens) == 768
        assert load(server, tokens) == 768
        assert not client.stats()["l2_healthy"] and client.stats()["l2_errors_total"]
        assert_one_clean_warning(server, cause)
        if fault != "dead":
            endpoint.status, endpoint.stalled = None, set()
            seeds = iter(range(100, 10**6))

            def recovered():
                client.lookup(tokens := tokens_of(next(seeds), 256))
                client.store(tokens, range(16)).result(30)
                return flushed(server)["l2_healthy"]

            wait_until(recovered, 60)
            assert "L2 works again" in server.log


@pytest.mark.parametrize("may_delete", [True, False])
def test_a_damaged_object_is_replaced_whatever_the_store_deletes(
    start_server, endpoint, may_delete
):
    server = start_server("--l2", URL, *PATIENT, env=endpoints.environment(endpoint.port))
    endpoint.may_delete = may_delete
    store(server, PROMPT[:256])
    ((path, good),) = endpoint.objects.items()
    endpoint.objects[path] = good[:-1]
    server.clear()
    assert (load(server, PROMPT), path in endpoint.objects) == (0, not may_delete)
    store(server, PROMPT[:256])
    assert endpoint.objects == {path: good}


def test_stalled_writes_hold_none_of_l1(start_server, endpoint):
    server = start_server("--l2", URL, size_gb=1 / 32, env=endpoints.environment(endpoint.port))
    endpoint.stalled = {"PUT"}
    with MAPPED.client(server, PagedKV(layers=4, width=1024, blocks=128)) as client:  # all of L1
        for seed in range(3):
            assert client.store(tokens_of(seed, 2048), range(128)).result(30) == 2048
            wait_until(lambda: endpoint.requests["PUT"])
    endpoint.stalled = set()
    status = flushed(server)
    assert status["l2_written_chunks_total"] + status["l2_dropped_chunks_total"] == 24
    assert status["l2_dropped_chunks_total"] >= 12


def test_requests_share_a_fetch_and_others_are_served_meanwhile(start_server, endpoint):
    server = start_server("--l2", URL, *PATIENT, env=endpoints.environment(endpoint.port))
    store(server, PROMPT)
    assert all(path.startswith("/bucket/some/prefix/") for path in endpoint.objects)
    server.clear()
    store(server, other := tokens_of(1, 256))
    endpoint.stalled = {"GET"}
    endpoint.requests.clear()
    with MAPPED.client(server, PagedKV()) as client, ThreadPoolExecutor(3) as pool:
        lookups = [pool.submit(client.lookup, PROMPT) for _ in range(3)]
        wait_until(lambda: endpoint.requests["GET"] == 4 and endpoint.requests["HEAD"] == 6)
        assert load(server, other) == 256
        endpoint.stalled = set()
        assert [lookup.result(30) for lookup in lookups] == [1024] * 3
    assert endpoint.requests["GET"] == 4


def test_at_the_deadline_a_lookup_answers_with_what_is_there(start_server, endpoint):
    server = start_server(
        "--l2", URL, "--l2-deadline-s", 2, env=endpoints.environment(endpoint.port)
    )
    store(server, PROMPT)
    server.clear()
    store(server, PROMPT[:256])
    endpoint.stalled = {"GET"}
    assert load(server, PROMPT) == 256
    assert_one_clean_warning(server, "no answer in 2 s")
    endpoint.stalled = set()
    wait_until(lambda: server.status()["chunks"] == 4)  # late arrivals serve the next request
    assert load(server, PROMPT) == 1024


@pytest.mark.parametrize(
    ("flags", "tokens_per_s", "all_arrives"),
    [((), 100, True), ((), 0, False), ((), 1e6, False), (("--l2-deadline-s", 0.5), 100, False)],
    ids=["slow prefill", "the library", "fast prefill", "a given deadline"],
)
def test_only_a_slower_prefill_makes_a_lookup_outwait_half_a_second(
    start_server, endpoint, flags, tokens_per_s, all_arrives
):
    server = start_server("--l2", URL, *flags, env=endpoints.environment(endpoint.port))
    namespace, keys = m.Namespace(b"model", 256, (m.Group(1, 0, (1 << 20,)),)), os.urandom(16 * 24)
    session = Session(server.address, 30)
    session.call(m.Register("", "", "mapped", 0, (1 << 20,)), m.Done)
    reserved = session.call(m.Store(namespace, keys, [list(range(24))], 24 * 256), m.Reserved)
    session.call(m.Commit(reserved.lease), m.Done)
    assert flushed(server)["l2_written_chunks_total"] == server.clear() == 24
    endpoint.bytes_per_s = 8 << 20
    found = session.call(m.Lookup(namespace, keys, prefill_tokens_per_s=tokens_per_s), m.Done)
    session.end(kvshm.Error("done"))
    assert (found.chunks == 24) == all_arrives and server.status()["l2_healthy"]


def test_a_store_takes_over_from_reads_that_hang(start_server, endpoint):
    server = start_server(
        "--l2", URL, "--l2-deadline-s", 2, env=endpoints.environment(endpoint.port)
    )
    store(server, PROMPT[:512])
    server.clear()
    endpoint.stalled = {"GET"}
    assert (load(server, PROMPT), store(server, PROMPT), load(server, PROMPT)) == (0, [1024], 1024)
    endpoint.status, endpoint.stalled = 403, set()
    wait_until(lambda: not server.status()["leased_chunks"])
    assert load(server, PROMPT) == 1024


def test_writing_resumes_behind_a_head_that_the_bucket_has(start_server, endpoint):
    server = start_server("--l2", URL, env=endpoints.environment(endpoint.port))
    store(server, PROMPT[:768])
    restart(server)
    endpoint.status = 403
    store(server, PROMPT[:768])
    endpoint.status = None
    time.sleep(REST_S)
    store(server, PROMPT)
    assert (len(endpoint.objects), server.status()["l2_healthy"]) == (4, True)


def test_an_emptied_bucket_is_filled_again(start_server, endpoint):
    server = start_server("--l2", URL, *PATIENT, env=endpoints.environment(endpoint.port))
    store(server, PROMPT)
    endpoint.objects.clear()
    server.clear()
    store(server, PROMPT)
    assert len(endpoint.objects) == 4


def test_variables_with_line_ends_work_like_clean_ones(start_server, endpoint):
    typed = {name: f"{value}\r\n" for name, value in endpoints.environment(endpoint.port).items()}
    server = start_server("--l2", URL, env=typed | {"NO_PROXY": "127.0.0.1"})
    store(server, PROMPT)
    assert len(endpoint.objects) == 4


@pytest.mark.parametrize(
    ("port", "secret", "cause"),
    [("9OOO", "dummy", "not a URL"), (99999, "dummy", "not a URL"), (1, "dum\nmy", "line break")],
)
def test_a_mistyped_variable_is_refused_at_start(port, secret, cause):
    env = os.environ | endpoints.environment(port, secret)
    assert_refused(run_kvshm(*SMALL, "--l2", URL, env=env), cause)
