"""What LMCache's users type, against the real `kvshm server`, `vllm serve` and aiperf."""

import contextlib
import json
import os
import pydoc_data.topics
import shlex
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.engine.harness import kvshm_lines, prompt, same_output
from tests.engine.inside import Reply
from tests.engine.models import write_model
from tests.ops.isolation import in_own_network
from tests.support.process_groups import ending_group
from tests.support.servers import free_port, run_kvshm, wait_until

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1500)]

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
SERVER_COMMAND = (
    "kvshm server --host 0.0.0.0 --port 6555 --chunk-size 256 --l1-size-gb 0.25 "
    "--eviction-policy LRU --eviction-trigger-watermark 1.0"
)
TRANSFER_FLAG = (
    """--kv-transfer-config '{"kv_connector":"LMCacheMPConnector","kv_role":"kv_both","""
    """"kv_connector_extra_config":{"lmcache.mp.server_urls":["tcp://localhost:6555"]}}'"""
)
SMALL_ENGINE = (
    "--served-model-name tiny --dtype float32 --enforce-eager --max-model-len 2048 "
    "--enable-prompt-tokens-details --kv-cache-memory-bytes 67108864 --gpu-memory-utilization 0.05"
)
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "TORCH_COMPILE_DISABLE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_LOG_STATS_INTERVAL": "1",
    "VLLM_SERVER_DEV_MODE": "1",  # for /reset_prefix_cache
}
PATIENT_AIPERF = {f"AIPERF_SERVICE_{step}_TIMEOUT": "300" for step in ("REGISTRATION", "START")}
SERVER_HTTP, ENGINE_HTTP = "http://127.0.0.1:8080", "http://127.0.0.1:8000"


@pytest.fixture
def lmcache_bin():
    if not (ROOT / ".venv-lmcache/bin/lmcache").exists():
        subprocess.run([ROOT / "scripts/install-lmcache.sh"], check=True)
    return ROOT / ".venv-lmcache/bin"


@pytest.fixture
def aiperf():
    venv = ROOT / ".venv-aiperf"
    if not (venv / "bin/aiperf").exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        subprocess.run([venv / "bin/pip", "install", "-q", "aiperf==0.13.0"], check=True)
    return venv / "bin/aiperf"


def write_model_with_tokenizer(folder):
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    trained = ByteLevelBPETokenizer()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    text = pydoc_data.topics.topics.values()
    trained.train_from_iterator(text, 1024, show_progress=False, special_tokens=[*special.values()])
    PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer, **special).save_pretrained(folder)
    return write_model("llama", folder)


@contextlib.contextmanager
def running(command, health_url, log_path, env=None):
    """Yields a function that reads the log. Without a `health_url`, it does not wait."""
    program, *arguments = shlex.split(command)
    with open(log_path, "w") as log:
        process = subprocess.Popen(
            [BIN / program, *arguments],
            env=os.environ | ENVIRONMENT | (env or {}),
            cwd=log_path.parent,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )

    def healthy():
        assert process.poll() is None, log_path.read_text()[-6000:]
        with contextlib.suppress(OSError):
            return not health_url or fetch(health_url) is not None

    try:
        wait_until(healthy, 600)
        yield log_path.read_text
        assert not kvshm_lines(log_path.read_text(), "ERROR")
    finally:
        with ending_group(process.pid), contextlib.suppress(subprocess.TimeoutExpired):
            process.terminate()
            process.wait(30)
        process.wait()


def fetch(url, body=None):
    data = None if body is None else json.dumps(body).encode()
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(url, data, headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        request, timeout=200
    ) as r:
        return r.read().decode()


def metric(base_url, name):
    families = text_string_to_metric_families(fetch(base_url + "/metrics"))
    values = [s.value for family in families for s in family.samples if s.name == name]
    assert values, f"{name} is not among the metrics"
    return sum(values)


def complete(engine_http, tokens):
    body = {"model": "tiny", "prompt": tokens, "temperature": 0, "ignore_eos": True}
    body |= {"logprobs": 0, "return_token_ids": True, "kv_transfer_params": {"kvshm.explain": True}}
    answer = json.loads(fetch(engine_http + "/v1/completions", body))
    (choice,), details = answer["choices"], answer["usage"]["prompt_tokens_details"] or {}
    assert len(choice["token_ids"]) == 16
    logprobs, params = choice["logprobs"]["token_logprobs"], answer["kv_transfer_params"]
    return Reply(details.get("cached_tokens") or 0, choice["token_ids"], logprobs, [], params)


def complete_afresh(engine_http, prompts):
    """All at once. vLLM's own prefix cache is emptied first, so that any hit is kvshm's."""
    fetch(engine_http + "/reset_prefix_cache", {})
    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(lambda tokens: complete(engine_http, tokens), prompts))


def check_a_miss_then_a_hit():
    first = complete(ENGINE_HTTP, prompt(0))
    wait_until(lambda: metric(SERVER_HTTP, "kvshm_chunks") == 3)
    (second,) = complete_afresh(ENGINE_HTTP, [prompt(0)])
    assert second.cached_tokens == 768 and same_output(second, first)


def documented_replay(model):
    """The manual's own command, for the small model."""
    text = (ROOT / "docs/deploying.md").read_text().replace("\\\n", " ")
    (line,) = (line for line in text.splitlines() if line.startswith("aiperf profile"))
    return [*shlex.split(line.replace("MODEL", "tiny"))[1:], "--tokenizer", model]


@pytest.mark.xdist_group("serving")
def test_vllm_serve_hits_and_outlives_the_server(server, tmp_path):
    model, port, prompts = tmp_path / "model", free_port(), [prompt(seed) for seed in range(4)]
    # In another process, so that this one never holds transformers.
    write = f"from {__name__} import write_model_with_tokenizer as write; write({str(model)!r})"
    subprocess.run([sys.executable, "-c", write], cwd=ROOT, check=True)
    flags = f"{TRANSFER_FLAG.replace('6555', str(server.port))} --host 127.0.0.1 --port {port}"
    serve, http = f"vllm serve {model} {flags} {SMALL_ENGINE}", f"http://127.0.0.1:{port}"
    with running(serve, http + "/health", tmp_path / "vllm.log") as engine_log:
        cold = complete_afresh(http, prompts)
        wait_until(lambda: server.status()["chunks"] == 12)
        warm = complete_afresh(http, prompts)
        explained = sum(reply.params["kvshm"]["loaded_tokens"] for reply in cold + warm)
        assert server.status()["loaded_tokens_total"] == explained == 4 * 768
        wait_until(lambda: metric(http, "vllm:kvshm_load_tokens_total") == 4 * 768)
        assert "answering to the name LMCacheMPConnector" in engine_log()
        server.kill()
        alone = complete_afresh(http, prompts)
        wait_until(lambda: "running uncached" in engine_log())
    assert [reply.cached_tokens for reply in cold + warm + alone] == [0] * 4 + [768] * 4 + [0] * 4
    assert all(map(same_output, warm + alone, cold * 2))
    assert [reply.params["kvshm"]["reason"] for reply in cold + warm] == ["new"] * 4 + [None] * 4


@pytest.mark.full
@in_own_network
def test_lmcaches_two_commands_hit_and_a_replayed_load_stores_nothing_more(aiperf, tmp_path):
    model = write_model_with_tokenizer(tmp_path / "model")
    # aiperf's second run must find its prompts in kvshm alone.
    serve = f"vllm serve {model} {TRANSFER_FLAG} {SMALL_ENGINE} --no-enable-prefix-caching"
    with (
        running(SERVER_COMMAND, SERVER_HTTP + "/healthcheck", tmp_path / "server.log"),
        running(serve, ENGINE_HTTP + "/health", tmp_path / "vllm.log") as engine_log,
    ):
        check_a_miss_then_a_hit()
        wait_until(lambda: "kvshm_load_tokens=768" in engine_log(), 60)
        assert "answering to the name LMCacheMPConnector" in engine_log()
        assert metric(ENGINE_HTTP, "vllm:kvshm_load_tokens_total") == 768
        assert metric(ENGINE_HTTP, "vllm:kvshm_connected") == 1

        def replay():
            names = "stored_chunks", "evicted_chunks", "hit_tokens"
            sources = {name: (SERVER_HTTP, f"kvshm_{name}_total") for name in names}
            sources["generated"] = ENGINE_HTTP, "vllm:generation_tokens_total"
            before = {name: metric(*source) for name, source in sources.items()}
            command = [aiperf, *documented_replay(model)]
            env = os.environ | PATIENT_AIPERF
            result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
            assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
            return {name: metric(*source) - before[name] for name, source in sources.items()}

        # Eight prompts of 700 tokens have two chunks each, and 100 more tokens complete a third.
        same = {"evicted_chunks": 0, "generated": 800}
        assert replay() == same | {"stored_chunks": 16, "hit_tokens": 0}
        assert replay() == same | {"stored_chunks": 0, "hit_tokens": 16 * 256}


@pytest.mark.full
@in_own_network
def test_the_variable_takes_the_name_from_an_installed_lmcache(lmcache_bin, tmp_path):
    model = write_model_with_tokenizer(tmp_path / "model")
    flags = "--kv-offloading-backend lmcache --kv-offloading-size 20"
    serve = f"{lmcache_bin}/python {BIN}/vllm serve {model} {flags} {SMALL_ENGINE}"
    server, replace = "kvshm server --l1-size-gb 0.25", {"KVSHM_REPLACE_LMCACHE": "1"}
    with running(server, SERVER_HTTP + "/healthcheck", tmp_path / "server.log"):
        doctor = [lmcache_bin / "python", "-m", "kvshm", "doctor"]
        assert "LMCache holds this name" in subprocess.check_output(doctor, text=True)
        with running(serve, ENGINE_HTTP + "/health", tmp_path / "vllm.log", replace) as engine_log:
            check_a_miss_then_a_hit()
            assert "--kv-offloading-size sizes nothing" in engine_log()


@pytest.mark.full
@in_own_network
def test_an_lmcache_server_on_the_port_is_recognised_as_not_ours(lmcache_bin, tmp_path):
    command = (
        f"{lmcache_bin}/lmcache server --host 127.0.0.1 --port 5555 --http-host 127.0.0.1 "
        "--http-port 8080 --l1-size-gb 0.25 --eviction-policy LRU --no-l1-use-lazy "
        "--disable-observability"
    )
    model = write_model_with_tokenizer(tmp_path / "model")
    flag = TRANSFER_FLAG.replace("6555", "5555")
    with running(command, SERVER_HTTP + "/healthcheck", tmp_path / "lmcache.log"):
        result = run_kvshm("status")
        assert result.returncode == 1
        assert "LMCache" in result.stderr
        serve = f"vllm serve {model} {flag} {SMALL_ENGINE}"
        with running(serve, ENGINE_HTTP + "/health", tmp_path / "vllm.log") as engine_log:
            assert fetch(ENGINE_HTTP + "/v1/completions", {"model": "tiny", "prompt": prompt(0)})
            (warning,) = (line for line in engine_log().splitlines() if "running uncached" in line)
            assert "LMCache" in warning
        assert fetch(SERVER_HTTP + "/healthcheck")  # and our greetings did it no harm
