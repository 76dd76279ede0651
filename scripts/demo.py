"""Start kvshm and vLLM, send one long prompt twice, and compare the two answers."""

import contextlib
import importlib.metadata
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_PORT = 5555
INTERRUPTS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
BIN = Path(sys.executable).parent
START_TIMEOUT_S = 1800  # the first start downloads the model
ENVIRONMENT = {
    "KVSHM_REPLACE_LMCACHE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Failure(Exception):
    pass


class Answer(NamedTuple):
    text: str
    first_token_s: float
    prompt_tokens: int
    loaded_tokens: int


def free_port(preferred: int = 0) -> int:
    try:
        with socket.create_server(("127.0.0.1", preferred)) as listener:
            return listener.getsockname()[1]
    except OSError:
        if not preferred:
            raise
        return free_port()


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C, which would leave a process that is half started or stopped running."""
    received = []
    for number in INTERRUPTS:
        signal.signal(number, lambda number, _: received.append(number))
    try:
        yield
    finally:
        for number in INTERRUPTS:
            signal.signal(number, signal.default_int_handler)
    if received:
        raise KeyboardInterrupt


@contextlib.contextmanager
def running(command: str, ready: Callable[[], object], env: dict[str, str]) -> Iterator[None]:
    """Run a command of this environment, and stop all its processes on the way out."""
    print(f"\n$ {command}", flush=True)
    name, *arguments = shlex.split(command)
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(tempfile.NamedTemporaryFile(prefix=f"{name}-", suffix=".log"))
        with uninterrupted():
            process = subprocess.Popen(
                [BIN / name, *arguments],
                env=os.environ | env | {"PATH": f"{BIN}:{os.environ.get('PATH', os.defpath)}"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            stack.callback(stop, process)
        wait_for_start(name, process, Path(log.name), ready)
        yield


def wait_for_start(name: str, process: Any, log: Path, ready: Callable[[], object]) -> None:
    started, reported_s = time.monotonic(), 0.0
    while not ready():
        elapsed_s = time.monotonic() - started
        if process.poll() is not None or elapsed_s > START_TIMEOUT_S:
            tail = "\n".join(log.read_text(errors="replace").splitlines()[-40:])
            raise Failure(f"{name} did not start. Its log ends:\n{tail}")
        if elapsed_s > reported_s + 10:
            reported_s = elapsed_s
            print(f"  starting, {elapsed_s:.0f} s so far (log: {log})", flush=True)
        time.sleep(0.25)
    for line in log.read_text(errors="replace").splitlines():
        if "] kvshm: " in line:
            print(" ", line.partition("] ")[2])
    print(f"  ready after {time.monotonic() - started:.0f} s", flush=True)


@uninterrupted()
def stop(process: Any) -> None:
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(20)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def is_listening(port: int) -> bool:
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
        return True
    return False


def is_healthy(port: int) -> bool:
    with contextlib.suppress(OSError), HTTP.open(f"http://127.0.0.1:{port}/health", timeout=1):
        return True
    return False


def stored_tokens(port: int) -> int:
    command = [BIN / "kvshm", "status", "--json", "--url", f"tcp://localhost:{port}"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    if result.returncode:
        raise Failure(result.stderr.strip())
    status = json.loads(result.stdout)
    return status["stored_chunks_total"] * status["chunk_size"]


def vllm_command(port: int, cache_port: int, has_gpu: bool) -> str:
    flags = ["--kv-offloading-backend lmcache --kv-offloading-size 20 --no-enable-prefix-caching"]
    if cache_port != DEFAULT_PORT:
        address = json.dumps({"kv_connector_extra_config": {"kvshm.port": cache_port}})
        flags.append(f"--kv-transfer-config {shlex.quote(address)}")
    release = tuple(map(int, importlib.metadata.version("vllm").split(".")[:2]))
    if has_gpu and release >= (0, 35):
        flags.append("--no-enable-extensible-kv-cache")  # CUDA IPC cannot export that memory
    flags.append("--max-model-len 8192" if has_gpu else "--max-model-len 2048 --dtype float32")
    flags.append(f"--kv-cache-memory-bytes {1 << 29} --gpu-memory-utilization 0.1 --enforce-eager")
    flags.append(f"--enable-prompt-tokens-details --host 127.0.0.1 --port {port}")
    return f"vllm serve {MODEL} {' '.join(flags)}"


def long_prompt(shelves: int, item: str) -> str:
    stock = " ".join(f"Shelf {n} holds {n * 7 % 90 + 10} {item}." for n in range(1, shelves + 1))
    return f"{stock}\n\nWhat is kept on the shelves? Answer in one short sentence."


def ask(port: int, prompt: str, **options: Any) -> Answer:
    body = {
        "model": MODEL,
        "messages": [{"role": "user", "content": prompt}],
        "temperature": 0,
        "max_tokens": 16,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/chat/completions",
        json.dumps(body | options).encode(),
        {"Content-Type": "application/json"},
    )
    text, first_token_s, usage, started = "", 0.0, None, time.monotonic()
    with HTTP.open(request, timeout=600) as response:
        for line in response:
            if not line.startswith(b"data: {"):
                continue
            event = json.loads(line.removeprefix(b"data: "))
            if "error" in event:
                raise Failure(f"vLLM failed the request: {event['error']}")
            text += "".join(choice["delta"].get("content") or "" for choice in event["choices"])
            if text and not first_token_s:
                first_token_s = time.monotonic() - started
            usage = event.get("usage") or usage
    if not text or not usage:
        raise Failure("vLLM gave no answer")
    loaded = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    return Answer(text, first_token_s, usage["prompt_tokens"], loaded)


def compare(port: int, cache_port: int, shelves: int) -> None:
    print("\nWarming vLLM up with another prompt, which is not stored", flush=True)
    ask(port, long_prompt(shelves, "nails"), kv_transfer_params={"kvshm.skip_save": True})
    answers, stored_before = [], 0
    for name in "First", "Second":
        answers.append(answer := ask(port, long_prompt(shelves, "books")))
        stored = stored_tokens(cache_port) - stored_before
        stored_before += stored
        print(
            f"\n{name} request, {answer.prompt_tokens} tokens: {answer.text!r}\n"
            f"  first token after {answer.first_token_s:.3f} s; "
            f"{answer.loaded_tokens} tokens loaded, {stored} stored",
            flush=True,
        )
    first, second = answers
    if first.text != second.text:
        raise Failure("the outputs differ")
    if not second.loaded_tokens:
        raise Failure("the second request loaded nothing from kvshm")
    ratio = first.first_token_s / second.first_token_s
    print(f"\nThe outputs match, and the hit's first token came {ratio:.1f} times as fast.")


def main() -> None:
    has_gpu = "cpu" not in importlib.metadata.version("vllm")
    env = ENVIRONMENT if has_gpu else ENVIRONMENT | {"TORCH_COMPILE_DISABLE": "1"}
    cache_port = free_port(DEFAULT_PORT)
    server = f"kvshm server --l1-size-gb 0.25 --port {cache_port} --http-port 0"
    with running(server, lambda: is_listening(cache_port), env):
        port = free_port()
        with running(vllm_command(port, cache_port, has_gpu), lambda: is_healthy(port), env):
            compare(port, cache_port, shelves=560 if has_gpu else 112)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        print("\nInterrupted; everything that the demo started has stopped.", file=sys.stderr)
        sys.exit(130)
    except importlib.metadata.PackageNotFoundError:
        sys.exit("demo: vLLM is not installed here; run `make demo`")
    except (Failure, OSError) as error:
        sys.exit(f"demo: {error}")
