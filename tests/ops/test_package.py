"""`kvshm.serve`, the package's surface, and the examples that need no vLLM."""

import ast
import inspect
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import packages_distributions, requires, version
from pathlib import Path

import pytest
import torch
import typer.main
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import kvshm
from kvshm._cli import app
from kvshm.shm_layout import segment
from kvshm.transport.client.channel import greet
from kvshm.transport.protocol.address import Address
from tests.ops.test_serving import write_model_with_tokenizer
from tests.support.servers import free_port, wait_until

EXAMPLES = Path(__file__).parents[2] / "examples"


def segments_of(url):
    """Returns a function that lists what the server has in /dev/shm."""
    _, epoch, _ = greet(Address.parse(url))
    return lambda: list(segment.DIRECTORY.glob(segment.name_of(epoch, "*")))


def test_every_public_name_resolves_and_no_other_does():
    assert all(callable(getattr(kvshm, name)) for name in kvshm.__all__)
    assert not hasattr(kvshm, "Session")
    assert kvshm.__version__ == version("kvshm")


def packages_imported_by(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_every_package_that_kvshm_imports_is_declared():
    """One that only vLLM brings is missing wherever kvshm is installed or checked without it."""
    folder = Path(kvshm.__file__).parent
    files = [*folder.glob("*.py"), *folder.glob("*/**/*.py")]
    imported = {package for file in files for package in packages_imported_by(file)}
    assert {"zmq", "vllm"} <= imported  # so the search went through the linked folders
    declared = {canonicalize_name(Requirement(line).name) for line in requires("kvshm")}
    providers = packages_distributions()
    for package in imported - sys.stdlib_module_names - {"kvshm", "vllm"}:
        assert declared & set(map(canonicalize_name, providers[package])), package


def test_serve_applies_its_arguments_and_leaves_nothing_on_close():
    with kvshm.serve(l1_size_gb="0.0625", chunk_size="32") as server:
        with kvshm.connect(server.url) as client:
            stats = client.stats()
            assert client.chunk_size == 32
            client.register([torch.zeros(2, 8)])
            assert client.chunk_size == 32
        segments = segments_of(server.url)
        assert segments()
    assert (stats["capacity_bytes"], stats["chunk_size"]) == (64 << 20, 32)
    assert not segments()
    server.close()


def test_serve_has_a_keyword_for_each_flag_of_the_server():
    flags = typer.main.get_command(app).commands["server"].params
    assert set(inspect.signature(kvshm.serve).parameters) == {flag.name for flag in flags}


def test_serve_applies_its_keywords(tmp_path, capfd):
    options = {"host": f"ipc://{tmp_path}/s", "l2": tmp_path / "l2", "http_port": free_port()}
    with kvshm.serve(
        "64MiB", eviction_trigger_watermark=0.5, log_level="info", **options
    ) as server:
        assert server.url == options["host"]
        socket.create_connection(("127.0.0.1", options["http_port"])).close()
        with kvshm.connect(server.url) as client:
            stats = client.stats()
    assert (stats["capacity_bytes"], stats["l2_healthy"]) == (32 << 20, True)
    assert f"kvshm server: listening on {server.url}" in capfd.readouterr().err


def test_serve_keeps_a_password_off_the_command_line():
    with kvshm.serve(1 / 32, l2=f"valkey://:hunter2@127.0.0.1:{free_port()}") as server:
        assert b"hunter2" not in Path(f"/proc/{server._process.pid}/cmdline").read_bytes()
        with kvshm.connect(server.url) as client:
            assert client.stats()["l2"].startswith("valkey://")


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ({"l1_size_gb": "big"}, "l1_size_gb is 'big'"),
        ({"l1_size_gb": None}, "l1_size_gb is None"),
        ({"retained_share": 1.5}, "retained_share is 1.5; give a share"),
        ({"l1_size_gb": 0}, "l1_size_gb is 0.*at least"),
        ({"l1_size_gb": float("nan")}, "l1_size_gb is nan"),
        ({"l1_size_gb": 1e6}, "does not fit.*lower l1_size_gb"),
        ({"l2_size_gb": 1}, "^l2_size_gb needs .* in l2$"),
        ({"port": "any", "eviction_policy": "ARC"}, "(?s)eviction_policy.*port is 'any'"),
        ({"chunk_size": 0}, "chunk_size is 0"),
        ({"chunk_size": 2.5}, "chunk_size is 2.5"),
    ],
    ids=str,
)
def test_serve_names_a_bad_argument_as_the_caller_wrote_it(arguments, says):
    with pytest.raises(kvshm.Error, match=says):
        kvshm.serve(**arguments)


@pytest.mark.parametrize("ending", ["exit", signal.SIGKILL], ids=str)
def test_the_server_exits_with_its_parent(ending):
    code = "import kvshm; print(kvshm.serve(1 / 32).url, flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as parent:
        segments = segments_of(parent.stdout.readline())
        assert segments()
        if ending == "exit":
            parent.communicate("\n", 30)
        else:
            parent.kill()
    wait_until(lambda: not segments())


def test_the_server_outlives_the_thread_that_started_it():
    servers = []
    thread = threading.Thread(target=lambda: servers.append(kvshm.serve(1 / 32)))
    thread.start()
    thread.join()
    with servers[0] as server, kvshm.connect(server.url) as client:
        threading.Event().wait(0.5)  # several of the server's checks on its parent
        assert client.stats()["chunks"] == 0


def test_threads_share_one_client_and_each_gets_its_own_bytes(server):
    kv = torch.zeros(8 * 32, 512, dtype=torch.int32)

    def work(thread):
        source, target = (
            range(32 * thread, 32 * thread + 16),
            range(32 * thread + 16, 32 * thread + 32),
        )
        for turn in range(10):
            tokens = [1000 * thread + turn] * 256
            kv[source] = torch.arange(16 * 512, dtype=torch.int32).view(16, 512) + (tokens[0] << 16)
            assert client.store(tokens, source).result(30) == 256
            assert client.lookup(tokens) == 256
            assert client.retrieve(tokens, target).result(30) == 256
            assert torch.equal(kv[target], kv[source])

    with kvshm.connect(server.url) as client, ThreadPoolExecutor(8) as threads:
        client.register([kv])
        list(threads.map(work, range(8)))


def test_the_example_shares_tensors_between_two_processes(tmp_path):
    command = [sys.executable, EXAMPLES / "share_tensors.py"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=110)
    assert output == "stored 1024 tokens\nloaded 1024 tokens, every byte equal\n"


def test_the_example_with_asyncio_shares_a_prefix(tmp_path):
    command = [sys.executable, EXAMPLES / "serve_with_asyncio.py"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=110)
    assert output == "the first request loaded 0 tokens\nthe others loaded 768 768 768\n"


@pytest.mark.full
@pytest.mark.vllm  # which brings transformers
def test_the_example_shares_a_transformers_models_kv(tmp_path):
    model = write_model_with_tokenizer(tmp_path / "model")
    command = [sys.executable, EXAMPLES / "share_transformers_kv.py", model]
    output = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=110)
    first, second = re.findall(r"loaded (\d+) and stored (\d+)", output)
    assert first[::-1] == second and int(second[0]) >= 512 and second[1] == "0"
    assert output.count("the logits are as without the cache") == 2
