import json
import shutil
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.memory import PagedKV, tokens_of
from tests.support.routes import Route
from tests.support.servers import ANY_UPTIME, free_port, run_kvshm


@pytest.fixture
def web(start_server):
    """A server that has seen a store, a hit and a retrieve, and a function that asks it by HTTP."""
    port = free_port()
    server = start_server("--http-port", port)
    server.http_port = port
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path, method="GET", **headers):
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}{path}", None, headers, method=method
        )
        try:
            with opener.open(request, timeout=20) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    with Route("mapped").client(server, PagedKV(), namespace='a "model"\n') as client:
        client.store(tokens_of(0, 512), range(32)).result(20)
        client.lookup(tokens_of(0, 768))
        client.retrieve(tokens_of(0, 512), range(32)).result(20)
        yield server, ask


def test_health_and_status_answer_while_another_connection_idles(web):
    server, ask = web
    with socket.create_connection(("127.0.0.1", server.http_port)):
        assert ask("/healthcheck") == (200, '{"status": "healthy"}\n')
    printed = run_kvshm("status", "--json", "--url", server.url).stdout
    assert json.loads(ask("/status/?x=1")[1]) == json.loads(printed) | ANY_UPTIME
    code, text = ask("/run_script", "POST")
    assert code == 404 and "GET /metrics" in text


def test_metrics_count_what_happened(web):
    _, ask = web
    samples = {
        (sample.name, *sorted(sample.labels.values())): sample.value
        for family in text_string_to_metric_families(ask("/metrics")[1])
        for sample in family.samples
    }
    chunk_bytes = 16 * PagedKV().block_bytes
    expected = {
        ("kvshm_used_bytes",): 2 * chunk_bytes,
        ("kvshm_clients",): 1,
        ("kvshm_stored_chunks_total",): 2,
        ("kvshm_lookup_tokens_total",): 768,
        ("kvshm_hit_tokens_total",): 512,
        ("kvshm_transfer_bytes_total", "mapped", "store"): 2 * chunk_bytes,
        ("kvshm_transfer_bytes_total", "load", "mapped"): 2 * chunk_bytes,
        ("kvshm_transfer_duration_seconds_count", "load", "mapped"): 1,
    }
    assert {name: samples[name] for name in expected} == expected
    assert all(name.startswith("kvshm_") for name, *_ in samples)


@pytest.mark.full
def test_promtool_accepts_the_metrics(web):
    promtool = shutil.which("promtool", path=Path(sys.prefix) / "extras/tools/bin")
    assert promtool, "`make test-full` installs promtool"
    text = web[1]("/metrics")[1]
    result = subprocess.run(
        [promtool, "check", "metrics"], input=text, text=True, capture_output=True
    )
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


def test_clearing_needs_the_secret(web):
    server, ask = web
    for headers in ({}, {"Authorization": "Bearer " + "0" * 64}, {"Authorization": "Bearer é"}):
        code, text = ask("/cache/clear", "POST", **headers)
        assert code == 403
    assert server.status()["chunks"] == 2
    secret = subprocess.check_output(json.loads(text)["secret_command"], shell=True, text=True)
    authorization = f"Bearer {secret.strip()}"
    assert ask("/cache/clear", Authorization=authorization)[0] == 404
    assert ask("/cache/clear", "POST", Authorization=authorization) == (
        200,
        '{"cleared_chunks": 2}\n',
    )
    assert server.status()["chunks"] == 0


def test_http_listens_only_on_its_host(start_server):
    port = free_port()
    start_server("--http-host", "127.0.0.2", "--http-port", port)
    socket.create_connection(("127.0.0.2", port)).close()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))
