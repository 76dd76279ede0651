import contextlib
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.servers import wait_until

pytestmark = pytest.mark.vllm


@pytest.fixture
def demo():
    """With the default port taken, so that it must choose another."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            stack.enter_context(socket.create_server(("127.0.0.1", 5555)))
        command = [sys.executable, Path(__file__).parents[2] / "scripts/demo.py"]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        process = stack.enter_context(subprocess.Popen(command, **output))
        stack.callback(process.terminate)
        yield process


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_demo_stops_the_server_and_vllm(demo, number):
    command = next(line for line in demo.stdout if line.startswith("$ vllm serve"))
    children = Path(f"/proc/{demo.pid}/task/{demo.pid}/children")
    wait_until(lambda: len(children.read_text().split()) == 2)
    pids = children.read_text().split()
    wait_until(lambda: b"serve\0" in Path("/proc", pids[1], "cmdline").read_bytes())
    demo.send_signal(number)
    assert demo.wait(60) == 130
    assert "kvshm.port" in command
    assert "Traceback" not in demo.stdout.read()
    assert not [pid for pid in pids if Path("/proc", pid).exists()]


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_the_demo_hits_with_a_downloaded_model(demo):
    output = demo.stdout.read()
    assert demo.wait() == 0, output
    assert re.findall(r"(\d+) tokens loaded, (\d+) stored", output) == [
        ("0", "1280"),
        ("1280", "0"),
    ]
    assert "The outputs match" in output
