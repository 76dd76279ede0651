"""Imports vLLM once, then forks a process for each engine: imports cost far more than engines.

A child runs the functions that it is sent, and ends with its connection.
"""

import contextlib
import gc
import importlib.util
import os
import signal
import socket
import sys
import traceback
from multiprocessing.connection import Connection
from unittest.mock import MagicMock

_PRELOADED = """
    vllm.entrypoints.llm vllm.v1.engine.core vllm.v1.worker.cpu_worker
    vllm.v1.attention.backends.cpu_attn vllm.model_executor.models.llama
    vllm.model_executor.models.registry vllm.v1.executor.multiproc_executor
    vllm.model_executor.layers.quantization.online.base vllm.entrypoints.launchers.cli_args
    vllm.distributed.elastic_ep.elastic_execute vllm.v1.core.sched.scheduler
    transformers.models.llama.modeling_llama transformers.models.auto.modeling_auto
"""


def _avoid_fresh_interpreters():
    import multiprocessing

    from vllm.model_executor.models import registry
    from vllm.v1.executor import multiproc_executor

    registry._run_in_subprocess = lambda inspect_architecture: inspect_architecture()
    multiproc_executor.get_mp_context = lambda: multiprocessing.get_context("fork")


def _preload():
    for module in _PRELOADED.split():
        with contextlib.suppress(ImportError):  # a release that only builds configurations here
            importlib.import_module(module)
    _avoid_fresh_interpreters()
    if not importlib.util.find_spec("torchvision"):
        # vLLM's LLaVA imports this for Pixtral, which no test runs.
        sys.modules["transformers.models.pixtral.image_processing_pixtral"] = MagicMock()
    gc.freeze()
    gc.unfreeze = lambda: None  # else the collections at an engine's shutdown take a second


def _run_child(connection_fd, log_fd):
    os.setsid()  # its workers end with its group
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.dup2(log_fd, 1)
    os.dup2(log_fd, 2)
    connection = Connection(connection_fd)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            function, arguments, options = connection.recv()
            try:
                reply = function(*arguments, **options), None
            except Exception:
                reply = None, traceback.format_exc()
            connection.send(reply)


def main(control_fd):
    if not os.environ.get("IMPORT_AFTER_FORK"):  # an import may start CUDA, which no fork survives
        _preload()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    control = socket.socket(fileno=control_fd)
    while fds := socket.recv_fds(control, 1, 2)[1]:
        if os.fork() == 0:
            try:
                control.close()
                _run_child(*fds)
            except BaseException:
                traceback.print_exc()
            finally:
                os.killpg(os.getpid(), signal.SIGKILL)
        for fd in fds:
            os.close(fd)


if __name__ == "__main__":
    main(int(sys.argv[1]))
    os._exit(0)  # unloading vLLM takes seconds
