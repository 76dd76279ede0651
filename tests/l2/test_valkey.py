"""Real servers on a real Valkey, standalone and as a cluster of three."""

import contextlib
import functools
import json
import random
import signal
import subprocess
import threading

import numpy as np
import pytest

from kvshm.server.l2.backend import BackendError
from kvshm.server.l2.schemes import open_backend
from kvshm.server.l2.valkey_store import PART_BYTES
from tests.l2 import valkeys
from tests.l2.support import MAPPED, PATIENT, flushed, load, restart, store
from tests.l2.test_contract import NAME, content, read
from tests.support.memory import PagedKV, tokens_of
from tests.support.servers import free_port, run_kvshm, wait_until

pytestmark = pytest.mark.full

PROMPT = tokens_of(0, 1024)
LONG_PROMPT = tokens_of(1, 2048)
PASSWORD = "dummy/pass@word"
ENCODED = "dummy%2Fpass%40word"


@pytest.fixture
def start_store(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda *given, **named: stack.enter_context(valkeys.Store(tmp_path, *given, **named))


@pytest.fixture(params=[1, 3], ids=["standalone", "cluster"])
def nodes(request):
    return request.param


@pytest.fixture
def valkey(start_store, nodes):
    return start_store(nodes)


class LargeChunks:
    """A client whose eight chunks have five parts each."""

    def __init__(self, client, kv):
        self._client, self._kv, self._contents = client, kv, kv.contents(range(128))

    def store(self):
        self._kv.scramble(0)
        self._contents = self._kv.contents(range(128))
        return self._client.store(LONG_PROMPT, range(128)).result(60)

    def load(self):
        self._kv.scramble(1)
        blocks = self._client.retrieve(LONG_PROMPT, range(128)).result(60) // 16
        assert np.array_equal(self._kv.contents(range(128))[:blocks], self._contents[:blocks])
        return 16 * blocks


@pytest.fixture
def large(start_server, valkey):
    server = start_server("--l2", valkey.url, *PATIENT)
    kv = PagedKV(layers=4, width=1024, blocks=128)
    with MAPPED.client(server, kv) as client:
        chunks = LargeChunks(client, kv)
        assert chunks.store() == 2048 and flushed(server)["l2_written_chunks_total"] == 8
        yield server, chunks


def warnings_of(server):
    assert "dummy" not in server.log + json.dumps(server.status())
    return [line for line in server.log.splitlines() if "WARNING" in line]


def test_it_outlives_its_server_and_serves_another(start_server, valkey):
    one, two = (start_server("--l2", valkey.url, *PATIENT) for _ in "12")
    store(one, PROMPT, *(tokens_of(seed, 1024) for seed in range(2, 6)))
    assert all(node.client.dbsize() for node in valkey.nodes)
    restart(one)
    store(one, PROMPT)
    assert (load(two, PROMPT), load(two, tokens_of(1, 512))) == (1024, 0)
    assert [flushed(it)["l2_written_chunks_total"] for it in (one, two)] == [0, 0]
    assert two.status()["l2"] == valkey.url and not warnings_of(two)


def test_an_evicted_part_is_a_miss_until_the_next_store(valkey, large):
    (server, chunks), rng, hits = large, random.Random(0), set()
    keys = valkey.keys()
    assert max(client.strlen(key) for key, client in keys.items()) == PART_BYTES
    for _ in range(15):
        for key in rng.sample(sorted(keys), 2):
            keys[key].delete(key)
        server.clear()
        hits.add(hit := chunks.load())
        assert hit < 2048
        wait_until(lambda: not server.status()["leased_chunks"])
        chunks.store()
        flushed(server)
        assert valkey.keys().keys() == keys.keys()
    assert len(hits) > 2 and not warnings_of(server)


def test_parts_that_go_during_reads_give_right_bytes_or_a_miss(valkey, large):
    (server, chunks), rng, keys = large, random.Random(0), valkey.keys()
    for _ in range(20):
        server.clear()
        key = rng.choice(sorted(keys))
        (evicting := threading.Timer(rng.uniform(0, 0.03), keys[key].delete, [key])).start()
        chunks.load()
        evicting.join()
        wait_until(lambda: not server.status()["leased_chunks"])
        server.clear()
        chunks.store()
        flushed(server)
    server.clear()
    assert chunks.load() == 2048 and not warnings_of(server)


def test_a_store_that_is_killed_in_mid_read_gives_an_error_and_no_short_object(valkey):
    backend = open_backend(valkey.url, None)
    backend.write(NAME, written := content(20 * PART_BYTES))
    with backend.open(NAME) as source:
        assert source.read(100) == written[:100].tobytes()
        valkey.close()
        with pytest.raises(BackendError, match="does not answer"):
            source.readall()


@pytest.mark.parametrize("killed", ["the node in the URL", "every node"])
def test_a_node_that_dies_in_mid_read_gives_one_warning_and_is_used_again_once_back(
    valkey, large, killed
):
    server, chunks = large
    dying = valkey.nodes if killed == "every node" else valkey.nodes[:1]

    def kill_once_reading():
        wait_until(lambda: server.status()["leased_chunks"])
        for node in dying:
            node.kill()

    server.clear()
    (killing := threading.Thread(target=kill_once_reading)).start()
    while killing.is_alive():
        chunks.load()
        server.clear()
    wait_until(lambda: not server.status()["leased_chunks"])
    server.clear()
    assert chunks.load() < 2048
    chunks.store()
    assert chunks.load() == 2048 and not flushed(server)["l2_healthy"]
    (warning,) = warnings_of(server)
    assert "does not answer; check that it runs" in warning
    for node in dying:
        node.start()
    valkey.wait_until_up()

    def is_used_again():
        server.clear()
        chunks.store()
        flushed(server)
        server.clear()
        return chunks.load() == 2048

    wait_until(is_used_again, 60)


def test_a_stopped_store_costs_one_lookup_its_wait(start_server, start_store):
    valkey = start_store()
    server = start_server("--l2", valkey.url)
    store(server, PROMPT)
    server.clear()
    valkey.nodes[0].process.send_signal(signal.SIGSTOP)
    assert [load(server, PROMPT) for _ in range(3)] == [0] * 3
    assert server.status()["l2_errors_total"] == 1
    assert "no answer in 0.5 s" in warnings_of(server)[0]


def test_a_clear_takes_only_our_keys_under_the_prefix(start_server, start_store):
    valkey = start_store()
    ours, neighbour = (start_server("--l2", f"{valkey.url}{end}", *PATIENT) for end in ("*", "2"))
    store(neighbour, PROMPT)
    client = valkey.nodes[0].client
    client.mset({"fleet*:{notes}": "mine", "fleet*": "mine", b"fleet*:{\xff}": "mine"})
    client.rpush(f"fleet*:{{{NAME}}}", "mine")
    others = valkey.keys()
    store(ours, PROMPT)
    client.delete(min(valkey.keys().keys() - others.keys()))  # its parts are left behind
    assert run_kvshm("clear", "--l2", "--url", ours.url).returncode == 0
    assert valkey.keys() == others and load(ours, PROMPT) == 0


def test_a_database_is_chosen_as_in_other_clients(valkey, nodes):
    backend = open_backend(f"redis://{valkey.endpoint}/2", None)
    if nodes == 1:
        backend.write(NAME, content())
        assert list(valkey.nodes[0].client.info("keyspace")) == ["db2"]
    else:
        with pytest.raises(BackendError, match="no such database"):
            backend.has(NAME)


def test_a_user_needs_only_the_documented_permissions(start_server, valkey):
    rules = "on", f">{PASSWORD}", "~fleet:*", "+@read", "+@write", "+@connection", "+cluster|slots"
    for node in valkey.nodes:
        node.client.execute_command("ACL SETUSER", "cache", *rules)
    valkey.configure("requirepass", "dummy-default")
    one = start_server("--l2", f"valkey://cache:{ENCODED}@{valkey.endpoint}/fleet", *PATIENT)
    url, env = f"redis://{valkey.endpoint}/fleet", {"VALKEY_PASSWORD": "dummy-default"}
    two = start_server("--l2", url, *PATIENT, env=env)
    store(one, PROMPT)
    assert load(two, PROMPT) == 1024
    assert run_kvshm("clear", "--l2", "--url", one.url).returncode == 0
    assert not (valkey.keys() or warnings_of(one) or warnings_of(two))


def _limit_to_other_keys(valkey):
    for node in valkey.nodes:
        node.client.execute_command("ACL SETUSER", "default", "resetkeys", "~other:*")


def _make_a_replica(valkey):
    valkey.nodes[0].client.replicaof("127.0.0.1", valkey.nodes[0].port)


_FAULTS = {
    "wrong password": (":dummy-wrong@", ("requirepass", PASSWORD), "user or the password"),
    "no password": ("", ("requirepass", PASSWORD), "user or the password"),
    "no permission": ("", _limit_to_other_keys, "lacks a permission"),
    "full": ("", ("maxmemory", 1), "is full; set its maxmemory-policy"),
    "read-only": ("", _make_a_replica, "read-only replica"),
    "absent": ("", valkeys.Store.close, "does not answer"),
}


@pytest.mark.parametrize(
    ("fault", "nodes"),
    [*((fault, 1) for fault in _FAULTS), ("wrong password", 3), ("full", 3)],
)
def test_a_refusing_store_leaves_l1_working_with_one_warning(start_server, valkey, fault):
    credentials, cause_it, cause = _FAULTS[fault]
    cause_it(valkey) if callable(cause_it) else valkey.configure(*cause_it)
    server = start_server("--l2", f"valkey://{credentials}{valkey.endpoint}", *PATIENT)
    for seed in range(5):
        tokens = tokens_of(seed, 1024)
        assert (load(server, tokens), *store(server, tokens), load(server, tokens)) == (
            0,
            1024,
            1024,
        )
    (warning,) = warnings_of(server)
    assert cause in warning and not server.status()["l2_healthy"]


def test_tls_checks_the_store_and_shows_it_a_certificate(start_store, nodes, tmp_path):
    key, certificate, ports = tmp_path / "key.pem", tmp_path / "certificate.pem", []
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)

    def flags():
        ports.append(free_port())
        files = "--tls-cert-file", certificate, "--tls-key-file", key
        return "--tls-port", ports[-1], *files, "--tls-ca-cert-file", certificate

    start_store(nodes, flags)
    trusting = f"ssl_ca_certs={certificate}"
    known = f"{trusting}&ssl_certfile={certificate}&ssl_keyfile={key}"
    at = functools.partial("{}:{port}/fleet?{}".format, port=ports[0])
    backend = open_backend(at("valkeys://127.0.0.1", known), None)
    backend.write(NAME, written := content(3 * PART_BYTES))
    assert read(backend, NAME) == written.tobytes()
    any_host = f"{known}&ssl_check_hostname=false"
    assert open_backend(at("rediss://localhost", any_host), None).has(NAME)
    for url, cause in {
        at("valkeys://127.0.0.1", ""): "not trusted",
        at("valkeys://localhost", known): "for another host",
        at("valkeys://127.0.0.1", trusting): "ssl_certfile|whether it needs TLS",
        at("valkey://127.0.0.1", ""): "whether it needs TLS",
    }.items():
        with pytest.raises(BackendError, match=cause):
            open_backend(url, None).has(NAME)
