"""`kvshm status`, `clear` and `doctor`, run as a user runs them."""

import contextlib
import json
import os
import re
import subprocess
import sys
from importlib.metadata import version

import pytest
import torch

import kvshm
from tests.ops.isolation import isolated
from tests.support.servers import ANY_UPTIME, KVSHM, run_kvshm, wait_until


@contextlib.contextmanager
def warm_client(server, name, transport="auto"):
    """Stores two chunks of 64 KiB, then looks up four."""
    with kvshm.connect(server.url, name, transport) as client:
        client.register([torch.ones(64, 1024)])
        assert client.store(range(512), range(32)).result(30) == 512
        assert client.lookup(range(1024)) == 512
        yield client


def findings(result):
    assert "Traceback" not in result.stderr
    rows = (re.split(r"\s{2,}", line, maxsplit=2) for line in result.stdout.splitlines())
    return {subject: f"{verdict}: {detail}" for verdict, subject, detail in rows}


def test_version_is_that_of_the_package():
    assert run_kvshm("--version").stdout == f"kvshm {version('kvshm')}\n"


def test_the_environment_names_the_server_unless_a_flag_does(server):
    for variable, flags in (server.url, ()), ("not an address", ("--url", server.url)):
        result = run_kvshm("status", *flags, env=os.environ | {"KVSHM_URL": variable})
        assert f" at {server.url}\n" in result.stdout, result.stderr


def test_help_is_plain_text_with_every_flag_whole():
    narrow = os.environ | {"COLUMNS": "40", "FORCE_COLOR": "1"}
    text = run_kvshm("server", "--help", env=narrow).stdout
    assert text.isascii() and "\x1b" not in text
    assert {"--eviction-trigger-watermark", "--l1-size-gb", "--retained-share"} <= set(text.split())


def test_status_shows_fill_and_each_clients_model_route_and_hit_rate(server):
    with warm_client(server, "org/llama"), warm_client(server, "qwen", "ring") as second:
        second.lookup(range(512))
        table = run_kvshm("status", "--url", server.url).stdout
        report = json.loads(run_kvshm("status", "--json", "--url", server.url).stdout)
        assert report == second.stats() | ANY_UPTIME
    rows = [" ".join(line.split()) for line in table.splitlines()]
    assert "L1 256 KiB of 64 MiB used (0.4%)" in rows
    assert "Hit rate 60.0% of 2,560 tokens" in rows
    assert "org/llama 0 mapped 50.0% of 1,024 tokens" in rows
    assert "qwen 0 ring 66.7% of 1,536 tokens" in rows


def test_status_shows_an_l2(start_server, tmp_path):
    server = start_server("--l2", (tmp_path / "l2").as_uri())
    with warm_client(server, "model"):
        wait_until(lambda: server.status()["l2_written_chunks_total"] == 2)
    table = run_kvshm("status", "--url", server.url).stdout
    assert re.search(
        "^L2 +.*/l2 is healthy; chunks: 2 written, 0 fetched, 0 dropped$", table, re.MULTILINE
    )


def test_a_clients_name_stays_text_in_the_table(server):
    name = "[bold red]:smile: 模型\x1b[2J\x9b\r\nL1 forged\u202e[/x]" + "y" * 120
    with warm_client(server, name):
        for encoding, letters in ("utf-8", "模型"), ("ascii", r"\u6a21\u578b"):
            env = os.environ | {"FORCE_COLOR": "1", "COLUMNS": "40", "PYTHONIOENCODING": encoding}
            lines = run_kvshm("status", "--url", server.url, env=env).stdout.split("\n")
            assert all(line.isprintable() for line in lines)
            shown = rf"[bold red]:smile: {letters}\x1b[2J\x9b\r\nL1 forged\u202e[/x]" + "y" * 120
            assert lines[-2].startswith(shown)


def test_clear_asks_nothing_and_empties_the_cache(server):
    with warm_client(server, "model") as client:
        result = run_kvshm("clear", "--url", server.url, stdin=subprocess.DEVNULL)
        assert (result.returncode, result.stdout) == (0, "cleared 2 chunks\n")
        assert client.lookup(range(512)) == 0


@pytest.mark.parametrize("command", ["status", "clear", "doctor"])
def test_without_a_server_a_command_fails_and_says_how_to_start_one(command, nobody):
    result = run_kvshm(command, "--url", nobody)
    assert result.returncode == 1
    assert "kvshm server --port" in result.stdout + result.stderr
    assert "Traceback" not in result.stderr


def test_a_stopped_server_is_reported_and_not_waited_for(server):
    server.pause()
    result = run_kvshm("status", "--url", server.url)
    assert result.returncode == 1
    assert "resume it" in result.stderr


def test_a_bad_url_names_the_right_form():
    result = run_kvshm("status", "--url", "http://localhost:8080")
    assert result.returncode == 1
    assert "write it like tcp://" in result.stderr


def test_with_no_flags_the_commands_find_a_server_with_no_flags_but_its_size():
    script = """
        "$@" server --l1-size-gb 0.04 & trap 'kill $!' EXIT
        until "$@" status; do kill -0 $! || exit 1; sleep 0.2; done
        "$@" clear
    """
    command = isolated(["sh", "-c", script, "sh", *KVSHM])
    result = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert "at tcp://localhost:5555" in result.stdout
    assert result.stdout.endswith("cleared 0 chunks\n")


def test_doctor_passes_a_healthy_host_and_leaves_the_cache_as_it_was(server):
    with warm_client(server, "model"):
        before = server.status()
        result = run_kvshm("doctor", "--url", server.url)
        assert server.status() == before | ANY_UPTIME
    found = findings(result)
    assert result.returncode == 0, result.stdout
    for subject in "server", "shared segment", "mapped route", "ring route", "memory limit":
        assert found[subject].startswith("ok: "), found
    assert {"/dev/shm", "GPU driver", "C copier", "vLLM"} <= found.keys()


def test_doctor_fails_a_pool_that_would_not_fit(server):
    result = run_kvshm("doctor", "--url", server.url, "--l1-size-gb", 1e6)
    assert result.returncode == 1
    assert re.match("FAIL: .*--shm-size", findings(result)["/dev/shm"])
    assert findings(result)["memory limit"].startswith("FAIL: ")


def test_doctor_finds_a_container_with_a_small_shm_of_its_own(server):
    command = isolated([*KVSHM, "doctor", "--url", server.url], network=False, shm="64m")
    result = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert result.returncode == 1
    assert re.match("WARN: .*64 MiB.*--shm-size", findings(result)["/dev/shm"])
    assert re.match("FAIL: .*not in this process's /dev/shm.*ipc=host", findings(result)["server"])


@pytest.mark.parametrize(
    ("release", "env", "subject", "says"),
    [
        ("0.25.1", {}, "vLLM", "FAIL: kvshm supports vLLM 0.26 to 0.36"),
        ("0.1.dev5", {"KVSHM_UNTESTED_VLLM": "1"}, "vLLM", "ok: 0.1.dev5"),
        ("0.35.0", {"VLLM_PLUGINS": "other"}, "vLLM", "FAIL: VLLM_PLUGINS"),
        ("0.35.0", {}, "LMCacheMPConnector", "info: LMCache holds this name; set KVSHM_REPLACE"),
        ("0.35.0", {"KVSHM_REPLACE_LMCACHE": "1"}, "LMCacheMPConnector", "ok: kvshm answers"),
    ],
)
def test_doctor_checks_vllm_and_who_holds_lmcaches_name(
    release, env, subject, says, nobody, tmp_path
):
    (info := tmp_path / f"vllm-{release}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: vllm\nVersion: {release}\n")
    (tmp_path / "lmcache.py").touch()
    env = os.environ | env | {"PYTHONPATH": str(tmp_path)}
    assert findings(run_kvshm("doctor", "--url", nobody, env=env))[subject].startswith(says)


@pytest.mark.parametrize(
    ("module", "heavy"),
    [
        ("kvshm", {"torch", "vllm", "numpy", "zmq", "typer", "cuda"}),
        ("kvshm.connector.vllm.plugin", {"torch", "vllm", "numpy", "zmq", "typer", "cuda"}),
        ("kvshm.connector.library", {"torch", "vllm", "typer", "cuda"}),
        ("kvshm._cli, kvshm.server.process.main", {"torch", "vllm", "cuda"}),
    ],
)
def test_an_import_brings_nothing_heavy_that_it_does_not_need(module, heavy):
    code = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=100).split()
    assert "kvshm" in loaded
    assert not heavy & {name.partition(".")[0] for name in loaded if name != "cuda"}
