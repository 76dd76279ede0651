"""What LMCache's users type on its command line."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import typer.main

from kvshm._cli import app, lmcache_flags
from tests.support.servers import assert_refused, run_kvshm

LMCACHE_PYTHON = Path(__file__).parents[2] / ".venv-lmcache/bin/python"
OURS = typer.main.get_command(app).commands
READ_THE_PARSER = """
import argparse, json
from lmcache.cli.commands import ALL_COMMANDS

(server,) = (command for command in ALL_COMMANDS if command.name() == "server")
server.add_arguments(parser := argparse.ArgumentParser(add_help=False))
flags = {flag: (a.nargs, a.default) for a in parser._actions for flag in a.option_strings}
print(json.dumps([flags, [command.name() for command in ALL_COMMANDS]]))
"""


@pytest.fixture(scope="module")
def lmcaches():
    """Its server's flags, each with its count of values and its default, and its commands."""
    assert LMCACHE_PYTHON.exists(), "`make test-full` installs LMCache"
    output = subprocess.check_output([LMCACHE_PYTHON, "-c", READ_THE_PARSER], timeout=110)
    return json.loads(output.splitlines()[-1])


@pytest.mark.full
def test_every_flag_in_lmcaches_parser_is_known_and_starts_at_its_default(lmcaches, start_server):
    own = {flag for option in OURS["server"].params for flag in option.opts}
    theirs = {flag: spec for flag, spec in lmcaches[0].items() if flag not in own}
    assert len(theirs) > 80
    assert {flag: nargs != 0 for flag, (nargs, _) in theirs.items()}.items() <= {
        name: flag.takes_value for name, flag in lmcache_flags.FLAGS.items()
    }.items()
    typed = []
    for flag, (nargs, default) in theirs.items():
        if nargs == 0 and default is not flag.startswith("--no-") and default is not None:
            typed.append([flag])
        elif nargs is None and default not in (None, []):
            typed.append([flag, default])
    server = start_server(*(word for words in typed for word in words))
    assert re.findall(r"(\S+) is not needed: ", server.log) == [words[0] for words in typed]


@pytest.mark.full
def test_every_command_of_lmcaches_is_ours_or_points_to_ours(lmcaches):
    assert set(lmcaches[1]) - set(OURS) == set(lmcache_flags._COMMANDS)


def test_lmcaches_ping_points_to_status():
    assert_refused(run_kvshm("ping", "kvcache", "--url", "x"), "`kvshm status`")


def test_lmcaches_command_runs_and_each_needless_flag_gets_its_line(start_server):
    needless = [
        *(["--eviction-ratio", "0.2"], ["--max-workers=4"], ["--max-gpu-workers", "2"]),
        *(["--max-cpu-workers", "2"], ["--l1-use-lazy"], ["--no-l1-use-lazy"]),
        *(["--l1-init-size-gb", "20"], ["--supported-transfer-mode", "auto"], ["--shm-name", ""]),
        *(["--separate-object-groups"], ["--isolated-ipc"], ["--disable-observability"]),
        *(["--prometheus-port", "9091"], ["--instance-id", "a"], ["--disable-metrics"]),
        *(["--transport", "zmq"], ["--engine-type", "default"], ["--no-run-script-api-enabled"]),
        ["--script-allowed-imports", "numpy", "pandas"],
    ]
    server = start_server(
        *("--host", " TCP://localhost ", "--eviction-policy", " lru", "--chunk-size", " 128 "),
        *("--eviction-trigger-watermark", "0.75", *(word for flag in needless for word in flag)),
    )
    assert re.findall(r"(\S+) is not needed: ", server.log) == [
        f[0].split("=")[0] for f in needless
    ]
    assert re.search("--isolated-ipc .* must still share /dev/shm", server.log)
    status = server.status()
    assert (status["chunk_size"], status["capacity_bytes"]) == (128, 48 << 20)


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        (["--api-key-file", "keys"], "^--api-key-file is not supported; remove it"),
        (["--transport=grpc"], "--transport grpc is not supported"),
        (["--engine_type", "blend"], "--engine_type blend is not supported"),
        (["--run-script-api-enabled"], "not supported"),
        (["--runtime-plugin-locations", "a", "b"], "not supported"),
        (["--max-workers"], "lacks its value"),
        (["--max-workers", "--isolated-ipc"], "lacks its value"),
        (["--max_worker", "2"], "did you mean --max-workers"),
        (["stray"], "no option 'stray'"),
        (["--isolated-ipc", "stray"], "no option 'stray'"),
        (["--max-workers", "2", "stray"], "no option 'stray'"),
    ],
)
def test_no_argument_is_ignored_in_silence(arguments, pattern):
    (fault,) = lmcache_flags.explain(arguments, [])[1]
    assert re.search(pattern, fault)
