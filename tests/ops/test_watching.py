"""What the status and the metrics say of misses, models and engines, and clearing one model."""

import contextlib
import re
import urllib.request

import pytest
import zmq
from prometheus_client.parser import text_string_to_metric_families

from kvshm.connector import attach
from kvshm.shm_layout.errors import Error
from kvshm.transport.protocol import messages as m
from tests.l2 import endpoints
from tests.l2.support import MAPPED, PATIENT, flushed
from tests.ops.test_commands import findings
from tests.support.kept import own_name
from tests.support.memory import PagedKV, tokens_of
from tests.support.routes import Route
from tests.support.servers import assert_refused, free_port, run_kvshm, wait_until

CHUNK_BYTES = 16 * PagedKV().block_bytes
ODD = 'a "model"\\\n\x1b[2J'


def client_of(server, label):
    return MAPPED.client(server, PagedKV(), namespace=label)


def fill(server, *labels):
    for label in labels:
        with client_of(server, label) as client:
            assert client.store(tokens_of(0, 512), range(32)).result(30) == 512


def hits(server, *labels):
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(client_of(server, label)) for label in labels]
        return [client.lookup(tokens_of(0, 512)) for client in clients]


def clear(server, *flags):
    return run_kvshm("clear", "--url", server.url, *flags)


def table(server):
    lines = run_kvshm("status", "--url", server.url).stdout.split("\n")
    assert all(line.isprintable() for line in lines)
    return [" ".join(line.split()) for line in lines]


@pytest.fixture
def watched(start_server):
    """A server with room for four chunks, and a function that reads its metrics."""
    port, share = free_port(), 4 * CHUNK_BYTES / (64 << 20)
    server = start_server("--http-port", port, "--eviction-trigger-watermark", share)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def scrape():
        with opener.open(f"http://127.0.0.1:{port}/metrics", timeout=20) as response:
            families = text_string_to_metric_families(response.read().decode())
        return {(s.name, *s.labels.values()): s.value for each in families for s in each.samples}

    return server, scrape


def test_the_status_leads_with_what_was_loaded_and_says_why_the_rest_missed(watched):
    server, scrape = watched
    with client_of(server, ODD) as client:
        for seed in 0, 1, 2, 0:  # the third evicts the first
            assert client.lookup(tokens_of(seed, 512)) == 0
            client.store(tokens_of(seed, 512), range(32)).result(30)
        assert client.lookup(tokens_of(0, 512)) == 512
        assert client.stats()["loaded_tokens_total"] == 0
        client.retrieve(tokens_of(0, 512), range(32)).result(30)
        assert client.lookup(tokens_of(0, 256)) == 256
        with client.view(tokens_of(0, 256)):
            pass
        server.clear()
        client.lookup(tokens_of(0, 768))
        client.store(tokens_of(0, 256), range(16)).result(30)
    status, lines, samples = server.status(), table(server), scrape()
    assert status["missed_tokens"] == {"new": 1792, "evicted": 512, "cleared": 512, "incomplete": 0}
    assert [(row["size_bytes"], row["hit_tokens"]) for row in status["hit_rate_by_size"]] == [
        (chunks * CHUNK_BYTES, 768 if chunks < 6 else 1280) for chunks in (2, 4, 8, 16, 32)
    ]
    assert lines[2:5] == [
        "Loaded 768 tokens",
        "Hit rate 21.4% of 3,584 tokens",
        "Missed tokens 512 evicted, 512 cleared, 1,792 new",
    ]
    assert [part.partition(" with ")[0] for part in lines[5].split(", ")] == [
        *("Pool size engines would have loaded 21.4%", "21.4%", "35.7%", "and no more")
    ]
    expected = {
        ("kvshm_loaded_tokens_total",): 768,
        ("kvshm_missed_tokens_total", "evicted"): 512,
        ("kvshm_hit_tokens_by_size_total", "2"): 1280,
        ("kvshm_loaded_tokens_by_size_total", "2"): 1280,
        ("kvshm_hit_rate_by_size", "0.5"): 768 / 3584,
        ("kvshm_model_used_bytes", ODD): CHUNK_BYTES,
        ("kvshm_transfer_duration_seconds_bucket", "load", "10.0", "mapped"): 2,
    }
    assert {name: samples[name] for name in expected} == expected


@pytest.mark.parametrize("route", [MAPPED, Route("ring")], ids=["mapped", "ring"])
def test_a_retrieve_counts_as_a_lookup_unless_it_follows_one(server, route):
    with route.client(server, PagedKV()) as client:

        def counts_after_retrieving(length):
            client.retrieve(tokens_of(0, 768)[:length], range(48)).result(30)
            status = client.stats()
            return status["lookup_tokens_total"], status["hit_tokens_total"]

        assert counts_after_retrieving(768) == (768, 0)
        client.store(tokens_of(0, 768)[:512], range(32)).result(30)
        assert counts_after_retrieving(768) == (1536, 512)
        client.lookup(tokens_of(0, 768))
        assert counts_after_retrieving(768) == (2304, 1024)
        assert counts_after_retrieving(client.lookup(tokens_of(0, 768))) == (3072, 1536)
        assert counts_after_retrieving(512) == (3584, 2048)
        client.lookup(tokens_of(0, 768))
        assert counts_after_retrieving(256) == (4352, 2560)
        client.lookup(tokens_of(0, 512))
        client.lookup(tokens_of(0, 256))
        assert counts_after_retrieving(256) == counts_after_retrieving(512) == (5120, 3328)


def test_engines_show_with_their_states_and_what_keeps_them_apart(watched):
    server, scrape = watched
    standings = {
        "short": m.EngineReport("caching", "", 0, {"max_model_len": "512", "layout": "a"}),
        "long": m.EngineReport("caching", "", 0, {"max_model_len": "1024", "layout": ""}),
        "reset": m.EngineReport("private", ODD),
        "workerless": m.EngineReport("caching", "", 2),
    }
    with contextlib.ExitStack() as stack:
        for name, engine_report in standings.items():
            origin = m.Origin("chat", "node\n1", 41) if name == "reset" else m.Origin()
            register = m.Register("llama", name, engine_report=engine_report, origin=origin)
            session = attach.attach_for_lookups(server.address, 20, register)
            stack.callback(session.leave, Error("over"))
        apart = "it shares nothing with another engine of this model, by max_model_len"
        assert table(server)[-5:-1] == [
            f"llama - short - caching {apart} (512 here, 1024 there)",
            f"llama - long - caching {apart} (1024 here, 512 there)",
            r'llama chat reset 41 on node\n1 private a "model"\\n\x1b[2J',
            "llama - workerless - uncached 0 of its 2 workers are connected; see the engine's log",
        ]
        doctor = run_kvshm("doctor", "--url", server.url)
        assert findings(doctor)["engine"].startswith("WARN: llama (workerless) is uncached: 0 of")
        counts = {name[1:]: n for name, n in scrape().items() if "kvshm_engines" in name[0]}
        assert counts == {("caching",): 2, ("private",): 1, ("uncached",): 1, (): 2}
    wait_until(lambda: not server.status()["engines"])


def test_one_model_is_cleared_and_an_unknown_label_clears_nothing(server):
    fill(server, "org/llama", "org/llama-2", ODD)
    rows = [(row["label"], row["chunks"], row["used_bytes"]) for row in server.status()["models"]]
    assert rows == [(label, 2, 2 * CHUNK_BYTES) for label in (ODD, "org/llama", "org/llama-2")]
    for typo in "llama", "":
        assert_refused(clear(server, "--model", typo), "nothing was cleared.*'org/llama-2'")
    assert_refused(clear(server, "--l2"), "no L2")
    assert clear(server, "--model", "org/llama").stdout == "cleared 2 chunks\n"
    assert [row["label"] for row in server.status()["models"]] == [ODD, "org/llama-2"]
    assert hits(server, "org/llama", "org/llama-2", ODD) == [0, 512, 512]
    assert server.status()["missed_tokens"]["cleared"] == 512


def test_a_model_is_cleared_by_its_served_name_unless_a_label_reads_the_same(server):
    fill(server, "org/llama", "org/qwen", "mistral")
    with contextlib.ExitStack() as stack:
        for label, served_name in ("org/llama", "chat"), ("org/qwen", "mistral"):
            report, origin = m.EngineReport("caching"), m.Origin(served_name)
            register = m.Register(label, label, engine_report=report, origin=origin)
            session = attach.attach_for_lookups(server.address, 20, register)
            stack.callback(session.leave, Error("over"))
        assert_refused(clear(server, "--model", "cat"), "nothing was cleared.*'chat'")
        for name in "chat", "mistral":
            assert clear(server, "--model", name).stdout == "cleared 2 chunks\n"
    assert hits(server, "org/llama", "org/qwen", "mistral") == [0, 512, 0]


def test_a_served_name_clears_what_its_worker_shares_under_another_label(server):
    fill(server, "/models/a", "org/qwen")
    register = m.Register("/models/b", "b", origin=m.Origin("chat"))  # no scheduler is here
    with contextlib.ExitStack() as stack:
        shared = stack.enter_context(client_of(server, "/models/a"))._registration.namespace
        session = attach.attach_for_lookups(server.address, 20, register)
        stack.callback(session.leave, Error("over"))
        session.call(m.Lookup(shared, bytes(m.KEY_BYTES)), m.Done)
        assert clear(server, "--model", "chat").stdout == "cleared 2 chunks\n"
    assert hits(server, "/models/a", "org/qwen") == [0, 512]


def test_the_status_tells_of_the_server_itself_and_of_clients_of_another_release(start_server):
    with own_name() as name:
        server = start_server("--keep-l1", name, "--eviction-policy", " Adaptive")
        with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
            socket.rcvtimeo = 20_000
            socket.connect(server.url)
            for frame in b"kvshm\x04\x90", b"not kvshm at all", b"kvshm\x04\x90":
                socket.send(frame)
                socket.recv()
        status, lines = server.status(), table(server)
        doctor = run_kvshm("doctor", "--url", server.url)
    assert (status["eviction_policy"], status["keep_l1"]) == ("adaptive", name)
    assert 0 < status["uptime_seconds"] < server.status()["uptime_seconds"] < 600
    assert lines[-5].startswith("Turned away 2 attempts to connect by clients of another release")
    assert lines[-4:-2] == ["Eviction adaptive", f"Kept as {name}"]
    assert re.fullmatch("Uptime 0:0.:..", lines[-2])
    assert findings(doctor)["turned away"].startswith("WARN: 2 attempts")
    assert server.log.count("turned a client away") == 1


def check_clearing_l2(server):
    fill(server, "a", "b", "c")
    flushed(server)
    assert clear(server).stdout == "cleared 6 chunks\n"
    assert hits(server, "a") == [512]
    for label, chunks in ("a", 2), ("b", 0):
        result = clear(server, "--model", label, "--l2")
        assert result.stdout == f"cleared {chunks} chunks, and 2 from L2\n", result.stderr
    assert hits(server, "a", "b", "c") == [0, 0, 512]
    fill(server, "a")  # which may still be on its way to L2
    assert clear(server, "--l2").stdout.startswith("cleared 4 chunks, and ")
    assert hits(server, "a", "b", "c") == [0, 0, 0]


def test_clearing_a_directory_deletes_only_what_kvshm_wrote(start_server, tmp_path):
    (folder := tmp_path / "l2/00").mkdir(parents=True)
    foreign = {folder / "notes.txt", folder / f"{'0' * 62}.kv1"}
    for path in foreign:
        path.write_text("someone else's")
    check_clearing_l2(start_server("--l2", folder.parent.as_uri(), *PATIENT))
    assert set(folder.parent.glob("*/*")) == foreign


@pytest.mark.full
def test_clearing_a_bucket_leaves_other_prefixes_alone(start_server, tmp_path):
    with endpoints.seaweedfs(tmp_path, "bucket") as port:
        ours, *others = (
            start_server("--l2", f"s3://bucket/{prefix}", *PATIENT, env=endpoints.environment(port))
            for prefix in ("kv", "kv/inner", "kv2")
        )
        for other in others:
            fill(other, "a")
            flushed(other)
            other.clear()
        check_clearing_l2(ours)
        assert [hits(other, "a") for other in others] == [[512], [512]]


@pytest.mark.full
def test_a_bucket_that_refuses_is_reported_and_can_be_cleared_again(start_server):
    with contextlib.closing(endpoints.FaultyEndpoint()) as endpoint:
        server = start_server("--l2", "s3://bucket/kv", env=endpoints.environment(endpoint.port))
        endpoint.status = 403
        for _ in range(2):
            assert_refused(clear(server, "--l2"), "not all of L2: access is denied")
