"""The flags and commands that LMCache has and kvshm lacks. Each gets a notice or a refusal."""

import difflib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kvshm.shm_layout.errors import Error

# In both tables a flag that takes a value ends in `=`.
_NOT_NEEDED = {
    "kvshm evicts only what a store needs": "--eviction-ratio=",
    "each client gets its own copy threads": "--max-workers= --max-gpu-workers= --max-cpu-workers=",
    "L1 is always made ready in the background": "--l1-use-lazy --l1-init-size-gb=",
    "kvshm lays out and pins L1 by itself": "--l1-align-bytes= --l1-use-hugepages --l1-mlock",
    "L1 is always shared memory; --keep-l1 names a pool that outlives its server": "--shm-name=",
    "each cache group always has entries of its own": "--separate-object-groups",
    "every route is always on; a client may set kvshm.transport": "--supported-transfer-mode=",
    "the server and its engines must still share /dev/shm, though no IPC or PID namespace": (
        "--isolated-ipc"
    ),
    "clients send hashes, so the server computes none": "--hash-algorithm=",
    "the connector knows which of vLLM's blocks are empty": "--null-block-id=",
    "engines publish KV events when given vLLM's --kv-events-config": "--kv-event-log-size=",
    "leases and sessions end when their client does, not by a timer": """
        --l1-read-ttl-seconds= --l1-write-ttl-seconds= --session-ttl-seconds=
        --worker-reap-timeout-seconds= --worker-registration-grace-seconds=""",
    "a lookup fetches from --l2 what it needs, within --l2-deadline-s": """
        --l2-prefetch-policy= --l2-prefetch-inflight-watermark= --l2-prefetch-max-in-flight=
        --periodic-notifier-interval-ms=""",
    "kvshm pushes nothing; /metrics is on --http-port, which 0 turns off": """
        --disable-observability --disable-metrics --prometheus-port= --otlp-endpoint=
        --metrics-sample-rate= --event-bus-queue-size= --instance-id=""",
    "--log-level sets how much the server logs": """
        --disable-logging --enable-extra-logging --extra-logging-interval=
        --enable-gc-monitor --gc-monitor-min-pause-ms= --gc-monitor-top-objects=""",
    "kvshm records no traces; `kvshm status` says why tokens missed": """
        --enable-tracing --enable-token-trace --trace-level= --trace-output=
        --lookup-hash-log-dir= --lookup-hash-log-max-files=
        --lookup-hash-log-rotation-interval= --lookup-hash-log-rotation-max-size=""",
    "it tunes a feature that kvshm does not have": """
        --grpc-server-workers= --grpc-server-mode= --disable-grpc-metrics
        --enable-segmented-prefix --enable-dedup-content --enable-blend-reorder
        --runtime-plugin-config= --script-allowed-imports=
        --l1-devdax-offset-gb= --gds-l1-use-direct-io --gds-l1-backend=
        --p2p-listen-url= --p2p-lookup-timeout= --p2p-load-timeout= --p2p-transfer-engine=
        --coordinator-advertise-ip= --coordinator-heartbeat-interval=
        --coordinator-event-reporting --coordinator-event-flush-interval=
        --coordinator-l2-event-reporting --coordinator-l2-event-flush-interval=
        --coordinator-event-transport= --coordinator-kafka-bootstrap-servers=
        --coordinator-kafka-topic= --coordinator-kafka-delivery-timeout=
        --coordinator-blend-timeout= --coordinator-blend-match-concurrency=""",
}
# Unless they are turned off, are empty, or have the value after the `=`.
_REFUSED = {
    "use --l2 file:///DIRECTORY, s3://BUCKET/PREFIX or valkey://HOST/PREFIX": "--l2-adapter=",
    "remove it: what goes to L2 stays in L1 too": "--l2-store-policy=default",
    "remove it: HTTP listens on loopback, and clearing needs the server's secret": (
        "--api-key-file= --http-api-key-file="
    ),
    "remove it: kvshm speaks ZMQ, on TCP or with --host ipc:///PATH": "--transport=zmq",
    "remove it: kvshm reuses prefixes only": "--engine-type=default",
    "remove it: a request may set kvshm.skip_load": "--kv-load-policy=default",
    "remove it: the server runs no code but its own": (
        "--runtime-plugin-locations= --server-module= --run-script-api-enabled"
    ),
    "remove it: L1 is one pool in /dev/shm, of --l1-size-gb; --l2 adds a disk": (
        "--l1-manager= --l1-devdax-path= --gds-l1-path="
    ),
    "remove it: a server serves one host, and hosts share KV through a Valkey or S3 in --l2": (
        "--p2p-advertise-url= --coordinator-url="
    ),
}
_LISTS = "--runtime-plugin-locations", "--script-allowed-imports"  # of any length

_COMMANDS = {
    "ping": "`kvshm status` exits 0 if the server answers, and `kvshm doctor` checks a set-up",
    "describe": "`kvshm status` describes the server",
    "query": "`kvshm status --json` has the server's figures",
    "kvcache": "`kvshm clear` empties the cache, and `kvshm status` shows what it holds",
    "quota": "kvshm has no quotas; `kvshm status` shows which models fill the pool",
    "trace": "kvshm records no traces; `kvshm status` says why tokens missed",
    "tool": "`kvshm status` says what a larger pool would hit, and `kvshm bench` times the routes",
    "memory": "`kvshm server` runs the one pool of a host",
    "coordinator": "kvshm needs none; run `kvshm server` on each host",
    "mock": "see `kvshm --help`",
}


class Flag(NamedTuple):
    """What kvshm does about one of LMCache's flags, and why."""

    why: str
    is_refused: bool
    takes_value: bool
    harmless_value: str


def _flags() -> Iterator[tuple[str, Flag]]:
    for table in _NOT_NEEDED, _REFUSED:
        for why, words in table.items():
            for name, equals, value in (word.partition("=") for word in words.split()):
                yield name, Flag(why, table is _REFUSED, bool(equals), value)
                if not equals:
                    yield name.replace("--", "--no-", 1), Flag(why, False, False, "")


FLAGS = dict(_flags())


def check_command(arguments: list[str]) -> None:
    if arguments and (pointer := _COMMANDS.get(arguments[0])):
        raise Error(f"`{arguments[0]}` is a command of LMCache's; {pointer}")


def explain(arguments: list[str], own_flags: Iterable[str]) -> tuple[list[str], list[str]]:
    """A notice for each flag that is not needed, and a fault for each other argument."""
    notices, faults, known = [], [], [*own_flags, *FLAGS]
    for typed, values in _split(arguments):
        name = typed.replace("_", "-")
        flag = FLAGS.get(name)
        if not flag:
            faults.append(_unknown(typed, known))
            continue
        most = len(values) if name in _LISTS else int(flag.takes_value)
        faults += [_unknown(stray, known) for stray in values[most:]]
        is_harmless = all(v.strip().lower() in ("", flag.harmless_value) for v in values[:most])
        if len(values) < most:
            faults.append(f"{typed} lacks its value; it is not needed here, so remove it")
        elif not flag.is_refused:
            notices.append(f"{typed} is not needed: {flag.why}")
        elif flag.takes_value and is_harmless:
            notices.append(f"{typed} is not needed: kvshm always works that way")
        else:
            asked = f"{typed} {values[0]}" if flag.harmless_value else typed
            faults.append(f"{asked} is not supported; {flag.why}")
    return notices, faults


def _split(arguments: list[str]) -> list[tuple[str, list[str]]]:
    """Each flag, with the words up to the next one."""
    flags: list[tuple[str, list[str]]] = []
    for word in arguments:
        if flags and not word.startswith("--"):
            flags[-1][1].append(word)
        else:
            name, equals, value = word.partition("=")
            flags.append((name, [value] if equals else []))
    return flags


def _unknown(typed: str, known: list[str]) -> str:
    if "://" in typed:  # it may hold a password
        return "a URL stands by itself among the flags; write it right after --l2 or --host"
    close = difflib.get_close_matches(typed.lower().replace("_", "-"), known, n=1, cutoff=0.75)
    remedy = f"did you mean {close[0]}?" if close else "see `kvshm server --help`"
    return f"the server has no option {typed!r}; {remedy}"
