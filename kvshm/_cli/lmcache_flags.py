"""The flags of `lmcache server` that kvshm has no use for. None is passed over in silence."""

import difflib
from collections.abc import Iterable

from kvshm.shm_layout.errors import Error

_WORKERS = "each client gets its own copy threads"
_LAZY = "L1 is always made ready in the background"
_LEASES = "leases and sessions end when their client does, not by a timer"

_NOT_NEEDED_SWITCHES = {
    "--l1-use-lazy": _LAZY,
    "--separate-object-groups": "each cache group always has entries of its own",
    "--isolated-ipc": "kvshm shares no CUDA events, and takes the ring where CUDA IPC fails",
    "--disable-observability": "kvshm sends nothing anywhere; --http-port 0 turns off /metrics",
}
_NOT_NEEDED_VALUES = {
    "--eviction-ratio": "kvshm evicts only what a store needs",
    "--max-workers": _WORKERS,
    "--max-gpu-workers": _WORKERS,
    "--max-cpu-workers": _WORKERS,
    "--l1-init-size-gb": _LAZY,
    "--l1-align-bytes": "kvshm aligns its entries itself",
    "--supported-transfer-mode": "every route is always on; a client may set kvshm.transport",
    "--shm-name": "L1 is always shared memory, under a name of its own for each run",
    "--hash-algorithm": "clients send hashes, so the server computes none",
    "--l1-read-ttl-seconds": _LEASES,
    "--l1-write-ttl-seconds": _LEASES,
    "--session-ttl-seconds": _LEASES,
    "--worker-reap-timeout-seconds": _LEASES,
    "--worker-registration-grace-seconds": _LEASES,
}
_REFUSED = {
    "--l2-adapter": "use --l2 file:///DIRECTORY or --l2 s3://BUCKET/PREFIX",
    "--api-key-file": "remove it: HTTP listens on loopback, and clearing needs the server's secret",
}


def explain(arguments: list[str], own_flags: Iterable[str]) -> list[str]:
    """A line for each flag that is not needed. Raises for any other argument."""
    notices, rest = [], list(reversed(arguments))
    while rest:
        flag, has_value, _ = rest.pop().partition("=")
        if reason := _NOT_NEEDED_SWITCHES.get(flag.replace("--no-", "--", 1)):
            notices.append(f"{flag} is not needed: {reason}")
        elif reason := _NOT_NEEDED_VALUES.get(flag):
            if not has_value and (not rest or rest.pop().startswith("--")):
                raise Error(f"{flag} lacks its value; it is not needed here, so remove it")
            notices.append(f"{flag} is not needed: {reason}")
        elif remedy := _REFUSED.get(flag):
            raise Error(f"{flag} is not supported; {remedy}")
        else:
            known = [*own_flags, *_NOT_NEEDED_SWITCHES, *_NOT_NEEDED_VALUES, *_REFUSED]
            close = difflib.get_close_matches(flag.lower(), known, n=1, cutoff=0.75)
            remedy = f"did you mean {close[0]}?" if close else "see `kvshm server --help`"
            raise Error(f"the server has no option {flag!r}; {remedy}")
    return notices
