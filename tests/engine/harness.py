"""Real vLLM engines on the CPU, each in a process of its own."""

import os
import random
import socket
import subprocess
import sys
from multiprocessing.connection import Connection
from pathlib import Path

from tests.engine import inside
from tests.support.process_groups import ending_group

_ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "TORCH_COMPILE_DISABLE": "1",
    "NUMBA_DISABLE_JIT": "1",  # compiling the ngram proposer takes far longer than running it
    "PYTHONUNBUFFERED": "1",
}
ENGINE_OPTIONS = {
    "skip_tokenizer_init": True,
    "enforce_eager": True,
    "dtype": "float32",
    "max_model_len": 2048,
    "kv_cache_memory_bytes": 64 << 20,
    "gpu_memory_utilization": 0.05,  # on the CPU, the share of memory that must be free at start
    "enable_prefix_caching": True,  # as users have it, and on every release and model
}
_CALL_TIMEOUT_S = 400


def prompt(seed, length=1000):
    return random.Random(seed).choices(range(3, 1024), k=length)


def connector(url, role="kv_both", **settings):
    """The engine option that selects kvshm."""
    extra = {f"kvshm.{name}": value for name, value in {"server_urls": url, **settings}.items()}
    return {"kv_connector": "KVShmConnector", "kv_role": role, "kv_connector_extra_config": extra}


def same_output(reply, expected, tolerance=1e-3):
    """Wrong KV can leave a random model's tokens alone, but moves its logprobs by far more."""
    pairs = zip(reply.logprobs, expected.logprobs, strict=True)
    return reply.tokens == expected.tokens and all(abs(a - b) <= tolerance for a, b in pairs)


def kvshm_lines(log, level):
    return [line for line in log.splitlines() if level in line and "kvshm:" in line]


class Host:
    """Processes of one host share Python's hash seed. Those of two hosts share nothing."""

    def __init__(self, folder, env=None):
        self._folder, self._processes = Path(folder), 0
        self._folder.mkdir(parents=True, exist_ok=True)
        self.log_path = self._folder / "host.log"
        self._control, theirs = socket.socketpair()
        with theirs, open(self.log_path, "w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "tests.engine.host", str(theirs.fileno())],
                cwd=Path(__file__).parents[2],
                env=os.environ | _ENVIRONMENT | (env or {}),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def fork(self):
        self._processes += 1
        log_path = self._folder / f"engine-{self._processes}.log"
        ours, theirs = socket.socketpair()
        with theirs, open(log_path, "a") as log:
            socket.send_fds(self._control, [b"f"], [theirs.fileno(), log.fileno()])
        return Engine(Connection(ours.detach()), log_path, self.log_path)

    def run(self, function, *arguments, **options):
        """Call a module-level function in a process of its own."""
        with self.fork() as process:
            return process.call(function, *arguments, **options)

    def start(self, model, url=None, **options):
        """Without a URL or a `kv_transfer_config`, the engine has no cache, not even vLLM's own."""
        if url:
            options = {"kv_transfer_config": connector(url)} | options
        if "kv_transfer_config" not in options:
            options = {"enable_prefix_caching": False} | options
        engine = self.fork()
        try:
            engine.call(inside.start, model, **ENGINE_OPTIONS | options)
        except BaseException:
            engine.kill()
            raise
        return engine

    def close(self):
        self._control.close()
        self._process.kill()
        self._process.wait(20)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class Engine:
    def __init__(self, connection, log_path, host_log_path):
        self._connection, self._log_paths = connection, (host_log_path, log_path)
        self.planted_faults = 0
        self.pid = self.call(os.getpid)

    def call(self, function, *arguments, **options):
        """Call a module-level function in the engine's process, where `inside.llm` is the LLM."""
        try:
            self._connection.send((function, arguments, options))
            assert self._connection.poll(_CALL_TIMEOUT_S), f"the engine hangs:\n{self.log[-4000:]}"
            result, failure = self._connection.recv()
        except (EOFError, ConnectionError):
            result, failure = None, "the engine died"
        if failure:
            raise RuntimeError(f"{failure}\nIts log ends:\n{self.log[-4000:]}")
        return result

    def ask(self, tokens, **options):
        return self.ask_all([tokens], **options)[0]

    def ask_afresh(self, tokens, **options):
        """Empty vLLM's own prefix cache first, so that any hit is kvshm's."""
        self.call(inside.reset_prefix_cache)
        return self.ask(tokens, **options)

    def ask_all(self, prompts, **options):
        """One batch. On return its stores have ended."""
        replies = self.call(inside.generate, prompts, **options)
        self.call(inside.settle)
        return replies

    @property
    def log(self):
        return "".join(path.read_text() for path in self._log_paths)

    @property
    def warnings(self):
        return kvshm_lines(self.log, "WARNING")

    def kill(self):
        self._end(gracefully=False)

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        self._end(gracefully=not failure)

    def _end(self, gracefully):
        if not self._connection.closed:
            with self._connection, ending_group(self.pid):
                if gracefully:
                    self.call(inside.stop)
                    # The connector's guard keeps a fault from failing a request, but logs it.
                    assert len(kvshm_lines(self.log, "ERROR")) == self.planted_faults, self.log
