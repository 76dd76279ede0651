"""Runs one route's trials in a child process, so that each engine has the GPU to itself."""

import contextlib
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

import msgspec

from kvshm._verify.findings import Findings
from kvshm.connector.vllm.compat.releases import UNTESTED_VARIABLE
from kvshm.shm_layout.errors import Error

_STOP_TIMEOUT_S = 20


def run_in_child(model: str, flags: Sequence[str], url: str, transport: str, log: Path) -> Findings:
    """Raises `Error`, with the reason, if there are no findings. vLLM's output goes to `log`."""
    result = log.with_suffix(".json")
    with log.open("w") as output:
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, result, url, transport, model, *flags],
            env=os.environ | {UNTESTED_VARIABLE: "1"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,  # so that vLLM's processes can be ended with it
        )
    try:
        child.wait()
    finally:
        _stop(child)
    if not result.exists():
        raise Error(f"the engine died or hung, and its process ended with {child.returncode}")
    outcome: Findings | str = msgspec.json.decode(result.read_bytes(), type=Findings | str)
    if isinstance(outcome, str):
        raise Error(outcome)
    return outcome


def _stop(child: "subprocess.Popen[bytes]") -> None:
    child.send_signal(signal.SIGINT)  # at which vLLM stops its own processes
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_STOP_TIMEOUT_S)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()


def _main(result: str, url: str, transport: str, model: str, *flags: str) -> None:
    outcome: Findings | str
    try:
        from kvshm._verify.trials import run_trials

        outcome = run_trials(model, flags, url, transport)
    except Error as error:
        outcome = str(error)
    except Exception as error:
        traceback.print_exc()
        outcome = f"vLLM failed with {type(error).__name__}: {error}"
    Path(result).write_bytes(msgspec.json.encode(outcome))


if __name__ == "__main__":
    _main(*sys.argv[1:])
